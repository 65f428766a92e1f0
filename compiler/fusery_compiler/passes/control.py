"""Simplifying loops and branches: what they carry, what they are given, and what they repeat."""

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from fusery.graph import Graph, Node, ops, origin, topological
from fusery.graph import primitives as p
from fusery.graph.bodies import Body, is_literal
from fusery.graph.control import Cond, Control, Loop
from fusery.sizes import always, as_size, dims_in, largest
from fusery_compiler.ir.estimates import typical
from fusery_compiler.ir.kernel import is_slow
from fusery_compiler.passes.constants import splat_value
from fusery_compiler.passes.rewriting import Pass

Simplify = Callable[[Body], Body]
Movable = Callable[[Node], bool]  # whether a node may leave its loop
Results = dict[int, Node]  # what takes the place of each result that is used

_serials = itertools.count()

_FEW_ROWS = 16  # of a product that takes as long to read its other operand as to multiply
_COSTLY = (p.MatMul, p.Fourier, p.Conv, p.Pool, p.Reduce, p.Scan, p.ArgSort)
_VIEWS = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.Windows)
_CANNOT_FAIL = (*_COSTLY, *_VIEWS, p.Elementwise, p.Concat, p.SetSlice, p.Constant, p.Iota)
_POLYNOMIAL = ("neg", "add", "sub", "mul")


def cannot_fail(node: Node) -> bool:
    return isinstance(node.op, (*_CANNOT_FAIL, p.SizeValue))


def has_finite_slope(node: Node) -> bool:
    """Outside its loop, `sqrt(0)` would make NaN of the zero gradient of a step that never runs."""
    is_function = isinstance(node.op, p.Unary | p.Binary) and node.spec.kind == "f"
    return cannot_fail(node) and not (is_function and vars(node.op)["fn"] not in _POLYNOMIAL)


def with_control(outside: Pass, inside: Pass, movable: Movable = cannot_fail) -> Pass:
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
                if (graph := _tidied(before, simplify, movable)) is before:
                    return graph

        return settle(graph, inside if isinstance(graph, Body) else outside)

    return Pass(outside.name, run)


def _tidied(graph: Graph, simplify: Simplify, movable: Movable) -> Graph:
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
                if results := _results(new[node], set(users.values()), simplify, movable):
                    new |= {x: results[index] for x, index in users.items()}
    return graph.with_roots(new[node] for node in graph.roots)


def _results(
    node: Node, used: Collection[int], simplify: Simplify, movable: Movable
) -> Results | None:
    assert isinstance(node.op, Control)
    bodies = [simplify(body) for body in node.op.bodies]
    if isinstance(node.op, Loop) and (results := _loop(bodies, node.operands, used, movable)):
        return results
    if isinstance(node.op, Cond) and (results := _cond(bodies, node.operands, used)):
        return results
    if all(new is old for new, old in zip(bodies, node.op.bodies)):
        return None
    return dict(enumerate(type(node.op)(tuple(bodies)).every_result(*node.operands)))  # type: ignore[call-arg]


def _loop(
    bodies: Sequence[Body], operands: Sequence[Node], used: Collection[int], movable: Movable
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
    outside = _outside(body, given, set(filter(movable, needed)))
    if again.op == p.Constant.of(True) and (ahead := _ahead_of_time(body, count, outside, needed)):
        body = body.substituted(ahead, body.inputs, body.outputs)
        return dict(enumerate(Loop((body,)).every_result(*operands)))
    fixed, same = _fewest(given | _hoisted(outside))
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


def _outside(body: Body, given: Mapping[Node, Node], movable: set[Node]) -> dict[Node, Node]:
    """For the nodes that are the same in every step, their values outside the loop.

    Those run even if no step does, so none may fail, or rely on a check that a step makes.
    """
    outside = dict(given)
    for node in filter(movable.__contains__, body.nodes):
        dims = dims_in([*node.shape, *node.op.open_sizes()])
        if all(x in outside for x in node.operands) and body.checked_dims.isdisjoint(dims):
            outside[node] = node.with_operands(outside[x] for x in node.operands)
    return outside


def _hoisted(outside: Mapping[Node, Node]) -> dict[Node, Node]:
    """The costly ones. Cheap work stays, since it costs less than reading its result would."""
    hoisted: dict[Node, Node] = {}
    for node, value in outside.items():
        is_cheap = isinstance(node.op, p.Elementwise | p.Reshape)
        follows = is_cheap and any(x in hoisted for x in node.operands)
        if follows or isinstance(node.op, _COSTLY) or (node.ndim and is_slow(node.op)):
            hoisted[node] = value
    return hoisted


def _ahead_of_time(
    body: Body, count: Node, outside: Container[Node], needed: set[Node]
) -> dict[Node, Node]:
    """One `xs[t] @ w` as `(xs @ w)[t]`, whose product can be hoisted, and then reads w only once.

    The loop must have a step for each row of xs.
    """
    products = (x for x in body.nodes if x in needed and isinstance(x.op, p.MatMul) and x.ndim == 2)
    for node, side in itertools.product(products, (0, 1)):
        rows, w = node.operands[side], node.operands[1 - side]
        is_view = isinstance(rows.op, p.Reshape) and rows.operands[0].spec.size == rows.spec.size
        picked = rows.operands[0] if is_view else rows
        if not (isinstance(picked.op, p.Gather) and len(picked.operands) == 2 and w in outside):
            continue
        xs, index = picked.operands
        steps, height = xs.shape[0], rows.shape[side]
        is_few = typical(height) <= _FEW_ROWS if side == 0 else height == 1
        is_free = body.checked_dims.isdisjoint(dims_in([*xs.shape, *node.shape]))
        if xs in outside and not index.ndim and is_few and is_free and _reaches(count, steps):
            with origin(node.origin):
                stacked = ops.reshape(xs, (steps * height, rows.shape[1 - side]))
                every = p.MatMul()(stacked, ops.transpose(w, (1, 0)) if side else w)
            with origin(picked.origin):
                return {node: ops.gather(ops.reshape(every, (steps, *node.shape)), index)}
    return {}


def _reaches(count: Node, steps: int) -> bool:
    known = count.op.size if isinstance(count.op, p.SizeValue) else splat_value(count)
    return known is not None and always(as_size(known) - steps) and largest(steps) > 1
