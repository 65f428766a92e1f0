"""A layer over narrow operands, spelled in the plain steps that the compiler sees through."""

from dataclasses import dataclass
from functools import cache

from fusery.graph import Node, composites, ops, origin
from fusery.graph.primitives import StraightThrough
from fusery.graph.spec import FLOAT32
from fusery.quantization.formats import Format
from fusery.quantization.layers import Layer


@dataclass(frozen=True)
class Narrow:
    """The weights that stand for a matrix."""

    format: Format
    codes: Node
    scales: Node | None = None

    def decoded(self) -> Node:
        """As float32 [rows, padded depth]."""
        if self.scales is None:
            return ops.cast(self.codes, FLOAT32)
        codes, (rows, blocks) = self.codes, self.scales.shape
        if self.format.bits == 4:
            pairs = ops.reshape(codes, (*codes.shape, 1))
            codes = ops.cast(ops.concat([pairs & 15, ops.binary("shr", pairs, 4)], -1), "int32") - 8
        codes = ops.cast(ops.reshape(codes, (rows, blocks, self.format.block)), FLOAT32)
        values = codes * ops.reshape(ops.cast(self.scales, FLOAT32), (rows, blocks, 1))
        return ops.reshape(values, (rows, blocks * self.format.block))


class Narrower:
    """Remembers what it makes, so that layers share their weights and rounded inputs."""

    def __init__(self, activations: bool) -> None:
        self._activations = activations
        self._decoded, self._rounded = cache(Narrow.decoded), cache(_rounded)

    def apply(self, layer: Layer, narrow: Narrow, node: Node) -> Node:
        """`node` is the layer's own, or a copy of it over other operands."""
        with origin(node.origin):
            shape = ops.move_axis(layer.view, layer.axis, -1).shape
            extra = narrow.format.padded(layer.depth) - layer.depth
            w = ops.reshape(self._decoded(narrow), (*shape[:-1], shape[-1] + extra))
            w = ops.move_axis(w, -1, layer.axis)
            if layer.is_lookup:
                rows = node.op(w, *node.operands[1:])
                return ops.cast(ops.slice_axis(rows, -1, 0, layer.depth), node.dtype)
            x = ops.cast(node.operands[1 - layer.side], FLOAT32)
            block = narrow.format.block if self._activations else 0
            if layer.is_convolution:
                result = node.op(self._rounded(x, None) if block else x, w)
            elif layer.side == 1:
                result = ops.matmul(self._operand(x, extra, block), w)
            else:
                x = self._operand(ops.move_axis(x, -1, -2), extra, block)
                result = ops.matmul(w, ops.move_axis(x, -1, -2))
            return ops.cast(result, node.dtype)

    def _operand(self, x: Node, extra: int, block: int) -> Node:
        x = ops.pad(x, [0], [extra])
        return self._rounded(x, block) if block else x


def _rounded(x: Node, block: int | None) -> Node:
    """x as int8 times a scale for each block of its last axis, or else for each of a batch."""
    blocks = ops.reshape(x, (*x.shape[:-1], x.shape[-1] // block, block)) if block else x
    rounded = composites.rounded_to_int8(blocks, [-1] if block else range(1, x.ndim))
    return StraightThrough()(x, ops.reshape(rounded, x.shape))
