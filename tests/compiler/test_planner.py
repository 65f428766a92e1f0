"""What is fused, hoisted, shared and reused."""

import numpy as np
import pytest

from fusery.errors import OutOfRangeError
from fusery.graph import Graph, Spec, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery_compiler.autodiff import differentiate
from fusery_compiler.ir import dialect
from fusery_compiler.ir.memory import Arena
from fusery_compiler.ir.plan import Launch
from fusery_compiler.planner import winograd
from tests.compiler.test_kernels import CASES, build, conv, layer_norm, relu, softmax, swap
from tests.compiling import (
    check_compiled,
    check_results,
    plan_of,
    program_of,
    run_compiled,
    stages_of,
)


def labels(graph, **options):
    return [step.label for step in plan_of(graph, options).run if isinstance(step, Launch)]


def exp(x):
    return ops.unary("exp", x)


@pytest.mark.parametrize("shape", [(7,), (4, 10), (2048, 1024), (3, 5, 333)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: relu(ops.unary("sin", x) + y),
        lambda x, y: softmax(x + y),
        lambda x, y: layer_norm(x, y, y),
        lambda x, y: [ops.reduce("add", x, [-1]), ops.reduce("max", x * y, [-1])],
        lambda x, y: exp(p.Scan("add", x.ndim - 1)(x * y)),
    ],
    ids=["map", "softmax", "layer norm", "side by side", "scan"],
)
def test_is_one_kernel(function, shape):
    assert len(labels(build(function, shape, shape[-1:])[0])) == 1


def test_fusion_can_be_switched_off():
    assert len(labels(build(*CASES["map"])[0], fuse=False)) == 3


def test_attention_keeps_its_scores_out_of_the_arena():
    plan = plan_of(build(CASES["attention"][0], *[(12, 256, 64)] * 3)[0])
    assert [step.label.split()[0] for step in plan.run] == ["attention"]
    assert plan.arena_bytes == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: [exp(x) + 1, ops.reduce("add", exp(x), [0])],
        lambda x, y: exp(x) + swap(exp(x)),
        lambda x, y: x * exp(y),
    ],
)
def test_expensive_work_is_done_once_per_element(function):
    plan = plan_of(build(function, (300, 300), (300,))[0])
    stages = [
        stage for step in plan.run for stage in dialect.read(plan.kernels[step.kernel]).stages
    ]
    (heavy,) = [stage for stage in stages if stage.cost >= 12]
    assert heavy.cost < 24
    assert all(access.footprint(heavy.sizes) == np.prod(heavy.sizes) for access in heavy.reads)


def layers(x, *weights):
    for w in weights:
        x = relu(ops.matmul(x, w))
    return x


def test_equal_layers_share_a_kernel_and_two_buffers():
    plan = plan_of(build(layers, (64, 96), *[(96, 96)] * 6, weights=range(1, 7))[0])
    assert len(plan.run) == 6
    assert len({step.kernel for step in plan.run}) == 1
    assert plan.arena_bytes == 2 * 64 * 96 * 4


def recurrence(xs, w, u):
    states = [ops.full((8, 20), 1, "float32")]
    for t in range(xs.shape[0]):
        x = ops.reshape(ops.slice_axis(xs, 0, t, t + 1), (8, 30))
        states.append(ops.unary("tanh", ops.matmul(x, w) + ops.matmul(states[-1], u)))
    return ops.concat(states[1:], 0)


@pytest.mark.parametrize("weights", [(), (1, 2)])
def test_the_steps_of_a_loop_share_their_kernels_and_panels(weights):
    short, long = (
        build(recurrence, (n, 8, 30), (30, 20), (20, 20), weights=weights) for n in (4, 12)
    )
    few, many = plan_of(short[0]), plan_of(long[0])
    assert (len(many.kernels), many.prepared_bytes) == (len(few.kernels), few.prepared_bytes)
    check_compiled(long[0], *long[1], tolerance=1e-3)


def test_work_on_weights_is_done_at_load():
    graph, arguments = build(lambda x, w: x + exp(swap(w)), (40, 50), (50, 40), weights=[1])
    plan = plan_of(graph)
    assert ["exp" in step.label for step in (*plan.prepare, *plan.run)] == [True, False]
    check_compiled(graph, *arguments)


