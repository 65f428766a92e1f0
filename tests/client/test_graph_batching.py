"""Graphs for a batch, against the interpreter on one example after another."""

import random

import numpy as np
import pytest

from fusery.graph import Graph, Spec, batching, control, ops
from fusery.graph import primitives as p
from fusery.graph.batching.rules import rule_for
from fusery.graph.gradients import substitute
from fusery.graph.interpreter import evaluate, interpret
from fusery.graph.node import PRIMITIVES
from fusery.sizes import Dim
from tests.compiler.properties.random_graphs import random_case


def test_every_primitive_with_operands_has_a_rule():
    leaves = {p.Input, p.Constant, p.Blank, p.Iota, p.SizeValue}
    with_bodies = {control.Loop, control.Cond, p.Result, p.DefineSize}  # see batching/bodies.py
    for_the_compiler = {p.Gradient, p.Tangent, control.Map}
    without = {kind for kind in PRIMITIVES.values() if not rule_for(kind)}
    assert without == leaves | with_bodies | for_the_compiler


def check(function, batches, shared=(), count=None):
    """`function` takes a row of each batch, and then the shared arrays."""
    batches, shared = [list(map(np.asarray, arrays)) for arrays in (batches, shared)]
    specs = [Spec((count or len(x), *x.shape[1:]), x.dtype) for x in batches]
    specs += [Spec(x.shape, x.dtype) for x in shared]
    inputs = [p.Input(f"x{i}", spec)() for i, spec in enumerate(specs)]
    rows, rest = inputs[: len(batches)], inputs[len(batches) :]
    graph = Graph(batching.vectorized(lambda *own: function(*own, *rest), rows), inputs)
    found = interpret(graph, *batches, *shared)
    own = [p.Input(f"row{i}", Spec(x.shape[1:], x.dtype))() for i, x in enumerate(batches)]
    alone = Graph(function(*own, *rest), [*own, *rest])
    for index, example in enumerate(zip(*batches)):
        for stack, wanted in zip(found, interpret(alone, *example, *shared), strict=True):
            np.testing.assert_allclose(stack[index], wanted, rtol=1e-9, atol=1e-12, strict=True)
    return graph


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)])
def test_random_graphs(seeds):
    for seed in seeds:
        case, choose = random_case(seed, smooth=True), random.Random(seed)
        inputs = choose.sample(case.graph.inputs, len(case.graph.inputs))
        if not inputs:
            continue
        values, varying = [case.values[x] for x in inputs], choose.randint(1, len(inputs))
        batches = [np.stack([x, np.flip(x), x]) for x in values[:varying]]

        def function(*given, graph=case.graph, inputs=inputs):
            return substitute(graph, dict(zip(inputs, given)))

        check(function, batches, values[varying:], Dim("b", 9) if seed % 3 == 0 else None)


def uniform(*shape):
    return np.random.default_rng(shape).uniform(0.2, 0.9, shape)


@pytest.mark.parametrize("groups", [1, 2])
def test_images_and_filters_vary_alone_or_together(groups):
    conv = p.Conv((1,), (1,), (1,), (0,), (1,), groups)
    x, w = uniform(3, 2, 4, 6), uniform(3, 6, 4 // groups, 2)
    check(lambda x, w: [conv(x, w)], [x, w])
    check(lambda x, w: [conv(x, w)], [x], [w[0]])
    check(lambda w, x: [conv(x, w)], [w], [x[0]])


def test_boxes_are_suppressed_for_each_example():
    rows = np.float32([[0, 0, 2, 2, 0.5, 9], [0, 0, 2, 2.1, 0.5, -1], [5, 5, 6, 6, 0.5, -1]])
    check(lambda x: [p.Suppress()(x)], [[rows, rows * np.float32([1, 1, 1, 1, 2, 1])]])


def test_a_shared_matrix_makes_one_product():
    for order in (1, -1):
        graph = check(lambda *x: [ops.matmul(*x[::order])], [uniform(7, 3)], [uniform(3, 3)])  # noqa: B023
        assert [x.shape for x in graph.nodes if isinstance(x.op, p.MatMul)] == [(7, 3)]


def looked_up(i, table):
    inside = ops.compare("lt", i, 3)
    return control.cond(inside, lambda: [ops.gather(table, i)], lambda: [ops.reduce("add", table)])


@pytest.mark.parametrize("indices", [[1, 7, 2, 9], [7, 8], [0, 1]])
def test_an_example_checks_no_index_in_a_branch_that_it_does_not_take(indices):
    check(looked_up, [indices], [uniform(3)])


@pytest.mark.parametrize("count", [None, Dim("b", 9)])
@pytest.mark.parametrize("together", [False, True])
def test_each_example_takes_its_own_steps(together, count):
    """One that went on would read beyond its row."""

    def walk(steps, row, h, w):
        def step(i, h, seen):
            h = ops.matmul(w, h) if together else h * 1.5
            x = ops.gather(row, i + 4 - steps)
            return ops.compare("lt", ops.reduce("add", h), 5), h + x, seen + 1

        return control.loop(step, [h, ops.constant(0)], steps)

    graph = check(walk, [[4, 0, 2, -1, 3], uniform(5, 4), uniform(5, 3)], [uniform(3, 3)], count)
    assert together == any(isinstance(x.op, p.DefineSize) for x in graph.every_node)


def test_a_loop_that_all_take_alike_keeps_shared_state_shared():
    def powers(x, w):
        def step(i, a, b):
            (c,) = control.cond(ops.compare("lt", i, 2), lambda: [a * b], lambda: [a + x])
            return True, c, b * w

        return control.loop(step, [w, w], 4)

    graph = check(powers, [uniform(5, 3)], [uniform(3)])
    assert [x.op.results for x in graph.nodes if x.op.bodies] == [
        (Spec((5, 3), "float64"), Spec((3,), "float64"))
    ]


def test_sizes_may_differ_between_examples_on_the_way():
    def prefix(count, x):
        return ops.reduce("add", ops.slice_axis(x, 0, 0, ops.define_size(count, 4)))

    def in_a_loop(count, x):
        return control.loop(
            lambda i, s, n: (True, s + prefix(count + i, x), n + 1),
            [prefix(ops.constant(1), x), ops.constant(0)],
            2,
        )

    check(lambda *given: [prefix(*given)], [[0, 4, 2], uniform(3, 4)])
    check(in_a_loop, [[0, 3, 2], uniform(3, 4)])


def test_a_map_is_the_same_on_the_interpreter_and_survives_a_file():
    x, w = p.Input("x", Spec((Dim("b", 9), 3), "float64"))(), ops.constant(uniform(3))

    def slope(row):
        watched = p.Watch()(row * w)
        return [p.Gradient()(watched, watched, row), row * w]

    graph = Graph(batching.vectorized(slope, [x]))
    assert Graph.from_json(graph.to_json()).hash == graph.hash
    (node,) = {result.operands[0] for result in graph.outputs}
    plain = node.op.with_bodies(
        lambda body: body.replace(outputs=body.outputs[1:], output_names=None)
    )
    found = interpret(Graph(plain.every_result(*node.operands)), uniform(4, 3))
    np.testing.assert_array_equal(*found, uniform(4, 3) * evaluate([w], {})[0])
