"""Which nodes are later versions of an array, and so may take over its memory."""

from functools import lru_cache

from fusery.graph import Node, Primitive
from fusery.graph import primitives as p
from fusery.graph.control import Loop
from fusery.graph.spec import accumulator


@lru_cache(maxsize=256)
def overwritten_by(op: Primitive) -> dict[int, int]:
    """For the results of a loop or a branch that take the place of an operand, its position."""
    if isinstance(op, Loop):
        return {index: 2 + index for index in range(len(op.results))}
    found: dict[int, int] = {}
    for body in op.bodies:
        positions = {node: position for position, node in enumerate(body.inputs, 1)}
        for index, output in enumerate(body.outputs):
            oldest = versions_of(output)[-1]
            if oldest.spec == output.spec and positions.get(oldest) not in (None, *found.values()):
                found.setdefault(index, positions[oldest])
    return found


def is_update(node: Node) -> bool:
    """Sums of half floats are kept in float32, so need memory of their own."""
    if isinstance(node.op, p.Scatter):
        return node.op.fn == "set" or accumulator(node.dtype) == node.dtype
    return isinstance(node.op, p.SetSlice)


def versions_of(node: Node) -> list[Node]:
    """A node, and those of which it is only an update or a rearrangement, the oldest last."""
    found = [node]
    while (older := _older(node)) and older.spec.size == node.spec.size:
        found.append(node := older)
    return found


def _older(node: Node) -> Node | None:
    if isinstance(node.op, p.Result):
        (control,) = node.operands
        position = overwritten_by(control.op).get(node.op.index)
        return None if position is None else control.operands[position]
    moves = is_update(node) or isinstance(node.op, p.Reshape | p.Transpose)
    return node.operands[0] if moves else None
