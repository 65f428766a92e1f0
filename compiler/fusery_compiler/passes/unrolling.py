"""A counted loop that only maps large arrays takes several steps in each pass over them."""

from fusery.graph import Graph, Node, control, ops, origin
from fusery.graph import primitives as p
from fusery.graph.control import Loop
from fusery_compiler.ir.estimates import typical
from fusery_compiler.passes.rewriting import Pass

_LARGE = 2048  # elements, from which loads and stores cost more than the arithmetic between them
_MOST_STEPS, _MOST_WORK = 16, 64  # in one pass: steps, and operations on arrays


def _steps_at_once(node: Node) -> int:
    if not (isinstance(node.op, Loop) and node.op.is_counted):
        return 1
    [body] = node.op.bodies
    arrays = [x for x in body.nodes if typical(x.spec.size) > 1 and x.operands]
    work = [x for x in arrays if not isinstance(x.op, p.Broadcast | p.Reshape)]
    is_map = work and all(isinstance(x.op, p.Elementwise) for x in work)
    is_large = any(typical(x.size) >= _LARGE for x in node.op.results)
    if not (is_map and is_large) or body.has_bodies or body.definitions or body.conditions:
        return 1
    return max(min(_MOST_STEPS, _MOST_WORK // len(work)), 1)


def _in_groups(node: Node, size: int) -> list[Node]:
    """A loop over the groups of steps, and then one over the steps that are left."""
    [body], (count, go, *rest) = node.op.bodies, node.operands
    state, fixed = rest[: len(node.op.results)], rest[len(node.op.results) :]
    count = ops.binary("max", count, 0)
    groups = ops.binary("floordiv", count, size)

    def group(index: Node, *values: Node) -> list[Node]:
        for step in range(size):
            again, *values = body.applied([index * size + step, *values, *fixed])
        return [again, *values]

    def single(index: Node, *values: Node) -> list[Node]:
        return list(body.applied([index + done, *values, *fixed]))

    done = groups * size
    return control.loop(single, control.loop(group, state, groups, go), count - done, go)


def _unroll(graph: Graph) -> Graph:
    results: dict[Node, list[Node]] = {}

    def rule(node: Node) -> Node:
        if isinstance(node.op, p.Result) and node.operands[0] in results:
            return results[node.operands[0]][node.op.index]
        if (size := _steps_at_once(node)) > 1:
            with origin(node.origin):
                results[node] = _in_groups(node, size)
        return node

    return graph.rewrite(rule)


def has_maps_to_unroll(graph: Graph) -> bool:
    return any(_steps_at_once(node) > 1 for node in graph.nodes)


unroll_maps = Pass("unroll_maps", _unroll)
