"""Rules for large arrays that are a short formula over small ones, as an outer product is.

The Jacobian or Hessian of a function of slices is one: an identity matrix, sliced, scaled, padded
and summed. With the moves done on the small arrays, it is written in one pass.
"""

from collections.abc import Callable

from fusery.graph import Node, ops, topological
from fusery.graph.primitives import Broadcast, Elementwise, SetSlice, Slice, Transpose
from fusery_compiler.ir.kernel import is_slow
from fusery_compiler.passes.rewriting import on

_MOST_NODES = 128
_SMALLER = 16  # how many times


def _formula(node: Node) -> list[Node] | None:
    """Its quick elementwise nodes, and the broadcasts from which they start, operands first."""
    steps = iter(range(_MOST_NODES))

    def is_step(x: Node) -> bool:
        return isinstance(x.op, Elementwise) and not is_slow(x.op) and next(steps, None) is not None

    if node.spec.is_open:
        return None
    nodes = topological([node], is_step)
    known: set[Node] = set()
    for x in nodes:
        is_small = isinstance(x.op, Broadcast) and x.operands[0].spec.size * _SMALLER <= x.spec.size
        if not (is_small or (isinstance(x.op, Elementwise) and known.issuperset(x.operands))):
            return None
        known.add(x)
    return nodes


def _over(formula: list[Node], change: Callable[[Node], Node]) -> Node:
    """The same formula, with each of its broadcasts changed."""
    new: dict[Node, Node] = {}
    for x in formula:
        new[x] = change(x) if isinstance(x.op, Broadcast) else x.op(*(new[y] for y in x.operands))
    return new[formula[-1]]


@on(Slice, Transpose)
def move_factors(node: Node) -> Node | None:
    formula = _formula(node.operands[0])
    return _over(formula, node.op) if formula and len(formula) > 1 else None


@on(SetSlice)
def select_what_is_written(node: Node) -> Node | None:
    assert isinstance(node.op, SetSlice)
    (x, patch), starts = node.operands, node.op.starts
    is_plain = set(node.op.steps) == {1} and not node.op.open_sizes()
    if not (is_plain and _formula(x) and (formula := _formula(patch))):
        return None

    def padded(broadcast: Node) -> Node:
        (small,) = broadcast.operands
        before = [start if size != 1 else 0 for start, size in zip(starts, small.shape)]
        after = [
            n - a - size if size != 1 else 0 for n, a, size in zip(x.shape, before, small.shape)
        ]
        return ops.broadcast_to(ops.pad(small, before, after), x.shape)

    return ops.select(ops.in_box(x.shape, starts, patch.shape), _over(formula, padded), x)
