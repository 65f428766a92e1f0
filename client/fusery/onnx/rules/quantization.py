"""Quantised models. They are computed exactly as specified, with 32-bit integer products."""

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.spec import FLOAT32, DType
from fusery.onnx.call import Call, rule
from fusery.onnx.rules.convolution import conv
from fusery.onnx.rules.shapes import along, repeat
from fusery.onnx.tensors import dtype_of

INT32, UINT8 = np.dtype(np.int32), np.dtype(np.uint8)


def _spread(parameter: Node, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or zero point for the whole of x, or one of its axes, or blocks along that axis."""
    if parameter.spec.size == 1:
        return ops.reshape(parameter, ())
    if not block:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    axis = ops.normalize_axis(axis, x.ndim)
    return ops.slice_axis(repeat(parameter, axis, block), axis, 0, x.shape[axis])


def _centred(x: Node, zero: Node | None, axis: int, block: int = 0) -> Node:
    wide = ops.cast(x, INT32)
    return wide if zero is None else wide - ops.cast(_spread(zero, x, axis, block), INT32)


def _rounded(steps: Node, zero: Node | None, dtype: DType) -> Node:
    """Our casts from floats saturate, as quantisation must."""
    whole = ops.cast(ops.unary("rint", steps), FLOAT32)
    return ops.cast(whole if zero is None else whole + ops.cast(zero, FLOAT32), dtype)


@rule("QuantizeLinear")
def quantize(op: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    layout = op.get("axis", 1), op.get("block_size", 0)
    stated = dtype_of(op["output_dtype"]) if op.get("output_dtype") else UINT8
    precision = scale.dtype if scale.spec.kind == "f" else FLOAT32
    if op.get("precision"):
        precision = dtype_of(op["precision"])
    steps = ops.cast(x, precision) / ops.cast(_spread(scale, x, *layout), precision)
    return _rounded(steps, zero and _spread(zero, x, *layout), zero.dtype if zero else stated)


@rule("DequantizeLinear")
def dequantize(op: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    layout = op.get("axis", 1), op.get("block_size", 0)
    dtype = dtype_of(op["output_dtype"]) if op.get("output_dtype") else scale.dtype
    steps = ops.cast(_centred(x, zero, *layout), FLOAT32)
    return ops.cast(steps * ops.cast(_spread(scale, x, *layout), FLOAT32), dtype)


@rule("MatMulInteger")
def integer_matmul(
    op: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return ops.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@rule("ConvInteger")
def integer_conv(
    op: Call, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    return conv(op, _centred(x, x_zero, 1), _centred(w, w_zero, 0))


def _requantized(total: Node, scales: list[tuple[Node, int]], zero: Node) -> Node:
    """`scales` are those of the two operands and of the result, each with its axis in `total`."""
    left, right, result = (ops.cast(_spread(s, total, axis), FLOAT32) for s, axis in scales)
    steps = ops.cast(total, FLOAT32) * (left * right / result)
    return _rounded(steps, _spread(zero, total, scales[-1][1]), zero.dtype)


@rule("QLinearMatMul")
def quantized_matmul(op: Call, *operands: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    total = integer_matmul(op, a, b, a_zero, b_zero)
    return _requantized(total, [(a_scale, -2), (b_scale, -1), (scale, -2)], zero)


@rule("QLinearConv")
def quantized_conv(op: Call, *operands: Node) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    total = conv(op, _centred(x, x_zero, 1), _centred(w, w_zero, 0), *bias)
    return _requantized(total, [(x_scale, 1), (w_scale, 1), (scale, 1)], zero)
