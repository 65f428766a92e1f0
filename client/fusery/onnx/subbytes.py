"""ONNX's integers of 4 and 2 bits. A graph has no such dtypes, so it holds each in a byte."""

import math

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.graph.spec import DType, Shape
from fusery.onnx.tensors import SUB_BYTE_TYPES, bits_of, holder_of

_MOVES = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.Concat, p.Gather, p.SetSlice)


def unpacked(packed: Node, bits: int) -> Node:
    """The fields of each byte, lowest first, along the last axis. They are signed if it is."""
    column = ops.reshape(packed, (*packed.shape, 1))
    fields = [_field(column, start, bits) for start in range(0, 8, bits)]
    return ops.reshape(ops.concat(fields, -1), (*packed.shape[:-1], packed.shape[-1] * len(fields)))


def _field(byte: Node, start: int, bits: int) -> Node:
    above = 8 - bits - start
    return ops.binary("shr", ops.binary("shl", byte, above) if above else byte, 8 - bits)


class SubBytes:
    """Knows which of the nodes in one import stand for such integers."""

    def __init__(self) -> None:
        self._dtypes: dict[Node, DType] = {}

    def dtype_of(self, x: Node) -> DType:
        """The dtype that ONNX gives a value."""
        while x not in self._dtypes and isinstance(x.op, _MOVES):
            x = x.operands[-1 if isinstance(x.op, p.SetSlice) else 0]
        return self._dtypes.get(x, x.dtype)

    def cast(self, x: Node, dtype: DType) -> Node:
        """To any of ONNX's dtypes. One of less than a byte keeps the lowest bits."""
        if dtype == self.dtype_of(x):
            return x
        if dtype not in SUB_BYTE_TYPES.values():
            return p.Cast(dtype)(x)  # a new node even if it changes nothing
        whole = ops.cast(x, "int32") if x.spec.kind == "f" else x
        held = _field(ops.cast(whole, holder_of(dtype)), 0, bits_of(dtype))
        self._dtypes[held] = dtype
        return held

    def unpack(self, packed: Node, shape: Shape, dtype: DType) -> Node:
        """A tensor, from the bytes that `TensorReader` gives for it."""
        held = unpacked(ops.cast(packed, holder_of(dtype)), bits_of(dtype))
        if held.shape != shape:
            held = ops.reshape(ops.slice_axis(held, 0, 0, math.prod(shape)), shape)
        self._dtypes[held] = dtype
        return held
