"""Random graphs as compiled code. `explore.py` runs the same for as long as you like."""

import pytest

from tests.compiler.properties.checks import gradient_error, report, training_case
from tests.compiler.properties.open_graphs import problem_of
from tests.compiler.properties.random_graphs import random_case
from tests.compiler.properties.ways import run_for
from tests.compiling import run_compiled


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.slow) for s in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(quick=20, slow=300))
def test_results_match_numpy(seed):
    problem = report(random_case(seed), run_for(seed))
    assert problem is None, problem


@pytest.mark.parametrize("seed", seeds(quick=5, slow=60))
def test_gradients_match_finite_differences(seed):
    while (error := gradient_error(random_case(seed, smooth=True), run_compiled)) is None:
        seed += 1000  # that one sat on a kink, where differences say nothing
    assert error < 1e-4, random_case(seed, smooth=True).graph


@pytest.mark.parametrize("seed", seeds(quick=4, slow=60))
def test_updates_in_place_match_numpy(seed):
    problem = report(training_case(random_case(seed)), run_for(seed))
    assert problem is None, problem


@pytest.mark.parametrize("seed", seeds(quick=12, slow=300))
def test_open_builds_match_numpy_at_every_size(seed):
    problem = problem_of(seed, training=seed % 4 == 3, **run_for(seed).keywords)
    assert problem is None, problem
