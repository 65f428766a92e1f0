"""Simplifying loops and branches: what they carry, what they are given, and what they repeat."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from fusery.graph import Graph, Node, origin, topological
from fusery.graph import primitives as p
from fusery.graph.bodies import Body, is_literal
from fusery.graph.control import Cond, Control, Loop
from fusery.sizes import dims_in
from fusery_compiler.ir.kernel import is_slow
from fusery_compiler.passes.constants import splat_value
from fusery_compiler.passes.rewriting import Pass

Simplify = Callable[[Body], Body]
Results = dict[int, Node]  # what takes the place of each result that is used

_serials = itertools.count()

_COSTLY = (p.MatMul, p.Fourier, p.Conv, p.Pool, p.Reduce, p.Scan, p.ArgSort)
_VIEWS = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.Windows)
_CANNOT_FAIL = (*_COSTLY, *_VIEWS, p.Elementwise, p.Concat, p.SetSlice, p.Constant, p.Iota)


def with_control(outside: Pass, inside: Pass) -> Pass:
    """A pass that takes turns at a graph's nodes and at its loops and branches, until neither
    changes. `inside` is for the nodes of bodies."""

    def run(graph: Graph) -> Graph:
        settled: dict[int, Body] = {}  # by identity, since equal bodies may differ in origins

        def simplify(body: Body) -> Body:
            if id(body) not in settled:
                new = settle(body, inside)
                assert isinstance(new, Body)
                settled[id(new)] = body = new
            return body

        def settle(graph: Graph, nodes: Pass) -> Graph:
            while True:
                before = nodes(graph)
                if (graph := _tidied(before, simplify)) is before:
                    return graph

        return settle(graph, inside if isinstance(graph, Body) else outside)

    return Pass(outside.name, run)


def _tidied(graph: Graph, simplify: Simplify) -> Graph:
    if not graph.has_bodies:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in new:
            continue
        new[node] = node.with_operands(new[x] for x in node.operands)
        if isinstance(node.op, Control):
            users = {x: x.op.index for x in graph.users[node] if isinstance(x.op, p.Result)}
            with origin(node.origin):
                if results := _results(new[node], set(users.values()), simplify):
                    new |= {x: results[index] for x, index in users.items()}
    return graph.with_roots(new[node] for node in graph.roots)


def _results(node: Node, used: Collection[int], simplify: Simplify) -> Results | None:
    assert isinstance(node.op, Control)
    bodies = [simplify(body) for body in node.op.bodies]
    rule = {Loop: _loop, Cond: _cond}.get(type(node.op))
    if rule and (results := rule(bodies, node.operands, used)):
        return results
    if all(new is old for new, old in zip(bodies, node.op.bodies)):
        return None
    return dict(enumerate(type(node.op)(tuple(bodies)).every_result(*node.operands)))  # type: ignore[call-arg]


def _loop(
    bodies: Sequence[Body], operands: Sequence[Node], used: Collection[int]
) -> Results | None:
    (body,), (count, go, *rest) = bodies, operands
    (index, *parameters), (again, *steps) = body.inputs, body.outputs
    results = dict(enumerate(rest[: len(steps)]))
    if any(value is not None and value <= 0 for value in map(splat_value, (count, go))):
        return results
    changing = {parameters[i]: step for i, step in enumerate(steps) if step is not parameters[i]}
    wanted = [parameters[i] for i in used if parameters[i] in changing]
    if not wanted:
        return results
    needed = _needed([*body.definitions, again, *wanted], changing)
    state = [i for i, x in enumerate(parameters) if x in changing and x in needed]
    given = {x: value for x, value in zip(parameters, rest) if x in needed and x not in changing}
    fixed, same = _fewest(given | _hoisted(body, given, needed))
    if not same and len(state) == len(steps) and len(state) + len(fixed) == len(rest):
        return None
    carried = [parameters[i] for i in state]
    body = body.substituted(same, [index, *carried, *fixed], [again, *(steps[i] for i in state)])
    new = Loop((body,)).every_result(count, go, *(rest[i] for i in state), *fixed.values())
    return results | dict(zip(state, new))


def _cond(
    bodies: Sequence[Body], operands: Sequence[Node], used: Collection[int]
) -> Results | None:
    (yes, no), (condition, *rest) = bodies, operands
    if (holds := splat_value(condition)) is not None:
        taken = yes if holds else no
        if not (taken.definitions or taken.conditions):  # which only a body can check
            return dict(enumerate(taken.applied(rest)))
    same_in_both = {(a, b): x for a, b, x in zip(yes.inputs, no.inputs, rest)}
    pairs = list(zip(yes.outputs, no.outputs))
    results = {i: same_in_both[pairs[i]] for i in used if pairs[i] in same_in_both}
    kept = sorted(set(used) - set(results))
    if not kept:
        return results
    roots = [x for body in bodies for x in (*body.definitions, *(body.outputs[i] for i in kept))]
    needed = set(topological(roots))
    read = [i for i in range(len(rest)) if yes.inputs[i] in needed or no.inputs[i] in needed]
    rebuilt = []
    for body in bodies:
        fixed, same = _fewest({body.inputs[i]: rest[i] for i in read})
        if len(fixed) == len(rest) and len(kept) == len(pairs):
            return None
        rebuilt.append(body.substituted(same, list(fixed), [body.outputs[i] for i in kept]))
    return results | dict(zip(kept, Cond(tuple(rebuilt)).every_result(condition, *fixed.values())))


def _needed(roots: Iterable[Node], steps: Mapping[Node, Node]) -> set[Node]:
    """What these need, in this step or, by way of the state, in an earlier one."""
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [steps[node]] if node in steps else node.operands
    return found


def _fewest(given: Mapping[Node, Node]) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """From the outer value of some nodes of a body: that of each input which it is left with,
    and what stands for each of the other nodes."""
    inputs: dict[Node, Node] = {}
    same = {}
    for node, value in given.items():
        if is_literal(value):
            same[node] = value
            continue
        if value not in inputs:
            is_input = isinstance(node.op, p.Input)
            inputs[value] = node if is_input else p.Input(f"hoisted{next(_serials)}", node.spec)()
        if inputs[value] is not node:
            same[node] = inputs[value]
    return {node: value for value, node in inputs.items()}, same


def _hoisted(body: Body, given: Mapping[Node, Node], needed: set[Node]) -> dict[Node, Node]:
    """For the costly nodes that are the same in every step, their values outside the loop.

    Those run even if no step does, so none may fail, or rely on a check that a step makes. Cheap
    work stays, since it costs less than reading its result would.
    """
    outside, hoisted = dict(given), {}
    for node in filter(needed.__contains__, body.nodes):
        if (
            isinstance(node.op, (*_CANNOT_FAIL, p.SizeValue))
            and all(x in outside for x in node.operands)
            and body.checked_dims.isdisjoint(dims_in([*node.shape, *node.op.open_sizes()]))
        ):
            outside[node] = node.with_operands(outside[x] for x in node.operands)
            follows = isinstance(node.op, p.Elementwise | p.Reshape) and any(
                x in hoisted for x in node.operands
            )
            if follows or isinstance(node.op, _COSTLY) or (node.ndim and is_slow(node.op)):
                hoisted[node] = outside[node]
    return hoisted
