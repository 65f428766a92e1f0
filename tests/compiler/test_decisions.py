"""Whatever a schedule answers, the results are right."""

import numpy as np
import pytest

import fusery as fy
from fusery import nn, runtime, targets
from fusery.graph.interpreter import interpret
from fusery.options import Options
from fusery_compiler import driver, search
from fusery_compiler.ir import dialect
from fusery_compiler.ir.decisions import answering, decide
from fusery_compiler.scheduling import check, plan_decided

TARGET, RANDOM = targets.host(True), np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def product(rows=50):
    inputs = normal(50, 70), normal(70, 96)
    return fy.trace(lambda a, b: np.tanh(a @ b), fy.Spec((rows, 70), "float32"), inputs[1]), inputs


def chain():
    """Its sums down the columns are refused a place beside the product, and its `tanh` is not."""
    inputs = normal(400, 40), normal(40, 400)
    return fy.trace(lambda a, b: np.tanh(a @ b) + np.abs(a @ b).sum(0), *inputs), inputs


def network():
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32)
    x = normal(1, 32, 30, 30)
    return fy.trace(nn.Sequential(*layers, nn.Conv2d(32, 20, 1)), x), [x]


def quantised(activations=False):
    x = normal(20, 64)
    return fy.quantize(fy.trace(nn.Linear(64, 192), x), "int8", activations=activations), [x]


def test_threads_may_divide_any_axis_and_need_not_prefetch():
    a, b = normal(200, 300), normal(300, 320)
    plan = driver.plan_graph(fy.trace(lambda a: a @ b, a), TARGET, Options())
    source = plan.kernels[plan.run[-1].kernel]
    other = 1 - search.knobs(source, TARGET, Options())["first_axis"]["default"]
    blocks = {"block_0": 24, "block_1": dialect.read(source).stages[0].panel}
    each = [blocks | x for x in ({}, {"first_axis": other}, {"prefetch": 0})]
    compiled = [driver.compile_kernel(source, TARGET, Options(), choices) for choices in each]
    assert len({kernel.code for kernel in compiled}) == 3
    assert all(check(source, TARGET, kernel).notes["checked"] for kernel in compiled[1:])


def test_an_answer_counts_only_where_it_is_on_offer():
    def ask(options):
        return decide("width", 2, options, lambda: "a layer")

    assert ask([4, 8]) == 2
    with answering({"width: a layer": 8}) as asked:
        assert (ask([4, 8]), ask([6]), ask([])) == (8, 2, 2)
    assert sorted(asked["width: a layer"].options) == [2, 4, 6, 8]


def test_a_plan_names_an_answer_that_changes_only_the_second_of_equal_layers():
    graph = fy.trace(lambda a, b, c: (a @ b.T, a @ c), *normal(3, 64, 64))
    for key, decision in plan_decided(graph, TARGET, Options(), {})[1].items():
        for answer in decision.options:
            plan, _ = plan_decided(graph, TARGET, Options(), {key: answer})
            assert plan_decided(graph, TARGET, Options(), plan.decisions)[0] == plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "names"),
    [
        (product, {"swap", "panel", "pack", "copy_a"}),
        (lambda: product(fy.Dim("n", max=200)), {"swap", "panel"}),
        (network, {"winograd"}),
        (chain, {"fuse"}),
        (quantised, {"panel"}),
        (lambda: quantised(activations=True), {"panel"}),
    ],
)
def test_every_option_of_every_decision(make, names):
    graph, inputs = make()
    [expected], compiled = interpret(graph, *inputs), {}
    usual, decisions = plan_decided(graph, TARGET, Options(), {})
    assert usual == driver.plan_graph(graph, TARGET, Options())
    assert names <= {key.partition(":")[0] for key in decisions}
    for key, decision in decisions.items():
        for answer in set(decision.options) - {decision.default}:
            plan, _ = plan_decided(graph, TARGET, Options(), {key: answer})
            assert plan.decisions == {key: answer}
            for name in plan.kernels.keys() - compiled.keys():
                compiled[name] = driver.compile_kernel(plan.kernels[name], TARGET, Options())
            run = runtime.load(driver.link(plan, compiled, TARGET), graph.binding, graph.weights)
            error = np.abs(run(*inputs) - expected).max() / np.abs(expected).max()
            assert error < 1e-4, f"{key} = {answer}"
