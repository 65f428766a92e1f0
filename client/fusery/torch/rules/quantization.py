"""Rounding to a grid of integers, as quantisation-aware training and its exports spell it."""

from typing import Any

from fusery.graph import Node, ops
from fusery.graph.axes import along
from fusery.graph.ops import widen
from fusery.graph.primitives import StopGradient
from fusery.graph.spec import FLOAT32, DType
from fusery.torch.call import Call, Scalar, converted, differentiated_as, rule


def _spread(value: Scalar, x: Node, axis: int | None, dtype: DType) -> Node:
    """One number for all of x, or one for each place along an axis."""
    node = converted(value, dtype)
    if axis is None:
        return ops.reshape(node, ())
    return along(node, axis, x.ndim)


def _codes(x: Node, scale: Scalar, zero: Scalar, axis: int | None) -> Node:
    """As floats, and not yet clipped. PyTorch multiplies by the inverse, which decides ties."""
    inverse = _spread(1 / scale, x, axis, x.dtype)
    return ops.unary("rint", x * inverse) + _spread(zero, x, axis, x.dtype)


def _clipped(codes: Node, low: Scalar, high: Scalar) -> Node:
    low, high = (_spread(end, codes, None, codes.dtype) for end in (low, high))
    return ops.binary("min", ops.binary("max", codes, low), high)


def _values(codes: Node, scale: Scalar, zero: Scalar, axis: int | None) -> Node:
    scale, zero = (_spread(each, codes, axis, codes.dtype) for each in (scale, zero))
    return (codes - zero) * scale


@rule("quantized_decomposed::quantize_per_tensor")
def quantize(op: Call, x: Node, scale: Scalar, zero: Scalar, *limits: Any) -> Node:
    return _clipped(_codes(widen(x), scale, zero, None), *limits[:2])


@rule("quantized_decomposed::quantize_per_channel")
def quantize_channels(op: Call, x: Node, scale: Node, zero: Node, axis: int, *limits: Any) -> Node:
    return _clipped(_codes(widen(x), scale, zero, axis), *limits[:2])


@rule("quantized_decomposed::dequantize_per_tensor")
def dequantize(op: Call, codes: Node, scale: Scalar, zero: Scalar, *_: Any, **__: Any) -> Node:
    return _values(ops.cast(codes, FLOAT32), scale, zero, None)


@rule("quantized_decomposed::dequantize_per_channel")
def dequantize_channels(
    op: Call, codes: Node, scale: Node, zero: Node | None, axis: int, *_: Any, **__: Any
) -> Node:
    return _values(ops.cast(codes, FLOAT32), scale, zero or ops.full_like(scale, 0), axis)


@rule("fake_quantize_per_channel_affine_cachemask")
def rounded(
    op: Call, x: Node, scale: Scalar, zero: Scalar, axis: int | None, low: int, high: int
) -> tuple[Node, Node]:
    """The gradient passes straight through, except where x is clipped."""
    x = widen(x)
    codes = _codes(x, scale, zero, axis)
    inside = ops.compare("ge", codes, low) & ops.compare("le", codes, high)
    values = StopGradient()(_values(_clipped(codes, low, high), scale, zero, axis))
    return differentiated_as(ops.select(inside, x, 0), values), inside


@rule("fake_quantize_per_tensor_affine_cachemask")
def rounded_alike(
    op: Call, x: Node, scale: Scalar, zero: Scalar, low: int, high: int
) -> tuple[Node, Node]:
    return rounded(op, x, scale, zero, None, low, high)


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def rounded_if(
    op: Call, x: Node, scale: Node, zero: Node, enabled: Node, low: int, high: int
) -> tuple[Node, Node]:
    values, inside = rounded(op, x, scale, zero, None, low, high)
    is_on = ops.compare("ne", ops.reshape(enabled, ()), 0)
    return ops.select(is_on, values, widen(x)), inside | ~is_on
