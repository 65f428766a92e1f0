"""Whole bodies for a batch, with the loops and branches in them."""

from collections.abc import Callable, Sequence
from functools import partial

from fusery.graph import control, ops, selections
from fusery.graph import primitives as p
from fusery.graph.batching import divergence
from fusery.graph.batching.rules import Value, one_by_one, rule_for
from fusery.graph.bodies import Body, Region
from fusery.graph.control import Loop, Map
from fusery.graph.dependence import dependents
from fusery.graph.node import Node, Primitive
from fusery.graph.spec import Spec
from fusery.sizes import largest


def vectorized(function: Callable[..., Sequence[Node]], batches: Sequence[Node]) -> list[Node]:
    """What a function, which may read any node, gives for each row of some arrays, stacked.

    A derivative has to be spelled out before it can be batched, so is left to the compiler.
    """
    examples = p.Iota(batches[0].shape[0])()
    specs = [examples.spec, *(Spec(x.shape[1:], x.dtype) for x in batches)]
    region = Region(specs, lambda _, *rows: function(*rows))
    body, operands = region.closed(region.captured), [examples, *batches, *region.captured]
    if any(isinstance(node.op, p.Derivative) for node in body.every_node):
        return Map((body,)).every_result(*operands)
    return mapped(body, operands)


def mapped(body: Body, operands: Sequence[Node]) -> list[Node]:
    """The results of a `Map`, without one."""
    (count,) = operands[0].shape
    values = [Value(x, x.ndim > own.ndim, count) for x, own in zip(operands, body.inputs)]
    varying = [x for x, value in zip(body.inputs, values) if value.varies]
    if dependents(body.nodes, varying).keys().isdisjoint(body.definitions):
        return [x.each for x in _applied(body, values, count)]
    return one_by_one(lambda *own: body.applied(own), values, [x.spec for x in body.outputs])


def _applied(body: Body, values: Sequence[Value], count: int) -> list[Value]:
    results: dict[Node, list[Node]] = {}

    def value(new: Node, old: Node) -> Value:
        return Value(new, new.ndim > old.ndim, count)

    def make(node: Node, op: Primitive, given: Sequence[Node]) -> Node:
        if isinstance(op, p.Result):
            return results[node.operands[0]][op.index]
        operands = list(map(value, given, node.operands))
        if op.bodies:
            results[node] = _control(op, operands)
            return node
        rule = rule_for(type(op))
        return rule(op, *operands) if rule and any(x.varies for x in operands) else op(*given)

    return list(map(value, body.applied([x.node for x in values], make), body.outputs))


def _control(op: Primitive, operands: Sequence[Value]) -> list[Node]:
    assert isinstance(op, control.Control)
    varying, count = {i for i, x in enumerate(operands) if x.varies}, operands[0].count
    if not varying:
        return op.every_result(*(x.node for x in operands))
    vary = divergence.results_vary(op, varying)
    if not divergence.suits_a_batch(op, varying):
        stacks = one_by_one(op.every_result, operands, op.results)
        return stacks if all(vary) else _with_shared(stacks, vary)
    if divergence.parts_ways(op, varying):
        return _loop_apart(op, *operands) if isinstance(op, Loop) else _cond_apart(op, *operands)

    def run(body: Body, values: Sequence[Value], vary: Sequence[bool]) -> list[Node]:
        return [x.each if v else x.node for x, v in zip(_applied(body, values, count), vary)]

    if not isinstance(op, Loop):
        yes, no = (partial(run, body, operands[1:], vary) for body in op.bodies)
        return control.cond(operands[0].node, yes, no)

    def step(*carried: Node) -> list[Node]:
        own = [Value(x, varies, count) for x, varies in zip(carried, [False, *vary])]
        return run(op.bodies[0], [*own, *operands[2 + len(vary) :]], [False, *vary])

    state = [x.each if varies else x.node for x, varies in zip(operands[2:], vary)]
    return control.loop(step, state, operands[0].node, operands[1].node)


