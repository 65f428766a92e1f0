"""Random graphs through the passes alone, and checks of the property test's own parts."""

from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from tests.compiler.properties.checks import gradient_error, gradients, report, run_optimized
from tests.compiler.properties.random_graphs import random_case
from tests.compiler.properties.reference import expected


def test_the_passes_keep_the_results():
    for seed in range(200):
        problem = report(random_case(seed), run_optimized)
        assert problem is None, f"seed {seed}: {problem}"


def test_first_and_second_derivatives_match_finite_differences():
    errors = {}
    for seed in range(50):
        case = random_case(seed, smooth=True)
        errors[seed, 1] = gradient_error(case, run_optimized)
        errors[seed, 2] = gradient_error(gradients(case, seed)[2], run_optimized)
    smooth = {key: error for key, error in errors.items() if error is not None}
    assert len(smooth) > 0.9 * len(errors)
    assert [key for key, error in smooth.items() if not error < 1e-4] == []


def test_most_elements_are_held_to_a_tight_bound():
    cases = [random_case(seed) for seed in range(50)]
    slacks = [expected(case)[case.graph.outputs[-1]][1] for case in cases]
    shares = [(slack < 1e-3).mean() for slack in slacks if slack.size]
    assert sum(shares) > 0.75 * len(shares)


def test_a_planted_fault_is_found_and_shrunk():
    def faulty(graph, *arguments):
        def plant(node):
            return p.Binary("add")(*node.operands) if node.op == p.Binary("sub") else node

        return interpret(graph.rewrite(plant), *arguments)

    problems = list(filter(None, (report(random_case(seed), faulty) for seed in range(12))))
    assert len(problems) >= 3
    assert all(" = sub " in problem and problem.count(" = ") <= 3 for problem in problems)
