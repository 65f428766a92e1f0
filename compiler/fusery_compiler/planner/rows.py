"""Computes only the rows of a product that are kept, as in `(x @ vocabulary)[-1]`."""

import math

from fusery.graph import Graph, Node, ops, origin
from fusery.graph import primitives as p
from fusery.graph.spec import Shape
from fusery_compiler.passes.pipeline import simplify
from fusery_compiler.planner.internal import fixed_nodes

_MOST_STEPS = 12  # from a product to its slice


def skip_unused_rows(graph: Graph) -> Graph:
    finder, new, found = _Finder(graph), dict[Node, Node](), False
    for node in graph.nodes:
        new[node] = node.with_operands(new[x] for x in node.operands)
        if not isinstance(node.op, p.Slice) or (axis := _one_row(node, node.op)) is None:
            continue
        if path := finder.path(node.operands[0], axis, _MOST_STEPS):
            new[node], found = _rebuilt(path, node.op.starts[axis], new), True
    return simplify(graph.with_roots(new[x] for x in graph.roots)) if found else graph


def _one_row(node: Node, op: p.Slice) -> int | None:
    """The axis of which a slice takes one index, if it does nothing else."""
    cut = [i for i, size in enumerate(node.operands[0].shape) if size != node.shape[i]]
    is_plain = len(cut) == 1 and node.shape[cut[0]] == 1 and set(op.steps) == {1}
    return cut[0] if is_plain else None


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.users, self.roots, self.fixed = graph.users, set(graph.roots), fixed_nodes(graph)

    def path(self, node: Node, axis: int, steps: int) -> list[tuple[Node, int]]:
        """From a product with weights to a node, each with its axis, if nothing else needs them."""
        varying = {x for x in node.operands if x not in self.fixed}
        if not steps or len(varying) != 1 or len(self.users[node]) != 1 or node in self.roots:
            return []
        (x,), before = varying, None
        match node.op:
            case p.MatMul() if x is node.operands[0] and axis < node.ndim - 1:
                return [(node, axis)]
            case p.MatMul() if x is node.operands[1] and axis != node.ndim - 2:
                return [(node, axis)]
            case p.Elementwise():
                before = axis
            case p.Transpose(perm):
                before = perm[axis]
            case p.Reshape():
                split = _around(node.shape, axis)
                before = next((i for i in range(x.ndim) if _around(x.shape, i) == split), None)
        earlier = [] if before is None else self.path(x, before, steps - 1)
        return earlier and [*earlier, (node, axis)]


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _rebuilt(path: list[tuple[Node, int]], start: int, new: dict[Node, Node]) -> Node:
    rows: dict[Node, Node] = {}
    for node, axis in path:
        operands = []
        with origin(node.origin):
            for side, x in enumerate(node.operands):
                is_summed = isinstance(node.op, p.MatMul) and axis == node.ndim - 1 - side
                operands.append(rows.get(x) or (new[x] if is_summed else _row(new[x], axis, start)))
            if isinstance(node.op, p.Reshape):
                row = ops.reshape(operands[0], _with_one(node.shape, axis))
            else:
                row = node.op(*operands)
        rows[node] = row
    return row


def _with_one(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _row(x: Node, axis: int, start: int) -> Node:
    starts = tuple(start if i == axis else 0 for i in range(x.ndim))
    return p.Slice(starts, _with_one(x.shape, axis), (1,) * x.ndim)(x)
