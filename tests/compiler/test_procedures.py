"""Light loops as one kernel each."""

import numpy as np
import pytest

from fusery import targets
from fusery.errors import FuseryError
from fusery.graph.interpreter import interpret
from fusery_compiler.backends.cpu.procedures import strategy
from fusery_compiler.ir import procedure_text
from fusery_compiler.ir.plan import Jump
from tests.compiler.loops import CASES, build
from tests.compiler.properties.random_loops import graph_and_inputs
from tests.compiler.test_jumps import check_counts
from tests.compiling import BASE_TARGETS, plan_of, run_compiled

RUNNABLE = [name for name in BASE_TARGETS if name in targets.runnable()]


def check_random_nest(seed, monkeypatch):
    monkeypatch.setattr(strategy, "TASK_CYCLES", 20)  # so that short loops get threads too
    graph, arguments = graph_and_inputs(seed)
    target = RUNNABLE[-1 - seed % 4 // 3 * (seed // 4 % len(RUNNABLE))]
    try:
        expected = interpret(graph, *arguments)
    except FuseryError as error:
        with pytest.raises(type(error)):
            run_compiled(graph, *arguments, target=target)
        return
    for ours, theirs in zip(run_compiled(graph, *arguments, target=target), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_nest_matches_the_reference(seed, monkeypatch):
    check_random_nest(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 400))
def test_more_random_nests_match_the_reference(seed, monkeypatch):
    check_random_nest(seed, monkeypatch)


@pytest.mark.parametrize("name", CASES)
def test_a_light_loop_is_one_kernel_however_often_it_runs(name):
    graph, arguments = build(*CASES[name])
    plan = plan_of(graph)
    (text,) = filter(procedure_text.is_procedure, plan.kernels.values())
    assert procedure_text.write(procedure_text.read(text)) == text
    assert not any(isinstance(step, Jump) for step in plan.run)
    check_counts(graph, arguments, counts=range(-1, 5))