def test_a_dead_buffer_is_written_over():
    def chain(x):
        for _ in range(4):  # each total is a barrier between kernels
            x = exp(x - ops.reduce("max", x))
        return ops.reduce("add", x)

    graph, arguments = build(chain, (1 << 18,))
    assert plan_of(graph).arena_bytes < 1.1 * arguments[0].nbytes
    check_compiled(graph, *arguments)


def test_filling_an_array_row_by_row_copies_nothing():
    def fill(x):
        rows = ops.full((6, 50), 0, "float32")
        for i in range(5):
            rows = p.SetSlice((i, 0), (1, 1))(rows, x * float(i + 2))
        return rows

    graph, arguments = build(fill, (1, 50))
    assert plan_of(graph).arena_bytes == 0
    check_compiled(graph, *arguments)


def test_the_arena_reuses_and_joins_gaps():
    arena = Arena()
    first, second, _ = (arena.allocate(100) for _ in range(3))
    arena.release(first, 100)
    arena.release(second, 100)
    assert (arena.allocate(256), arena.size) == (0, 384)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: [y, x],
        lambda x, y: [swap(x) + y, x * y],
        lambda x, y: [x + y, ops.matmul(x, y)],
    ],
    ids=["swap", "transpose", "product"],
)
def test_donated_inputs_are_read_before_they_are_overwritten(function):
    graph, arguments = build(function, (150, 150), (150, 150))
    expected = run_compiled(graph, *arguments)
    run_compiled(graph.replace(donated=dict(enumerate(graph.inputs))), *arguments)
    np.testing.assert_array_equal(arguments, expected)


def test_a_bad_index_leaves_donated_inputs_alone():
    x, i = p.Input("x", Spec((4,)))(), p.Input("i", Spec((2,), "int64"))()
    run = program_of(Graph([x + 1, ops.gather(x, i)], [x, i], donated={0: x}))
    values = np.zeros(4, np.float32)
    with pytest.raises(OutOfRangeError):
        run(values, np.array([0, 4]))
    assert not values.any()


@pytest.mark.parametrize("m", winograd.POINTS)
def test_winograd_matrices_correlate(m):
    of_input, of_filter, of_output = winograd.matrices(m)
    x, w = np.arange(m + 2) ** 2 - 3.0, np.array([2.0, -1, 5])
    np.testing.assert_allclose(of_output @ (of_input @ x * (of_filter @ w)), np.correlate(x, w))


@pytest.mark.parametrize("image, filters", [((2, 33, 19, 22), 40), ((1, 128, 7, 9), 128)])
def test_winograd_is_used_and_stays_within_its_bound(image, filters):
    graph, arguments = build(conv, image, (filters, image[1], 3, 3), weights=[1])
    assert plan_of(graph).prepared_bytes >= graph.weights["x1"].nbytes * 16 // 9
    check_compiled(graph, *arguments, tolerance=1e-5)


@pytest.mark.parametrize(
    "image, filters, points",
    [
        ((2, 33, 19, 22), 40, 36),
        pytest.param((8, 128, 5, 6), 96, 16, marks=pytest.mark.slow),
        pytest.param((3, 128, 16, 24), 64, 36, marks=pytest.mark.slow),
    ],
)
def test_winograd_takes_filters_that_change_and_both_gradients(image, filters, points):
    def gradients(x, w, cotangent):
        x, w = p.Watch()(x), p.Watch()(w)
        return [p.Gradient()(each, conv(x, w), cotangent) for each in (x, w)]

    shapes = image, (filters, image[1], 3, 3), (image[0], filters, *image[2:])
    graph, arguments = build(gradients, *shapes)
    side = int(points**0.5)
    assert (
        winograd.best_tile(conv(*graph.inputs[:2]).op, shapes[1], Spec(shapes[2]), False)
        == side - 2
    )
    stages = stages_of(graph)
    direct = 9 * filters * np.prod(image)
    assert [stage.work < direct * 0.6 for stage in stages if stage.kind == "matmul"] == [True] * 2
    expected = interpret(differentiate(graph), *arguments)
    check_results(run_compiled(graph, *arguments), expected, tolerance=1e-5)


def test_a_kernel_survives_its_dialect():
    for name in ("attention", "scatter", "sort", "argmax", "rows by index"):
        for source in plan_of(build(*CASES[name])[0]).kernels.values():
            assert dialect.write(dialect.read(source)) == source


def test_the_dialect_verifies_its_ops():
    (source,) = plan_of(build(*CASES["map"])[0]).kernels.values()
    with pytest.raises(Exception, match="fn"):
        dialect.read(source.replace('fn = "sin"', ""))
