"""Convolutions and pooling in unrolled tiles, and the other stages that come in bundles."""

from functools import partial

import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery.graph import ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.autodiff import differentiate
from fusery_compiler.backends.cpu.bundles import Bundle, bundled
from fusery_compiler.ir import decisions, dialect
from tests.compiler.test_kernels import build, conv, max_pool, relu
from tests.compiling import check_compiled, check_results, plan_of, program_of, run_compiled

slow = pytest.mark.slow


def kernels_of(graph, target="host"):
    plan = plan_of(graph, target=target)
    return [dialect.read(plan.kernels[step.kernel]) for step in plan.run if hasattr(step, "kernel")]


def bundle_lengths(graph, target="host"):
    parts = [part for kernel in kernels_of(graph, target) for part in bundled(kernel)]
    return [len(part.stages) for part in parts if isinstance(part, Bundle)]


def channels_last(x):
    return ops.move_axis(x, -1, 1)


def within_a_network(x, w, **how):
    return ops.move_axis(relu(conv(channels_last(x), w, **how) + 0.5), 1, -1)


def half(function):
    return lambda *xs: ops.cast(function(*(ops.cast(x, "float16") for x in xs)), "float32")


WINDOWS = {
    "ragged channels": (partial(within_a_network, groups=40), (2, 13, 11, 40), (40, 1, 3, 3)),
    "rows": (partial(conv, groups=3, pad=2), (1, 3, 21, 37), (3, 1, 5, 5)),
    "strided rows": (partial(conv, groups=2, stride=2), (1, 2, 9, 71), (2, 1, 3, 3)),
    "small groups": (partial(within_a_network, groups=16), (1, 9, 7, 32), (48, 2, 3, 3)),
    "few filters": (partial(conv, pad=0), (2, 20, 7, 17), (3, 20, 3, 5)),
    "pooled planes": (max_pool, (3, 2, 9, 69)),
}
MORE_WINDOWS = {
    "strided": (partial(within_a_network, groups=24, stride=2), (1, 17, 15, 24), (24, 1, 5, 5)),
    "dilated": (partial(within_a_network, groups=16, dilation=3), (1, 19, 15, 16), (16, 1, 3, 3)),
    "dilated groups": (partial(conv, groups=16, dilation=2), (1, 32, 8, 9), (32, 2, 3, 3)),
    "large window": (partial(within_a_network, groups=16), (1, 25, 26, 16), (16, 1, 21, 21)),
    "long filter": (conv, (1, 1, 3001), (1, 1, 700)),
    "one dimension": (partial(conv, groups=5, dilation=2), (2, 5, 133), (10, 1, 4)),
    "volumes": (partial(conv, groups=17), (1, 17, 5, 6, 7), (17, 1, 3, 3, 3)),
    "transposed": (partial(conv, spacing=2), (1, 7, 9, 20), (2, 7, 4, 4)),
    "cropped": (partial(conv, pad=-1), (1, 4, 9, 17), (2, 4, 3, 3)),
    "pooled pixels": (lambda x: max_pool(channels_last(x)), (1, 15, 14, 21)),
    "half floats": (half(partial(within_a_network, groups=20)), (1, 9, 9, 20), (20, 1, 1, 2)),
    "doubles": (
        lambda x, w: conv(ops.cast(x, "float64"), ops.cast(w, "float64"), groups=12),
        (1, 12, 9, 9),
        (12, 1, 3, 3),
    ),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_are_unrolled(name):
    graph, arguments = build(*WINDOWS[name])
    assert bundle_lengths(graph)
    check_compiled(graph, *arguments)


@slow
@pytest.mark.parametrize("target", sorted({"x86-64-v2", "x86-64-v3", "host"}))
@pytest.mark.parametrize("name", WINDOWS | MORE_WINDOWS)
def test_windows_with_special_values(name, target):
    graph, arguments = build(*(WINDOWS | MORE_WINDOWS)[name])
    arguments[0].flat[[0, 100, -1]] = np.nan, np.inf, -np.inf
    if len(arguments) > 1 and len(arguments[1]) > 1 and name != "transposed":
        arguments[1].flat[-1] = np.inf  # which meets the padding too
    with np.errstate(all="ignore"):
        check_compiled(graph, *arguments, target=target if target in targets.runnable() else "host")


@slow
@pytest.mark.parametrize("name", ["ragged channels", "small groups", "few filters", "strided"])
def test_their_gradients(name):
    function, *shapes = (WINDOWS | MORE_WINDOWS)[name]

    def gradients(x, w):
        x, w = p.Watch()(x), p.Watch()(w)
        y = function(x, w)
        return [p.Gradient()(each, y, y * y) for each in (x, w)]

    graph, arguments = build(gradients, *shapes)
    check_results(run_compiled(graph, *arguments), interpret(differentiate(graph), *arguments))


@pytest.mark.parametrize(
    "function, channels, filters",
    [
        (partial(within_a_network, groups=20), 20, (20, 1, 3, 3)),
        pytest.param(partial(within_a_network, groups=20, stride=2), 20, (20, 1, 3, 3), marks=slow),
        pytest.param(within_a_network, 32, (48, 32, 3, 3), marks=slow),
    ],
)
def test_open_images(function, channels, filters):
    sizes = fy.Dim("b", 3), fy.Dim("h", 200), fy.Dim("w", 200)
    x, w = p.Input("x", fy.Spec((*sizes, channels)))(), p.Input("w", fy.Spec(filters))()
    graph, random = fy.Graph([function(x, w)], [x, w]), np.random.default_rng(0)
    assert bundle_lengths(graph)
    run = program_of(graph)
    for shape in [(1, 1, 1), (2, 3, 9), (3, 30, 21)]:
        arguments = [random.standard_normal(each, "f4") for each in ((*shape, channels), filters)]
        check_results([run.flat(*arguments)], interpret(graph, *arguments))


def test_a_depthwise_convolution_of_planes_is_one_kernel():
    graph, _ = build(lambda x, w: relu(conv(x, w, groups=64)), (1, 64, 48, 48), (64, 1, 3, 3))
    assert [kernel.grid for kernel in kernels_of(graph)] == [(64,)]


@pytest.mark.parametrize(
    "side, channels, lengths", [(56, 64, [[12, 9]]), (28, 128, [[12], [], [9]])]
)
def test_winograd_is_one_kernel_for_many_tiles_and_three_for_few(side, channels, lengths):
    shapes = (1, side, side, channels), (channels, channels, 3, 3)
    kernels = kernels_of(build(within_a_network, *shapes, weights=[1])[0])[-len(lengths) :]
    bundles = [[part for part in bundled(each) if isinstance(part, Bundle)] for each in kernels]
    assert [[len(bundle.stages) for bundle in each] for each in bundles] == lengths


@pytest.mark.parametrize("tile, together", [(4, True), pytest.param(2, True, marks=slow)])
def test_winograd_in_one_kernel(tile, together):
    def block(x, w):
        return max_pool(relu(conv(x, w) + x))

    graph, arguments = build(block, (2, 40, 12, 20), (40, 40, 3, 3), weights=[1])
    answers = {}
    for name, answer in (("winograd:", tile), ("winograd in", together)):
        with decisions.answering(answers) as asked:
            plan_of(graph)
        answers[next(key for key in asked if key.startswith(name))] = answer
    with decisions.answering(answers):
        assert any(len(kernel.stages) > 3 * tile + 4 for kernel in kernels_of(graph))
        check_compiled(graph, *arguments)


def sums_of_pairs(x):
    return ops.reduce("add", p.Windows((2,), (1,), (1,))(x), [-1])


IN_PLACE = {
    "a residual": (lambda x, y: sums_of_pairs(y) + x, (9, 37), (9, 38)),
    "its own windows": (lambda x: ops.pad(sums_of_pairs(x), [1], [0]) + x, (9, 37)),
    "its own halves": (
        lambda x: ops.concat(
            [ops.slice_axis(x, 1, 20, 40) * n + ops.slice_axis(x, 1, 0, 20) for n in (2, 3)], 1
        ),
        (9, 40),
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_donated_array_is_updated_once_and_read_first(name):
    graph, arguments = build(*IN_PLACE[name])
    (expected,), donating = (
        interpret(graph, *arguments),
        graph.replace(donated={0: graph.inputs[0]}),
    )
    assert bundle_lengths(donating)
    run_compiled(donating, *arguments)
    np.testing.assert_array_equal(arguments[0], expected)


def test_a_block_may_be_one_lane_wide():
    graph, arguments = build(lambda x: ops.unary("tanh", sums_of_pairs(x)), (3, 40))
    assert bundle_lengths(graph)
    plan, target = plan_of(graph), targets.host()
    kernels = {
        name: driver.compile_kernel(text, target, Options(), {"block_1": 1})
        for name, text in plan.kernels.items()
    }
    run = runtime.load(driver.link(plan, kernels, target), graph.binding)
    check_results([run.flat(*arguments)], interpret(graph, *arguments))


def test_a_small_image_is_expanded_and_filtered_a_panel_at_a_time():
    def block(x, v, w):
        return ops.move_axis(conv(relu(conv(channels_last(x), v, pad=0)), w, groups=400), 1, -1)

    shapes = (1, 9, 7, 24), (400, 24, 1, 1), (400, 1, 3, 3)
    graph, arguments = build(block, *shapes, weights=[1, 2])
    (kernel,) = kernels_of(graph)
    assert len(kernel.operands) == 4  # so the padded image never leaves the scratch
    check_compiled(graph, *arguments)


def test_an_explicit_pad_leaves_channels_last():
    def padded(x, w):
        return conv(ops.pad(channels_last(x), [0, 0], [1, 1]), w, stride=2, pad=0, groups=32)

    kernels = kernels_of(build(padded, (1, 64, 64, 32), (32, 1, 3, 3))[0])
    (bundle,) = (x for kernel in kernels for x in bundled(kernel) if isinstance(x, Bundle))
    assert bundle.stages[0].reads[0].strides[bundle.lanes_axis] == 1


@pytest.mark.parametrize("before, gap", [(0, 1), pytest.param(2, 3, marks=slow)])
def test_a_window_much_larger_than_the_image_takes_no_memory(before, gap):
    pool = p.Pool("add", (200, 3), (2, 1), (gap, 1), (before, 1), (199 * gap - 3, 1))
    graph, arguments = build(pool, (1, 40, 7, 6))
    assert plan_of(graph).arena_bytes < 4 * arguments[0].nbytes
    assert all(stage.depth <= 21 for kernel in kernels_of(graph) for stage in kernel.stages)
    check_compiled(graph, *arguments)


@pytest.mark.parametrize(
    "image, window, spacing, before, after",
    [
        ((5, 6), (4, 2), (2, 2), (2, 1), (2, 1)),
        pytest.param((5, 6), (6, 3), (3, 1), (7, 1), (-1, 0), marks=slow),
        pytest.param((37,), (16,), (8,), (-3,), (11,), marks=slow),
        pytest.param((fy.Dim("n", 40, 2),), (4,), (2,), (2,), (3,), marks=slow),
    ],
)
def test_phases_with_as_many_taps_are_one_product(image, window, spacing, before, after):
    ones, random = (1,) * len(image), np.random.default_rng(0)
    x, w = p.Input("x", fy.Spec((2, 6, *image)))(), p.Input("w", fy.Spec((10, 6, *window)))()
    graph = fy.Graph([p.Conv(ones, ones, before, after, spacing)(x, w)], [x, w])
    assert [s.kind for each in kernels_of(graph) for s in each.stages].count("matmul") == 1
    shapes = [each.spec.at(dict.fromkeys(graph.given_dims, 9)).shape for each in (x, w)]
    check_compiled(graph, *(random.standard_normal(shape, "f4") for shape in shapes))


def test_a_large_image_is_projected_where_it_is_filtered():
    def block(x, w, v):
        return ops.move_axis(conv(relu(conv(channels_last(x), w, groups=88)), v, pad=0), 1, -1)

    shapes = (1, 59, 53, 88), (88, 1, 3, 3), (20, 88, 1, 1)
    graph, arguments = build(block, *shapes, weights=[1, 2])
    assert [stage.kind for stage in kernels_of(graph)[-1].stages] == ["reduce", "map", "matmul"]
    check_compiled(graph, *arguments)
