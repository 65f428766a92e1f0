"""Python's integers have no limit, and a loop's have 64 bits. Factorials and powers outgrow them.

Those that follow from the loop's index and from literals are worked out for its first steps and its
last one. If one would wrap around, the loop is left to Python.
"""

import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusery.errors import FuseryError
from fusery.graph import Node, topological
from fusery.graph import primitives as p
from fusery.graph.spec import INT64, Array
from fusery.tracing.flow.scopes import refusal

_STEPS = 128  # in which even Fibonacci's numbers outgrow 64 bits
_EXACT: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "pow": lambda a, b: a ** min(max(b, 0), 64),
    "shl": lambda a, b: a << min(max(b, 0), 64),
}
_PLAIN = (p.Constant, p.Unary, p.Binary, p.Compare, p.Select, p.Cast, p.Reshape, p.Gather)


def refuse(
    index: Node,
    most: float,
    carried: Mapping[Node, tuple[Node, Node]],
    outputs: Sequence[Node],
    inside: set[Node],
) -> None:
    """`carried` has the first and the next value of each Python int. `go` leads the outputs."""
    nodes = topological(outputs, inside.__contains__)
    state = {x: first.op.evaluate() for x, (first, _) in carried.items() if _is_literal(first)}
    while True:
        known = _following_from({index, *state}, nodes)
        if not (lost := [x for x in state if carried[x][1] not in known]):
            break
        del state[lost[0]]
    if not any(map(_may_grow, known)):
        return
    steps = [*range(int(min(most, _STEPS))), *[int(most) - 1] * (_STEPS < most < 2**62)]
    for step in steps:
        values = _evaluated(list(known), {index: np.array(step, INT64), **state})
        state = {x: values[carried[x][1]] for x in state}
        if not values.get(outputs[0], True):
            return


def _is_literal(node: Node) -> bool:
    return isinstance(node.op, p.Constant)


def _following_from(sources: set[Node], nodes: Sequence[Node]) -> dict[Node, None]:
    known = dict.fromkeys(sources)
    for node in nodes:
        is_plain = isinstance(node.op, _PLAIN) and node.shape in ((), (1,))
        if is_plain and all(x in known for x in node.operands):
            known[node] = None
    return known


def _may_grow(node: Node) -> bool:
    """Faster than by a literal in each step."""
    if not isinstance(node.op, p.Binary) or node.dtype != INT64 or node.op.fn not in _EXACT:
        return False
    return node.op.fn not in ("add", "sub") or not any(map(_is_literal, node.operands))


def _evaluated(nodes: Sequence[Node], values: dict[Node, Array]) -> dict[Node, Array]:
    with np.errstate(all="ignore"):
        for node in (node for node in nodes if node not in values):
            operands = [values[x] for x in node.operands]
            try:
                values[node] = np.asarray(node.op.evaluate(*operands))
            except FuseryError:  # such as a negative power, of which Python makes a float
                fits = False
            else:
                exact = _may_grow(node) and _EXACT[getattr(node.op, "fn", "")]
                fits = not exact or exact(*(x.item() for x in operands)) == values[node].item()
            if not fits:
                error = refusal(
                    "an integer in this loop does not fit 64 bits",
                    "start from a float, such as 1.0, or from an np.uint64, which wraps around",
                )
                error.where = node.origin
                raise error
    return values
