"""Whatever compiles by default also compiles whole, as it does under a user's script."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery import schedule as fs
from fusery.graph.interpreter import interpret
from tests.compiler.properties.checks import report, training_case
from tests.compiler.properties.random_graphs import random_case
from tests.compiler.test_kernels import CASES, build
from tests.compiling import BASE_TARGETS, check_results
from tests.scheduling import EVERY_KERNEL, scheduled_artifact

RANDOM = np.random.default_rng(0)
slow = partial(pytest.param, marks=pytest.mark.slow)


def run_whole(graph, *arguments, target="host"):
    artifact = scheduled_artifact(graph, EVERY_KERNEL, target, check=False)
    assert all(kernel.notes["script"] for kernel in artifact.manifest.kernels)
    results = runtime.load(artifact, graph.binding, graph.weights).flat(*arguments)
    return [results] if len(graph.outputs) == 1 else list(results)


def check_whole(function, *arguments, tolerance=1e-5, target="host"):
    graph = fy.trace(function, *arguments)
    results = run_whole(graph, *arguments, target=target)
    check_results(results, interpret(graph, *arguments), tolerance)


def numbers(*shape, dtype="float32"):
    return (RANDOM.standard_normal(shape) * 4).astype(dtype)


QUICK = ("scans", "sort", "scatter", "elements by index", "flip and step", "convolutions", "scalar")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_every_kind_of_stage(name):
    graph, arguments = build(*CASES[name])
    check_results(run_whole(graph, *arguments), interpret(graph, *arguments))


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 200))])
def test_random_graphs_with_several_results_and_donations(seed):
    case = random_case(seed)
    problem = report(training_case(case) if seed % 4 == 3 else case, run_whole)
    assert problem is None, problem


def sequences(x, ids):
    """All that is no linalg op, with a sort of each kind."""
    updated = x.copy()
    updated[ids] = x[:3] + x[ids]
    return np.sort(x, 0), np.argsort(x, 1, kind="stable"), np.cumsum(x, 1), updated


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "int8", "bool"])
def test_narrow_types(dtype):
    def everything(x, ids):
        return *sequences(x, ids), x.max(1), x.sum(0), x @ x.T

    check_whole(everything, numbers(5, 130, dtype=dtype), np.array([4, -5, 2]), tolerance=1e-2)


@pytest.mark.parametrize("target", BASE_TARGETS)
def test_every_target(target):
    def function(x, ids):
        return *sequences(x, ids), np.tanh(x @ x.T / 1000)

    arguments = numbers(5, 130), np.array([4, -5, 2])
    if target in targets.runnable():
        check_whole(function, *arguments, target=target)
    else:  # linking fails for an object that imports anything
        artifact = scheduled_artifact(fy.trace(function, *arguments), EVERY_KERNEL, target)
        assert {kernel.notes["checked"] for kernel in artifact.manifest.kernels} == {False}


@pytest.mark.parametrize("function", [lambda x, i: x[i] * 2, lambda x, i: sequences(x, i)[-1]])
def test_an_index_out_of_range_raises(function):
    x, ids = numbers(5, 9), np.array([0, 1, 5])
    with pytest.raises(IndexError):
        run_whole(fy.trace(function, x, ids), x, ids)


def test_empty_axes():
    def function(x, y):
        return x.sum(1) + y, x @ x.T + y, np.sort(x), np.cumsum(x, 1), x[:, ::-1] * 2

    check_whole(function, numbers(3, 0), numbers(3))


def test_offsets_beyond_32_bits():
    x = np.zeros(2**31 + 64, np.int8)  # its pages are not touched, but for the last
    x[-64:] = range(64)
    check_whole(lambda x: x[-40:] + x[:40], x)


@pytest.mark.parametrize(
    "function", [np.sum, lambda x: x.reshape(-1, 4).mean(0), lambda x: x @ x.T, lambda x: x @ x[0]]
)
def test_long_sums_of_float32_stay_accurate(function):
    x = np.full((2, 2**20), 0.1, np.float32)  # added one by one, these end up 1% out or more
    [result] = run_whole(fy.trace(function, x), x)
    np.testing.assert_allclose(result, function(x.astype(np.float64)), rtol=1e-6)


@pytest.mark.parametrize("parallel", [False, True])
def test_so_do_those_in_partial_tiles(parallel):
    x = np.full((5, 2**18), 0.1, np.float32)
    graph = fy.trace(lambda x: x.sum(1), x)
    by_rows = fs.define(
        lambda root: fs.tile(fs.match(root, "linalg.generic"), [2], parallel=parallel)
    )
    result = runtime.load(scheduled_artifact(graph, by_rows), graph.binding).flat(x)
    np.testing.assert_allclose(result, x.sum(1, np.float64), rtol=1e-6)
