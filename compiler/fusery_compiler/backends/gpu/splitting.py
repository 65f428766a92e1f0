"""Cut work that would keep only a few blocks busy into parts that many can share."""

import math

from fusery.graph import Graph, Node, ops, origin
from fusery.graph.node import on_device
from fusery.graph.primitives import Scan, identity
from fusery.graph.spec import accumulator, kind_of
from fusery.placement import CPU
from fusery_compiler.backends.gpu.hardware import BUSY_BLOCKS, power_of_two, steps
from fusery_compiler.ir.kernel import Stage

SMALL_TILE = 32 * 32
SHORTEST_DEPTH = 512
SCAN_CHUNK = 2048  # what a block scans in one go


def product_chunk(stage: Stage) -> int:
    """How much of a product's depth one block should take."""
    tiles = steps(math.prod(stage.sizes[: len(stage.parallel_axes)]), SMALL_TILE)
    depth = math.prod(stage.sizes[len(stage.parallel_axes) :])
    return max(power_of_two(depth * tiles / BUSY_BLOCKS) // 2, SHORTEST_DEPTH)


def split_long_scans(graph: Graph) -> Graph:
    """Scan each chunk, and add what went before it. That keeps long sums accurate, too."""

    def rule(node: Node) -> Node:
        op = node.op
        if not isinstance(op, Scan) or node.device == CPU or node.shape[op.axis] <= 8 * SCAN_CHUNK:
            return node
        with origin(node.origin), on_device(node.device):
            x = ops.cast(node.operands[0], accumulator(node.dtype))
            return ops.cast(_in_chunks(op, x), node.dtype)

    return graph.rewrite(rule)


def _in_chunks(op: Scan, x: Node) -> Node:
    fn, axis, length = op.fn, op.axis, x.shape[op.axis]
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], steps(length, SCAN_CHUNK)
    is_sum = fn == "add" and kind_of(x.dtype) == "f"
    nothing = ops.constant(-0.0 if is_sum else identity(fn, x.dtype), x.dtype)

    def padded(x: Node, start: int, end: int) -> Node:
        rest = [0] * (x.ndim - axis - 1)
        return ops.pad(x, [start, *rest], [end, *rest], nothing)

    chunks = padded(x, 0, count * SCAN_CHUNK - length)
    chunks = ops.reshape(chunks, (*before, count, SCAN_CHUNK, *after))
    totals = op(ops.reduce(fn, chunks, [axis + 1], keepdims=True))
    whole = ops.binary(fn, padded(totals, 1, -1), Scan(fn, axis + 1)(chunks))
    whole = ops.reshape(whole, (*before, count * SCAN_CHUNK, *after))
    return ops.slice_axis(whole, axis, 0, length)
