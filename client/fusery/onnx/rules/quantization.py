"""ONNX's quantised operators, as plain steps in which the compiler sees the narrow product."""

import numpy as np

from fusery.graph import Node, composites, ops
from fusery.graph.axes import along, repeat
from fusery.graph.spec import FLOAT32, INT32, DType
from fusery.onnx import microsoft
from fusery.onnx.call import Call, rule
from fusery.onnx.rules.convolution import conv
from fusery.onnx.static import Dependence
from fusery.onnx.tensors import SUB_BYTE_TYPES, dtype_of, element_type, range_of

UINT8 = np.dtype(np.uint8)


def spread(parameter: Node, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or zero point for the whole of x, or one of its axes, or blocks along that axis."""
    if parameter.spec.size == 1:
        return ops.reshape(parameter, ())
    if not block:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    axis = ops.normalize_axis(axis, x.ndim)
    return ops.slice_axis(repeat(parameter, axis, block), axis, 0, x.shape[axis])


def as_literal(op: Call, zero: Node, middle: int) -> Node:
    """The zero points of a symmetric scheme cost nothing as a literal. Others stay weights."""
    known = op.statics.peek(zero, Dependence.WEIGHT)
    for usual in (0, middle):
        if known is not None and (known == usual).all():
            op.static(zero, "zero point")
            return ops.constant(usual, zero.dtype)
    return zero


def _zero_points(op: Call, zero: Node, dtype: DType) -> Node:
    values = range_of(op.sub_bytes.dtype_of(zero))
    return ops.cast(as_literal(op, zero, (values.start + values.stop) // 2), dtype)


def centred(op: Call, x: Node, zero: Node | None, axis: int = 1, block: int = 0) -> Node:
    wide = ops.cast(x, INT32)
    return wide if zero is None else wide - spread(_zero_points(op, zero, INT32), x, axis, block)


def rounded(
    op: Call, steps: Node, zero: Node | None, dtype: DType, axis: int = 1, block: int = 0
) -> Node:
    """Codes of the zero point's dtype, or without one of `dtype`. Casts from floats saturate."""
    whole = ops.cast(ops.unary("rint", steps), FLOAT32)
    if zero is not None:
        dtype = op.sub_bytes.dtype_of(zero)
        whole += spread(_zero_points(op, zero, FLOAT32), steps, axis, block)
    if dtype in SUB_BYTE_TYPES.values():
        whole = composites.clip(whole, range_of(dtype)[0], range_of(dtype)[-1])
    return op.sub_bytes.cast(whole, dtype)


@rule("QuantizeLinear")
@microsoft.rule("QuantizeLinear", axis=1)
def quantize(op: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    layout = op.get("axis", 1), op.get("block_size", 0)
    stated = element_type(op["output_dtype"]) if op.get("output_dtype") else UINT8
    precision = scale.dtype if scale.spec.kind == "f" else FLOAT32
    if op.get("precision"):
        precision = dtype_of(op["precision"])
    steps = ops.cast(x, precision) / ops.cast(spread(scale, x, *layout), precision)
    return rounded(op, steps, zero, stated, *layout)


@rule("DequantizeLinear")
@microsoft.rule("DequantizeLinear", axis=1)
def dequantize(op: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    dtype = dtype_of(op["output_dtype"]) if op.get("output_dtype") else scale.dtype
    return dequantized(op, x, scale, zero, dtype, op.get("axis", 1), op.get("block_size", 0))


def dequantized(
    op: Call, x: Node, scale: Node, zero: Node | None, dtype: DType, axis: int = 1, block: int = 0
) -> Node:
    fits = x.dtype.itemsize == 1 and scale.dtype == dtype  # bytes are exact in any float
    precision = dtype if fits else FLOAT32
    steps = ops.cast(centred(op, x, zero, axis, block), precision)
    return ops.cast(steps * spread(ops.cast(scale, precision), x, axis, block), dtype)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(op: Call, x: Node) -> tuple[Node, Node, Node]:
    low, high = (ops.binary(fn, ops.reduce(fn, x), 0) for fn in ("min", "max"))
    scale = ops.select(ops.compare("eq", high, low), 1, (high - low) / 255)
    zero = ops.cast(ops.unary("rint", -low / scale), UINT8)
    return rounded(op, x / scale, zero, UINT8), scale, zero


@rule("MatMulInteger")
def integer_matmul(
    op: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return ops.matmul(centred(op, a, a_zero, -2), centred(op, b, b_zero, -1))


@rule("ConvInteger")
def integer_conv(
    op: Call, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    return conv(op, centred(op, x, x_zero), centred(op, w, w_zero, 0))


def _requantized(op: Call, total: Node, scales: list[tuple[Node, int]], zero: Node) -> Node:
    """`scales` are those of the two operands and of the result, each with its axis in `total`."""
    left, right, result = (ops.cast(spread(s, total, axis), FLOAT32) for s, axis in scales)
    steps = ops.cast(total, FLOAT32) * (left * right / result)
    return rounded(op, steps, zero, zero.dtype, scales[-1][1])


@rule("QLinearMatMul")
def quantized_matmul(op: Call, *operands: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    total = integer_matmul(op, a, b, a_zero, b_zero)
    return _requantized(op, total, [(a_scale, -2), (b_scale, -1), (scale, -2)], zero)


@rule("QLinearConv")
def quantized_conv(op: Call, *operands: Node) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    total = conv(op, centred(op, x, x_zero), centred(op, w, w_zero, 0), *bias)
    return _requantized(op, total, [(x_scale, 1), (w_scale, 1), (scale, 1)], zero)
