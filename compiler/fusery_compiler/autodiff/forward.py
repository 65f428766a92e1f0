"""The forward pass, which computes tangents beside the values, and so stores nothing.

It has no table of rules. A primitive's gradient rule is linear in the cotangent, and the backward
pass through that rule is the primitive's own derivative.
"""

from collections.abc import Collection, Mapping, Sequence

from fusery.graph import Node, ops, origin, topological
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.control import Cond, Loop
from fusery.graph.dependence import dependents, operands_behind
from fusery.graph.node import collecting
from fusery_compiler.autodiff import views
from fusery_compiler.autodiff.assembly import body_of, definitions_among, parameters
from fusery_compiler.autodiff.backward import Backward
from fusery_compiler.autodiff.rules import RULES, Setting, has_derivative

_MOVES = (p.Slice, p.SetSlice, p.Broadcast, p.Concat, p.Windows, p.Gather, *views.REARRANGEMENTS)
_SUMS = (p.Reduce, p.Scan, p.Pool, p.Scatter)


def push_forward(
    nodes: Sequence[Node], seeds: Mapping[Node, Node], superseded: dict[Node, Node]
) -> dict[Node, Node]:
    """The tangents of the nodes, which come operands first, that depend on the seeded ones.

    A loop or a branch is superseded by one that gives tangents too.
    """
    tangents = dict(seeds)
    of_results: dict[Node, dict[int, Node]] = {}
    for node in dependents(nodes, seeds, has_derivative):
        with origin(node.origin):
            if isinstance(node.op, p.Result):
                control = _as_it_will_run(node.operands[0], superseded)
                if control not in of_results:
                    both, of_results[control] = _with_tangents(control, tangents)
                    if of_results[control]:
                        superseded[control] = both
                        of_results[both] = of_results[control]
                tangent = of_results[control].get(node.op.index)
            elif any(x in tangents for x in node.operands):
                tangent = _tangent(node, [tangents.get(x) for x in node.operands])
            else:
                continue
            if tangent is not None:
                tangents[node] = tangent + seeds[node] if node in seeds else tangent
    return tangents


def _as_it_will_run(control: Node, superseded: Mapping[Node, Node]) -> Node:
    """With the tapes that it fills, unless it then starts from other values."""
    longer = superseded.get(control, control)
    floats = (x for x in longer.operands if has_derivative(x) and not ops.is_blank(x))
    return longer if set(control.operands).issuperset(floats) else control


def _tangent(node: Node, given: Sequence[Node | None]) -> Node | None:
    op, operands = node.op, node.operands
    is_sum = isinstance(op, _SUMS) and op.fn in ("add", "set")
    if is_sum or isinstance(op, (*_MOVES, p.Select)):
        floats = (ops.full_like(x, 0) if x.spec.kind == "f" else x for x in operands)
        return op(*(tangent or x for tangent, x in zip(given, floats)))
    if isinstance(op, p.MatMul | p.Conv):
        (a, b), (da, db) = operands, given
        first, *second = [op(x, y) for x, y in [(da, b), (a, db)] if x and y]
        return sum(second, first)
    with collecting() as made:
        seed = p.Watch()(ops.full_like(node, 0))
        shares = RULES[type(op)](op, seed, node, *operands)
    pairs = [(x, ops.conform(t, x.shape)) for x, t in zip(shares, given) if x and t]
    rule = topological([x for x, _ in pairs], set(made).__contains__)
    return Backward(rule, [seed], Setting(room=0)).run(pairs).get(seed)


def _with_tangents(node: Node, tangents: Mapping[Node, Node]) -> tuple[Node, dict[int, Node]]:
    """A loop or a branch with more results, and among those the tangent of each that has one."""
    op, operands = node.op, node.operands
    active = {i for i, x in enumerate(operands) if x in tangents}
    varying = [k for k, behind in enumerate(operands_behind(op, has_derivative)) if behind & active]
    if not varying:
        return node, {}
    if isinstance(op, Cond):
        given = sorted(active)
        bodies = (_pushed(body, [i - 1 for i in given], varying, ()) for body in op.bodies)
        both = Cond(tuple(bodies))(*operands, *(tangents[operands[i]] for i in given))
    else:
        end = 2 + len(op.results)
        state, fixed = [k + 2 for k in varying], [i for i in sorted(active) if i >= end]
        carried = [i - 1 for i in state]
        body = _pushed(op.bodies[0], [*carried, *(i - 1 for i in fixed)], carried, range(end - 1))
        start, rest = (
            [tangents.get(operands[i]) or _no_tangent(operands[i]) for i in each]
            for each in (state, fixed)
        )
        both = Loop((body,))(*operands[:end], *start, *operands[end:], *rest)
    more = enumerate(varying, len(op.results))
    return both, {k: p.Result(index, op.results[k])(both) for index, k in more}


def _no_tangent(node: Node) -> Node:
    return node if ops.is_blank(node) else ops.full_like(node, 0)


def _pushed(
    body: Body, given: Sequence[int], wanted: Sequence[int], state: Collection[int]
) -> Body:
    """The body with tangents for some inputs and outputs. Those of the state follow the state."""
    superseded: dict[Node, Node] = {}
    with collecting() as made:
        inputs = parameters("input", (x.spec for x in body.inputs))
        outputs = body.applied(inputs)
        seeds = parameters("tangent", (inputs[i].spec for i in given))
        found = push_forward(
            topological(outputs), {inputs[i]: x for i, x in zip(given, seeds)}, superseded
        )
        outputs += [found.get(outputs[i]) or ops.full_like(outputs[i], 0) for i in wanted]
    own, theirs = len(state), sum(i in state for i in given)
    inputs = [*inputs[:own], *seeds[:theirs], *inputs[own:], *seeds[theirs:]]
    return body_of(inputs, outputs, definitions_among(made), superseded)
