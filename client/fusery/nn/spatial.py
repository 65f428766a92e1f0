"""Convolution and pooling of [batch, channels, *sizes], with any number of spatial axes."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from fusery.array import Tensor
from fusery.errors import ArgumentError, ShapeError
from fusery.graph import Node, ops
from fusery.graph.node import current_origin
from fusery.graph.primitives import Conv, Pool
from fusery.graph.spec import Shape
from fusery.nn.operands import Value, as_type, by_channel, float_type, node_of, result, wide

Sizes: TypeAlias = int | Sequence[int]  # one for all spatial axes, or one for each


def per_axis(sizes: Sizes, rank: int, name: str, least: int = 1) -> Shape:
    each = tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),) * rank
    if len(each) != rank or any(size < least for size in each):
        message = f"{name} must be one integer or {rank}, each at least {least}, not {sizes!r}"
        raise ArgumentError(message, where=current_origin())
    return each


def _reaches(w: Node, dilations: Shape) -> list[int]:
    return [(size - 1) * gap for size, gap in zip(w.shape[2:], dilations)]


def _convolve(op: Conv, x: Value, w: Node, bias: Value) -> Tensor:
    image = as_type(x, w.dtype)
    batched = image.ndim != w.ndim - 1
    y = op(image if batched else ops.reshape(image, (1, *image.shape)), w)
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
    rank = w.ndim - 2
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    if not isinstance(padding, str):
        before = after = per_axis(padding, rank, "padding", least=0)
    elif padding == "valid":
        before = after = (0,) * rank
    elif padding == "same" and set(strides) == {1}:
        before = tuple(reach // 2 for reach in _reaches(w, dilations))
        after = tuple(reach - reach // 2 for reach in _reaches(w, dilations))
    else:
        message = f"padding is sizes, 'valid', or 'same' with stride 1, not {padding!r}"
        raise ArgumentError(message, where=current_origin())
    return _convolve(Conv(strides, dilations, before, after, (1,) * rank, groups), x, w, bias)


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
    rank, (channels, filters, *window) = w.ndim - 2, w.shape
    dilations = per_axis(dilation, rank, "dilation")
    cropped = per_axis(padding, rank, "padding", least=0)
    added = per_axis(output_padding, rank, "output_padding", least=0)
    before = tuple(reach - crop for reach, crop in zip(_reaches(w, dilations), cropped))
    after = tuple(size + more for size, more in zip(before, added))
    grouped = ops.move_axis(ops.reshape(w, (groups, channels // groups, filters, *window)), 1, 2)
    swapped = ops.reshape(grouped, (groups * filters, channels // groups, *window))
    op = Conv((1,) * rank, dilations, before, after, per_axis(stride, rank, "stride"), groups)
    return _convolve(op, x, ops.flip(swapped, range(2, w.ndim)), bias)


def _pool(fn: str, x: Node, size: Sizes, stride: Sizes | None, padding: Sizes, gap: Sizes) -> Pool:
    rank = len(size) if isinstance(size, Sequence) else x.ndim - 2
    window, pads = per_axis(size, rank, "kernel_size"), per_axis(padding, rank, "padding", least=0)
    strides = window if stride is None else per_axis(stride, rank, "stride")
    return Pool(fn, window, strides, per_axis(gap, rank, "dilation"), pads, pads)


def max_pool(
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
) -> Tensor:
    """The largest element of each window. The stride is by default the window's size."""
    node = node_of(x)
    return Tensor(_pool("max", node, kernel_size, stride, padding, dilation)(node))


def avg_pool(
    x: Value, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Tensor:
    """The mean of each window, its padding counted as zeros."""
    dtype = float_type(x)
    node = wide(x, dtype)
    op = _pool("add", node, kernel_size, stride, padding, 1)
    return result(op(node) / math.prod(op.window), dtype)


def adaptive_avg_pool(x: Value, output_size: Sizes) -> Tensor:
    """Means over as many windows as `output_size` says, as even as they can be."""
    dtype = float_type(x)
    node = wide(x, dtype)
    rank = len(output_size) if isinstance(output_size, Sequence) else node.ndim - 2
    for axis, count in enumerate(per_axis(output_size, rank, "output_size"), -rank):
        axis = ops.normalize_axis(axis, node.ndim)
        size = node.shape[axis]
        if size % count == 0:
            split = (*node.shape[:axis], count, size // count, *node.shape[axis + 1 :])
            node = ops.mean(ops.reshape(node, split), [axis + 1])
        else:
            bounds = [(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)]
            windows = [ops.slice_axis(node, axis, start, stop) for start, stop in bounds]
            node = ops.concat([ops.mean(part, [axis], keepdims=True) for part in windows], axis)
    return result(node, dtype)
