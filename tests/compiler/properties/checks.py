"""The properties, and the shrinking of a graph that breaks one.

A `run` takes a graph and its arguments and gives its results: compiled, or only optimised.
"""

import numpy as np

from fusery.errors import FuseryError
from fusery.graph import Graph, ops
from fusery.graph import primitives as p
from fusery.graph.gradients import substitute
from fusery.graph.interpreter import evaluate, interpret
from fusery_compiler.passes import optimize
from tests.compiler.properties.random_graphs import Case, case_of
from tests.compiler.properties.reference import distance, expected


def run_optimized(graph, *arguments):
    return interpret(optimize(graph), *arguments)


def disagreement(case, run):
    """How the results differ from the interpreter's by more than they may, or None."""
    reference, arguments = expected(case), case.arguments
    try:
        results = run(case.graph, *arguments)
    except FuseryError as error:
        return str(error)
    for index, (node, result) in enumerate(zip(case.graph.outputs, results, strict=True)):
        value, slack = reference[node]
        if (result.shape, result.dtype) != (value.shape, value.dtype):
            return f"output {index} is {result.dtype}{result.shape}, not {node.spec}"
        if (wrong := distance(result, value) > slack).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            return (
                f"{wrong.sum()} of {wrong.size} elements of output {index} are wrong; "
                f"at {at}, {result[at]} is not {value[at]} ± {slack[at]:.2g}"
            )
    passed = [x for x in case.graph.inputs if not x.op.weight]
    for x, argument in zip(passed, arguments):
        if x not in case.graph.donated.values() and argument.tobytes() != case.values[x].tobytes():
            return f"the input {x.op.name} was changed"
    return None


def report(case, run, judge=disagreement):
    """None if the case passes, or else the smallest failing case that can be cut out of it."""
    if judge(case, run) is None:
        return None
    while smaller := next((c for c in _smaller(case) if judge(c, run)), None):
        case = smaller
    donated = {index: x.op.name for index, x in case.graph.donated.items()}
    return f"{judge(case, run)}\n{case.graph}\ndonated: {donated}"


def _smaller(case):
    graph, values = case.graph, case.values
    if graph.donated:
        yield case_of(graph.outputs, values)
    inner = [node for node in graph.nodes if node.operands]
    yield from (case_of([node], values) for node in inner if (node,) != graph.outputs)
    for dropped in range(len(graph.outputs) if len(graph.outputs) > 1 else 0):
        kept = [i for i in range(len(graph.outputs)) if i != dropped]
        donated = {kept.index(i): x for i, x in graph.donated.items() if i != dropped}
        yield case_of([graph.outputs[i] for i in kept], values, donated)
    reference = expected(case)
    for node in reversed(inner):
        cut = p.Input(f"x{len(values)}", node.spec)()
        more = {**values, cut: np.array(reference[node][0], order="C")}
        yield case_of(substitute(graph, {node: cut}), more, graph.donated)


def gradients(case, seed):
    """A random weighted sum of the results, the float inputs, and a case of its gradients."""
    numbers = np.random.default_rng(seed)
    watched = {x: p.Watch()(x) for x in case.graph.inputs if x.spec.kind == "f"}
    loss = ops.constant(0.0)
    for y in substitute(case.graph, watched):
        if y.spec.kind == "f":
            loss += ops.reduce("add", y * ops.constant(numbers.normal(size=y.shape)))
    one = ops.constant(1.0)
    requests = [p.Gradient()(x, loss, one) for x in watched.values()]
    return loss, list(watched), case_of(requests or [loss], case.values)


def training_case(case):
    """A step of gradient descent in place, spelled out so that the interpreter can judge it."""
    watched = {x: p.Watch()(x) for x in case.graph.inputs if x.spec.kind == "f"}
    results = [y for y in substitute(case.graph, watched) if y.spec.kind == "f"]
    if not (watched and results):
        return case
    updated = [x - 0.1 * p.Gradient()(w, *results, *results) for x, w in watched.items()]
    donated = {index: x for index, x in enumerate(watched) if not x.op.weight}
    return Case(optimize(case_of(updated, case.values, donated).graph), case.values)


def gradient_error(case, run, seed=0):
    """How far the gradient is from finite differences, relatively; None at a jump or a kink."""
    loss, inputs, derived = gradients(case, seed)
    loss = optimize(Graph([loss])).outputs[0] if _has_gradients(case.graph) else loss
    numbers = np.random.default_rng(seed + 1)
    directions = {x: numbers.normal(size=x.shape) for x in inputs}

    def along(step):
        moved = {x: np.asarray(case.values[x] + step * way) for x, way in directions.items()}
        return float(evaluate([loss], {**case.values, **moved})[0])

    step = 1e-6
    low, middle, high = along(-step), along(0), along(step)
    slope = (high - low) / (2 * step)
    scale = 1 + abs(slope) + abs(middle) / 100
    if not np.isfinite(slope) or abs(high - 2 * middle + low) / step > 1e-4 * scale:
        return None
    results = run(derived.graph, *derived.arguments)
    claimed = sum((result * directions[x]).sum() for x, result in zip(inputs, results))
    return abs(claimed - slope) / scale


def tangent_error(case, seed=0):
    """How far the derivative in a random direction is from what the gradient says, relatively."""
    loss, inputs, derived = gradients(case, seed)
    numbers = np.random.default_rng(seed + 1)
    directions = [numbers.normal(size=x.shape) for x in inputs]
    watched = [request.operands[0] for request in derived.graph.outputs]
    forward = case_of([p.Tangent()(loss, *watched, *map(ops.constant, directions))], case.values)
    slopes = run_optimized(derived.graph, *derived.arguments)
    wanted = sum(map(np.vdot, slopes, directions))
    return abs(run_optimized(forward.graph, *forward.arguments)[0] - wanted) / (1 + abs(wanted))


def _has_gradients(graph):
    return any(isinstance(node.op, p.Gradient) for node in graph.nodes)
