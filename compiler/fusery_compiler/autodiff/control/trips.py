"""How many steps a loop can take, as far as that shows before it runs."""

import math
from collections.abc import Mapping, Sequence

from fusery.graph import Node, topological
from fusery.graph import primitives as p
from fusery.graph.dependence import dependents
from fusery.graph.integers import Range, range_of
from fusery.sizes.expressions import LARGEST, largest

Ranges = Mapping[Node, Range]


def may_stop(loop: Node) -> bool:
    """Whether it may take fewer steps than its count."""
    flags = loop.operands[1], loop.op.bodies[0].outputs[0]
    return any(_unchecked(flag).op != p.Constant.of(True) for flag in flags)


def _unchecked(node: Node) -> Node:
    while isinstance(node.op, p.Require):
        node = node.operands[0]
    return node


def most_steps(loop: Node, ranges: Ranges) -> float:
    """Infinite if nothing bounds it."""
    count = loop.operands[0]
    most = range_of(count, ranges)[1]
    # A count that is read from an array, as for a sparse row, is mostly far below an axis's size.
    if most > LARGEST and not any(isinstance(x.op, p.Gather) for x in topological([count])):
        most = _steps_within_arrays(loop)
    return max(most, 0) if most <= LARGEST else math.inf


def _steps_within_arrays(loop: Node) -> float:
    """An index that moves with every step soon leaves its axis, counted from either end."""
    (body,), most = loop.op.bodies, math.inf
    changing = dependents(
        body.nodes, body.inputs[: len(body.outputs)], definitions=body.defined_dims
    )
    moving = {body.inputs[0]}
    for node in body.nodes:
        match node.op, [x for x in node.operands if x in changing]:
            case p.Binary("add" | "sub") | p.Unary("neg"), [x] if x in moving:
                moving.add(node)
            case p.Gather() | p.Scatter(), _:
                array, *indices = node.operands
                along = zip(array.shape, indices[isinstance(node.op, p.Scatter) :])
                most = min([most, *(2 * largest(size) for size, x in along if x in moving)])
    return most


def ranges_inside(control: Node, ranges: Ranges) -> list[Range | None]:
    """For each input of its bodies, what is known of an integer."""
    known = [range_of(x, ranges) if x.spec.kind in "iu" else None for x in control.operands[1:]]
    if len(control.op.bodies) == 1:
        state = [None] * len(control.op.results)
        known[: 1 + len(state)] = [(0, max(most_steps(control, ranges) - 1, 0)), *state]
    return known


def ranges_of(inputs: Sequence[Node], known: Sequence[Range | None]) -> dict[Node, Range]:
    return {x: each for x, each in zip(inputs, known) if each}
