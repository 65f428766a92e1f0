"""Convolution and pooling of [batch, channels, *sizes], with any number of spatial axes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusery.array import Tensor
from fusery.errors import ArgumentError, ShapeError
from fusery.graph import Node, composites, ops
from fusery.graph.composites import Window
from fusery.graph.node import current_origin
from fusery.graph.spec import Shape
from fusery.nn.operands import Value, as_type, by_channel, float_type, node_of, result, wide

Sizes: TypeAlias = int | Sequence[int]  # one for all spatial axes, or one for each


def per_axis(sizes: Sizes, rank: int, name: str, least: int = 1) -> Shape:
    each = tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),) * rank
    if len(each) != rank or any(size < least for size in each):
        message = f"{name} must be one integer or {rank}, each at least {least}, not {sizes!r}"
        raise ArgumentError(message, where=current_origin())
    return each


def _window(kernel: Shape, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    rank = len(kernel)
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    pads = per_axis(padding, rank, "padding", least=0)
    return Window(kernel, strides, dilations, pads, pads)


def _convolve(slide: Callable[[Node], Node], x: Value, w: Node, bias: Value) -> Tensor:
    image = as_type(x, w.dtype)
    batched = image.ndim != w.ndim - 1
    y = slide(image if batched else ops.reshape(image, (1, *image.shape)))
    if bias is not None:
        y = y + by_channel(as_type(bias, w.dtype), y.ndim)
    return Tensor(y if batched else ops.reshape(y, y.shape[1:]))


def conv(
    x: Value,
    weight: Value,
    bias: Value = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is [filters, channels / groups, *window]. `padding` may be "same" or "valid"."""
    w = as_type(weight, float_type(x, weight, bias))
    window = _window(w.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str) and padding != "valid":
        if padding != "same" or set(window.strides) != {1}:
            message = f"padding is sizes, 'valid', or 'same' with stride 1, not {padding!r}"
            raise ArgumentError(message, where=current_origin())
        window = window.sharing([span - 1 for span in window.spans])
    return _convolve(lambda image: composites.conv(image, w, window, groups), x, w, bias)


def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`weight` is [channels, filters / groups, *window]."""
    w = as_type(weight, float_type(x, weight, bias))
    if w.ndim < 3 or groups < 1 or w.shape[0] % groups:
        message = f"{w.spec} is not the weight of a transposed convolution in {groups} group(s)"
        raise ShapeError(message, where=current_origin())
    window = _window(w.shape[2:], stride, padding, dilation)
    extra = per_axis(output_padding, w.ndim - 2, "output_padding", least=0)
    return _convolve(lambda y: composites.conv_transpose(y, w, window, groups, extra), x, w, bias)


def _spatial(x: Node, sizes: Sizes, name: str) -> Shape:
    return per_axis(sizes, len(sizes) if isinstance(sizes, Sequence) else x.ndim - 2, name)


def max_pool(
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
) -> Tensor:
    """The largest element of each window. The stride is by default the window's size."""
    node = node_of(x)
    kernel = _spatial(node, kernel_size, "kernel_size")
    window = _window(kernel, kernel if stride is None else stride, padding, dilation)
    return Tensor(composites.pool("max", node, window))


def avg_pool(
    x: Value, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Tensor:
    """The mean of each window, its padding counted as zeros."""
    dtype = float_type(x)
    node = wide(x, dtype)
    kernel = _spatial(node, kernel_size, "kernel_size")
    window = _window(kernel, kernel if stride is None else stride, padding, 1)
    return result(composites.average_pool(node, window, counted=window), dtype)


def adaptive_avg_pool(x: Value, output_size: Sizes) -> Tensor:
    """Means over as many windows as `output_size` says, as even as they can be."""
    dtype = float_type(x)
    node = wide(x, dtype)
    counts = _spatial(node, output_size, "output_size")
    return result(composites.adaptive_average_pool(node, counts), dtype)
