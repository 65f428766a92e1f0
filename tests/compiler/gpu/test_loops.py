"""Loops and branches whose kernels run on a GPU, while the host takes the jumps."""

import numpy as np
import pytest

from fusery.graph import Graph, Spec, control
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.runtime import abi
from fusery.sizes import Dim
from fusery_compiler.ir.plan import Jump, Transfer
from fusery_compiler.planner import updates
from tests.compiler.loops import CASES, WIDE, build, diffusion
from tests.compiler.properties.random_jumps import random_jumps
from tests.compiling import check_results, plan_of

ON_CPU = {"scatter": "cpu", "reduce": "cpu"}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "name", [name if name == "converging" else pytest.param(name, marks=slow) for name in CASES]
)
def test_matches_the_reference_however_often_it_runs(load_on_gpu, name):
    graph, arguments = build(*CASES[name])
    with load_on_gpu(graph) as call:
        for count in (3, 0, 2):
            status, results = call([], [np.array(count), *arguments])
            assert status == abi.Status.OK
            check_results(results, interpret(graph, np.array(count), *arguments))


@slow
def test_a_bad_index_stops_a_loop_and_leaves_the_program_usable(load_on_gpu):
    graph, arguments = build(*CASES["recurrence"], weights=[1])
    with load_on_gpu(graph) as call:
        assert call([], [np.array(8), *arguments])[0] == abi.Status.INDEX_OUT_OF_RANGE
        _, results = call([], [np.array(7), *arguments])
    check_results(results, interpret(graph, np.array(7), *arguments))


@slow
@pytest.mark.parametrize("place", [None, {"setslice": "cpu"}])
def test_an_open_and_donated_state(load_on_gpu, place):
    n, u = p.Input("n", control.COUNT)(), p.Input("u", Spec((Dim("rows", 90), WIDE)))()
    graph = Graph(diffusion(n, u), [n, u], donated={0: u})
    with load_on_gpu(graph, place) as call:
        for count, rows in (3, 5), (2, 9):
            arguments = [np.array(count), np.random.default_rng(0).random((rows, WIDE), "float32")]
            check_results(call([rows], arguments)[1], interpret(graph, *arguments))


@slow
@pytest.mark.parametrize("seed", range(8))
def test_random_loops_match_the_reference(on_gpu, seed, monkeypatch):
    monkeypatch.setattr(updates, "LARGE_BYTES", 64)
    graph, arguments = random_jumps(seed)
    results = on_gpu(graph, arguments, ON_CPU if seed % 2 else None)
    check_results(results, interpret(graph, *arguments))


@pytest.mark.parametrize("name", ["diffusion", "recurrence", "converging"])
def test_only_single_numbers_cross_in_a_loop(name):
    steps = plan_of(build(*CASES[name])[0], target="opencl").run
    jumps = [number for number, step in enumerate(steps) if isinstance(step, Jump)]
    inside = steps[jumps[0] : jumps[-1]]
    assert all(step.source.nbytes <= 8 for step in inside if isinstance(step, Transfer))
