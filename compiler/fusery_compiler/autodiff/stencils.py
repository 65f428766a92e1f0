"""The cotangent of an array that a stencil reads, as a stencil itself.

Each slice that was read adds a shifted copy of much the same array. Added one by one, those take a
pass each. Padded with zeros once, that array can be read at all its shifts in one pass.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Sequence

from fusery.graph import Node, ops, topological
from fusery.graph import primitives as p
from fusery.sizes import is_open, largest
from fusery_compiler.autodiff import views

_FEWEST_SHIFTS = 3
_SMALLEST = 256  # elements


def is_shift(view: Node) -> bool:
    """Whether it is a slice of most of a large array, from a fixed place."""
    if not isinstance(view.op, p.Slice) or any(map(is_open, view.op.starts)):
        return False
    size, whole = largest(view.spec.size), largest(view.operands[0].spec.size)
    return set(view.op.steps) == {1} and size >= max(whole // 2, _SMALLEST)


def sharing(shifts: Sequence[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """Those slices, each with its cotangent, that are made of what enough of the others are."""
    terms = [_terms(part) for _, part in shifts]
    uses = Counter(x for each in terms for x in each)
    shares = (each and all(uses[x] >= _FEWEST_SHIFTS for x in each) for each in terms)
    return list(itertools.compress(shifts, shares))


def added(whole: Node, shifts: Sequence[tuple[Node, Node]]) -> Node:
    """The sum of an array and the cotangents of some slices of it."""
    starts = [view.op.starts for view, _ in shifts if isinstance(view.op, p.Slice)]
    first, last = ([*map(end, zip(*starts))] for end in (min, max))
    room = [size + b - a for size, a, b in zip(whole.shape, first, last)]
    steps = (1,) * whole.ndim

    @functools.cache
    def padded(term: Node) -> Node:
        return p.SetSlice(tuple(last), steps)(ops.full(room, 0, term.dtype), term)

    parts = [] if views.is_zero(whole) else [_without_pass(whole)]
    for start, (_, part) in zip(starts, shifts):
        new: dict[Node, Node] = {}
        for node in topological([part], _is_linear):
            if _is_linear(node):
                new[node] = node.op(*(new[x] for x in node.operands))
            elif _is_scalar(node):
                new[node] = ops.broadcast_to(node.operands[0], whole.shape)
            else:
                new[node] = p.Slice(tuple(map(operator.sub, last, start)), whole.shape, steps)(
                    padded(node)
                )
        parts.append(new[part])
    return functools.reduce(operator.add, parts)


def _terms(part: Node) -> list[Node]:
    """The arrays of which it is a weighted sum."""
    return [x for x in topological([part], _is_linear) if not (_is_linear(x) or _is_scalar(x))]


def _is_scalar(node: Node) -> bool:
    return isinstance(node.op, p.Broadcast) and node.operands[0].spec.size == 1


def _is_linear(node: Node) -> bool:
    """Whether it keeps zeros, so that its operands can be padded in its place."""
    scalars = list(map(_is_scalar, node.operands))
    match node.op:
        case p.Binary("add" | "sub") | p.Unary("neg"):
            return not any(scalars)
        case p.Binary("mul"):
            return sum(scalars) == 1
    return node.op == p.Binary("div") and scalars == [False, True]


def _without_pass(whole: Node) -> Node:
    """Zeros that were written into most of an array are cheaper to select."""
    if not (isinstance(whole.op, p.SetSlice) and views.is_zero(whole.operands[1])):
        return whole
    if not is_shift(hole := views.overwritten(whole)):
        return whole
    inside = ops.in_box(whole.shape, whole.op.starts, hole.shape)
    return ops.select(inside, 0, whole.operands[0])
