"""Random graphs on a GPU, whole and with random operations left on the CPU."""

import random

import pytest

from fusery.placement import OPERATIONS
from tests.compiler.properties.checks import report, training_case
from tests.compiler.properties.random_graphs import random_case


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_results_match_numpy(on_gpu, seed):
    on_cpu = random.Random(seed).sample(OPERATIONS[1:], 20) if seed % 2 else []
    case = training_case(random_case(seed)) if seed % 3 == 2 else random_case(seed)

    def run(graph, *arguments):
        return on_gpu(graph, arguments, place=dict.fromkeys(on_cpu, "cpu"))

    problem = report(case, run)
    assert problem is None, problem