def _with_shared(stacks: Sequence[Node], vary: Sequence[bool]) -> list[Node]:
    """A result that depends on no example must not come to vary, since sizes may rest on it."""
    firsts = (ops.pad(x, [0] * x.ndim, [1] + [0] * (x.ndim - 1)) for x in stacks)  # even of none
    return [
        x if v else ops.gather(first, ops.constant(0)) for x, first, v in zip(stacks, firsts, vary)
    ]


def _some(values: Sequence[Value], rows: Node) -> list[Value]:
    """The values of just some examples. No other can then fail, or give a NaN to a gradient."""
    (count,) = rows.shape
    return [
        Value(ops.gather(x.node, rows) if x.varies else x.node, x.varies, count) for x in values
    ]


def _cond_apart(op: Primitive, condition: Value, *rest: Value) -> list[Node]:
    """Each branch runs for its own examples, if it has any, unless it is harmless to the rest."""
    if all(_is_harmless(body, rest) for body in op.bodies):
        pairs = zip(*(_applied(body, rest, condition.count) for body in op.bodies))
        return [
            ops.select(ops.reshape(condition.node, (a.count, *[1] * a.spec.ndim)), a.each, b.each)
            for a, b in pairs
        ]

    def fill(body: Body, takes: Node, results: Sequence[Node]) -> list[Node]:
        rows = _rows(takes)
        own = _applied(body, _some(rest, rows), rows.shape[0])
        return [ops.scatter("set", result, x.each, rows) for result, x in zip(results, own)]

    results = [ops.full((condition.count, *spec.shape), 0, spec.dtype) for spec in op.results]
    for body, takes in zip(op.bodies, [condition.node, ~condition.node]):
        taken = partial(fill, body, takes, results)
        results = control.cond(ops.reduce("max", takes), taken, results.copy)
    return results


def _is_harmless(body: Body, values: Sequence[Value]) -> bool:
    """Elementwise work cannot fail, and a select keeps its NaNs out of each example's gradient.
    It would not keep out those of work that all examples share."""
    own = dependents(body.nodes, [x for x, value in zip(body.inputs, values) if value.varies])
    work = (x for x in body.nodes if x.operands and not isinstance(x.op, p.Broadcast | p.Reshape))
    return not body.conditions and all(isinstance(x.op, p.Elementwise) and x in own for x in work)


def _loop_apart(op: Loop, limit: Value, go: Value, *rest: Value) -> list[Node]:
    """The examples that are still going take steps together, until one of them has finished."""
    end = len(op.results)

    def until_one_ends(_: Node, done: Node, going: Node, *state: Node) -> list[Node]:
        rows = _rows(going)
        (count,), (own_limit, *fixed) = rows.shape, _some([limit, *rest[end:]], rows)

        def step(_: Node, index: Node, __: Node, *own: Node) -> list[Node]:
            values = [Value(index, False, count), *(Value(x, True, count) for x in own), *fixed]
            goes, *new = (x.each for x in _applied(op.bodies[0], values, count))
            goes &= ops.compare("lt", index + 1, own_limit.node)
            return [ops.reduce("min", goes), index + 1, goes, *new]

        done, *own = control.loop(step, [done, *(ops.gather(x, rows) for x in (going, *state))])
        new = [ops.scatter("set", x, part, rows) for x, part in zip((going, *state), own)]
        return [ops.reduce("max", new[0]), done, *new]

    going = go.each & ops.compare("gt", limit.each, 0)
    start = [ops.constant(0), going, *(x.each for x in rest[:end])]
    return control.loop(until_one_ends, start, go=ops.reduce("max", going))[2:]


def _rows(mask: Node) -> Node:
    """Where it is true, which is somewhere."""
    most = max(largest(mask.shape[0]), 1)
    return selections.flat_nonzero(mask, lambda count: ops.define_size(count, most, 1))
