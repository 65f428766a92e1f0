"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, with a scale for each block."""

import math

from fusery.errors import GraphError, ShapeError, UnsupportedError
from fusery.graph import Node, composites, ops
from fusery.graph.axes import repeat
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT32
from fusery.onnx.call import Call
from fusery.onnx.microsoft import rule
from fusery.onnx.rules.quantization import UINT8, as_literal, dequantized
from fusery.onnx.subbytes import unpacked

_INT8_ACTIVATIONS = 4  # an accuracy_level
_AGAIN = "quantise the float model with the defaults of MatMulNBitsQuantizer, or with fy.quantize"
# The numbers that bitsandbytes' two kinds of 4-bit code stand for: FP4 and NF4.
_FP4 = [sign * x / 12 for sign in (1, -1) for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]


def _layout(op: Call) -> tuple[int, int]:
    bits, block = op["bits"], op["block_size"]
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its codes have {bits} bits, and not 2, 4 or 8", hint=_AGAIN)
    if block < 16 or block.bit_count() != 1:
        raise GraphError(f"block_size must be a power of 2 from 16 up, not {block}")
    return bits, block


def _zero_points(op: Call, packed: Node | None, bits: int, scales: Node) -> Node:
    """One for each scale. Each row of them starts a new byte."""
    middle = 2 ** (bits - 1)
    if packed is None:
        return ops.constant(middle, UINT8)
    *rows, count = scales.shape
    zero = unpacked(ops.reshape(packed, (*rows, -(-count * bits // 8))), bits)
    return as_literal(op, ops.slice_axis(zero, -1, 0, count), middle)


@rule("MatMulNBits", K=int, N=int, block_size=int, bits=4, accuracy_level=0, weight_prepacked=0)
def matmul(
    op: Call,
    a: Node,
    b: Node,
    scales: Node,
    zero: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
) -> Node:
    (bits, block), depth, columns = _layout(op), op["K"], op["N"]
    if op["weight_prepacked"]:
        raise UnsupportedError(
            "its weights are packed for ONNX Runtime's CUDA kernels", hint=_AGAIN
        )
    if any(group != place // block for place, group in enumerate(op.ints(groups, "g_idx"))):
        message = "its g_idx reorders the blocks, which ONNX Runtime has deprecated"
        raise UnsupportedError(message, hint=_AGAIN)
    blocks = -(-depth // block)
    x = ops.conform(widen(a), (*a.shape[:-1], depth))
    if x.shape[-1] != depth:
        raise ShapeError(f"K is {depth}, but its input is {a.spec}")
    codes = unpacked(ops.reshape(b, (columns, blocks * block * bits // 8)), bits)
    scales = widen(ops.reshape(scales, (columns, blocks)))
    rest = None  # of zero points that are floats, once the usual one is taken off
    if zero is not None and zero.spec.kind == "f":
        rest = widen(ops.reshape(zero, scales.shape)) - 2 ** (bits - 1)
    zero = _zero_points(op, None if rest else zero, bits, scales)
    x = ops.pad(x, [0], [blocks * block - depth])
    by_blocks = ops.reshape(x, (*x.shape[:-1], blocks, block))
    if op["accuracy_level"] == _INT8_ACTIVATIONS and rest is None:
        x = ops.reshape(composites.rounded_to_int8(by_blocks, [-1]), x.shape)
    y = ops.matmul(x, ops.move_axis(dequantized(op, codes, scales, zero, FLOAT32, 1, block), 0, 1))
    if rest is not None:  # apart, since the narrow product has only whole zero points
        y -= ops.matmul(ops.reduce("add", by_blocks, [-1]), ops.move_axis(rest * scales, 0, 1))
    return ops.cast(y + widen(bias) if bias else y, a.dtype)


@rule("GatherBlockQuantized", gather_axis=0, quantize_axis=1, block_size=128, bits=4)
def gather(op: Call, table: Node, indices: Node, scales: Node, zero: Node | None = None) -> Node:
    bits, block = _layout(op)
    if op.sub_bytes.dtype_of(table) == UINT8:  # which holds narrower codes, unlike int4 and uint4
        table, zero = unpacked(table, bits), _zero_points(op, zero, bits, scales)
    values = dequantized(op, table, scales, zero, scales.dtype, op["quantize_axis"], block)
    return ops.take(values, indices, op["gather_axis"])


@rule("MatMulBnb4", K=int, N=int, block_size=int, quant_type=int, transB=1, training_mode=0)
def table_matmul(op: Call, a: Node, b: Node, scales: Node) -> Node:
    """Its codes are places in a table, so the weights are widened at load."""
    shape, table = (op["N"], op["K"]), ops.constant([_FP4, _NF4][op["quant_type"]], FLOAT32)
    codes = ops.flip(unpacked(ops.reshape(b, (b.spec.size, 1)), 4), [1])  # the high half is first
    values = ops.gather(table, ops.ravel(codes))
    factors = repeat(widen(scales), 0, op["block_size"])
    x, y = (ops.slice_axis(z, 0, 0, math.prod(shape)) for z in (values, factors))
    w = ops.reshape(x * y, shape)
    return ops.cast(ops.matmul(widen(a), ops.move_axis(w, 0, 1) if op["transB"] else w), a.dtype)
