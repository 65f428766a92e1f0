"""Convolution and pooling as products and reductions over windows, with channels innermost.

The results are transposed back to channels-first, which costs nothing: the next layer's
transpose undoes it, and everything between them follows the order in which its operands lie.
"""

import math

from fusery.graph import Graph, Node, ops, origin
from fusery.graph.node import on_device
from fusery.graph.primitives import Conv, Input, Pool, Windows, identity
from fusery.graph.spec import accumulator
from fusery_compiler.planner import winograd
from fusery_compiler.planner.internal import RowMajor
from fusery_compiler.planner.policy import Policy


def expand_windows(graph: Graph, policy: Policy) -> Graph:
    varying: set[Node] = set()  # the nodes that depend on more than weights

    def expand(node: Node) -> Node:
        if isinstance(node.op, Pool):
            return _pool(node.op, *node.operands)
        if not isinstance(node.op, Conv):
            return node
        x, w = node.operands
        # Winograd's filters are larger, and worth making only if that can be done at load.
        free = policy.on(node.device).machine and not policy.plain_nodes and w not in varying
        tile = free and winograd.best_tile(node.op, x, w, node)
        if not tile:
            return _convolution(node.op, x, w)
        result = winograd.convolve(node.op, ops.move_axis(x, 1, -1), w, node.shape[2:], tile)
        return ops.move_axis(result, -1, 1)

    def rule(node: Node) -> Node:
        with origin(node.origin), on_device(node.device):
            new = expand(node)
        if (isinstance(node.op, Input) and not node.op.weight) or varying.intersection(
            node.operands
        ):
            varying.add(new)
        return new

    return graph.rewrite(rule)


def _pool(op: Pool, x: Node) -> Node:
    padded = ops.pad(x, op.before, op.after, ops.constant(identity(op.fn, x.dtype)))
    windows = op.windows(padded)
    return ops.reduce(op.fn, windows, range(x.ndim, windows.ndim))


def _convolution(op: Conv, x: Node, w: Node) -> Node:
    rank, groups = x.ndim - 2, op.groups
    filters, channels, *window = w.shape
    x = ops.move_axis(x, 1, -1)
    x = RowMajor()(ops.pad(x, (*op.before, 0), (*op.after, 0), 0, (*op.spacing, 1)))
    windows = Windows(tuple(window), op.strides, op.dilations)(ops.move_axis(x, -1, 1))
    windows = ops.move_axis(windows, 1, -1)  # [batch, *positions, *window, channels]
    positions = windows.shape[: rank + 1]
    rows, taps = math.prod(positions), math.prod(window)

    if channels == 1 and filters == groups:  # depthwise: no sum over channels, so no product
        wide = accumulator(x.dtype)
        w = RowMajor()(ops.move_axis(ops.reshape(w, (filters, *window)), 0, -1))
        terms = ops.cast(windows, wide) * ops.cast(w, wide)
        result = ops.cast(ops.reduce("add", terms, range(rank + 1, 2 * rank + 1)), x.dtype)
    else:
        a = ops.move_axis(ops.reshape(windows, (rows, taps, groups, channels)), 2, 0)
        b = ops.reshape(w, (groups, filters // groups, channels, taps))
        b = ops.transpose(b, (0, 3, 2, 1))
        product = ops.matmul(
            ops.reshape(a, (groups, rows, taps * channels)),
            ops.reshape(b, (groups, taps * channels, filters // groups)),
        )
        result = ops.reshape(ops.move_axis(product, 0, 1), (*positions, filters))
    return ops.move_axis(result, -1, 1)
