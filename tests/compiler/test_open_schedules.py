"""Users' scripts, the check and the tuner's choice of sizes, on kernels with open sizes."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery import schedule as fs
from fusery.errors import WrongResultError
from fusery.graph import ops
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import Input, Scan
from fusery.options import Options
from fusery_compiler import scheduling, search
from tests.compiler.properties import open_graphs
from tests.compiling import check_results, compile_kernel, plan_of
from tests.scheduling import EVERY_KERNEL, scheduled_artifact

HOST = targets.host()
b, n = fy.Dim("b", 5), fy.Dim("n", 300)
X, W = Input("x", fy.Spec((b, n, 12)))(), Input("w", fy.Spec((12, 20)))()
LAYER = fy.Graph([ops.binary("max", ops.matmul(X, W), 0)])
ROWS = Input("x", fy.Spec((n, 12)))()
SCORES = ops.unary("exp", ops.matmul(X, ops.transpose(X, [0, 2, 1])) / 16)
ATTENTION = fy.Graph([ops.matmul(SCORES / ops.reduce("add", SCORES, [2], keepdims=True), X)])
MOVES = fy.Graph([Scan("add", 1)(ops.concat([X, ops.flip(X, [1])], 1)), ops.mean(X, [1])])


def check_under(script, graph):
    artifact = scheduled_artifact(graph, script)
    assert any(
        each.notes.get("script") and each.notes["checked"] for each in artifact.manifest.kernels
    )
    run, random = runtime.load(artifact, graph.binding), np.random.default_rng(0)
    for values in ({b: 1, n: 1}, {b: 3, n: 29}, {b: 5, n: 300}):
        arguments = [random.standard_normal(x.spec.at(values).shape, "f4") for x in graph.inputs]
        results = run.flat(*arguments)
        results = results if isinstance(results, tuple) else [results]
        check_results(results, interpret(graph, *arguments))
    return artifact


@pytest.mark.parametrize("graph", [LAYER, ATTENTION, MOVES], ids=["layer", "attention", "moves"])
def test_kernels_compile_whole(graph):
    check_under(EVERY_KERNEL, graph)


def test_tiles_are_vectorised_with_masks():
    @fs.define
    def tiled(root):
        tile, *_ = fs.tile(fs.match(root, "linalg.matmul"), [4, 8, 4])
        fs.vectorize(tile, [4, 8, 4])

    check_under(tiled, LAYER)


def test_a_parallel_loop_of_open_length_is_shared_out():
    script = fs.define(lambda root: fs.tile(fs.match(root), [2, 7, 8], parallel=True))
    [kernel] = check_under(script, fy.Graph([X * Input("s", fy.Spec((n, 1)))()])).manifest.kernels
    assert kernel.tasks > 1


@pytest.mark.parametrize("graph", [LAYER, ATTENTION, MOVES], ids=["layer", "attention", "moves"])
def test_built_in_schedules_pass_the_check(graph):
    for source in plan_of(graph).kernels.values():
        compiled = compile_kernel(source, HOST, Options())
        assert scheduling.check(source, HOST, compiled).notes["checked"]


def test_the_check_sees_a_fault_at_some_sizes_only():
    def source_of(limit):
        [source] = plan_of(
            fy.Graph([ROWS * ops.cast(ops.compare("lt", ops.iota(ROWS.shape, 0), limit), "f4")])
        ).kernels.values()
        return source

    with pytest.raises(WrongResultError):
        scheduling.check(source_of(50), HOST, compile_kernel(source_of(60), HOST, Options()))


def test_the_tuner_times_at_the_given_size_and_looks_to_either_side():
    [subject] = search.subjects(fy.Graph([ROWS * 2]), HOST, Options(), None, {"n": 60})
    assert subject.sizes == [[60], [11], [181]]


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 60))]
)
def test_random_graphs_compile_whole_and_pass_the_check(seed):
    def whole(graph):
        program = runtime.load(
            scheduled_artifact(graph, EVERY_KERNEL), graph.binding, graph.weights
        )
        return nullcontext(partial(open_graphs.guarded_call, program))

    assert open_graphs.problem_of(seed, samples=4, load=whole) is None


def test_a_long_open_sum_stays_accurate():
    graph = fy.Graph([ops.reduce("add", Input("x", fy.Spec((b, fy.Dim("m", 2**20))))(), [1])])
    run = runtime.load(scheduled_artifact(graph, EVERY_KERNEL), graph.binding)
    x = np.full((2, 2**20 - 3), 0.1, "f4")
    np.testing.assert_allclose(run(x), x.sum(1, np.float64), rtol=1e-6)


def test_a_donated_operand_is_copied_only_as_far_as_it_goes():
    x = Input("x", fy.Spec(fy.Dim("m", 2**32)))()
    graph = fy.Graph([x * 2], donated={0: x})
    run = runtime.load(scheduled_artifact(graph, EVERY_KERNEL), graph.binding)
    assert run(np.ones(3, "f4")).tolist() == [2, 2, 2]
