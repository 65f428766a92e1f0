"""Scales between a product of integers and the next rounding are folded at load."""

import numpy as np
import pytest

import fusery as fy
from fusery import runtime, targets
from fusery.graph.interpreter import interpret
from fusery.graph.node import topological
from fusery.graph.primitives import Binary
from fusery_compiler.ir import dialect
from tests.compiling import artifact_of, plan_of

TARGET = targets.host(multiplies_bytes=True)
RANDOM = np.random.default_rng(0)
W, X, SKIP = (RANDOM.integers(-128, 128, x, "int8") for x in [(40, 32), (50, 40), (50, 32)])
X[0] = SKIP[0] = 0
SCALE, OTHER, STEP = RANDOM.uniform(0.5, 1.5, (3, 32)).astype("f") * np.float32(
    [[1e-3], [0.1], [1]]
)
BIAS = RANDOM.normal(0, 9, 32).astype("f")


def rounded(x, skip):
    sums = (x.astype(np.int32) @ W.astype(np.int32)).astype("f")
    return np.rint((sums * SCALE + BIAS + skip.astype("f") * OTHER) / STEP)


def layer(x, skip):
    return (rounded(x, skip) + 3).astype(np.int8)


def divides(function):
    plan = plan_of(fy.trace(function, X, SKIP), target=TARGET)
    kernels = [dialect.read(plan.kernels[step.kernel]) for step in plan.run]
    bodies = [stage.body for kernel in kernels for stage in kernel.stages]
    return any(node.op == Binary("div") for node in topological(bodies))


def test_no_division_is_left_in_a_call_unless_the_result_stays_a_float():
    assert not divides(layer) and divides(rounded)


@pytest.fixture(scope="module")
def artifact():
    return artifact_of(fy.trace(layer, X, SKIP), target=TARGET)


@pytest.mark.parametrize(
    "times",
    [
        {},
        {"SCALE": 0},
        {"SCALE": 0, "OTHER": 0, "BIAS": 0},
        {"STEP": 0},
        {"STEP": -0.0},
        {"STEP": -1e-42, "BIAS": 0},
        {"STEP": 1e-36},
        {"STEP": 1e38},
        {"STEP": np.inf},
        {"SCALE": 1e22, "STEP": 1e-22},
        {"BIAS": np.inf, "STEP": 10},
        dict.fromkeys(["SCALE", "OTHER", "BIAS", "STEP"], 1e30),
        dict.fromkeys(["SCALE", "OTHER", "BIAS", "STEP"], 1e-30),
    ],
    ids=str,
)
def test_codes_stay_within_one_of_the_unfolded_ones(artifact, times):
    graph = fy.trace(layer, X, SKIP)
    weights = graph.weights | {k: graph.weights[k] * np.float32(x) for k, x in times.items()}
    (wanted,) = interpret(graph.replace(weights=weights), X, SKIP)
    off = abs(runtime.load(artifact, graph.binding, weights)(X, SKIP).astype(int) - wanted)
    assert off.max() <= 1 and off.mean() < 0.01
