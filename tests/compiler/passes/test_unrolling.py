"""Several steps of an elementwise loop in each pass over its arrays."""

import numpy as np
import pytest

import fusery as fy
from fusery.graph.control import Loop
from fusery.graph.interpreter import interpret
from fusery_compiler.passes.pipeline import optimize

X = np.linspace(0, 1, 4096)


def decay(x, rates, steps):
    total = 0.0
    for t in range(steps):
        x, total = x * rates[t] + t, total + rates[t]
    return x, total


def loops_of(graph):
    return sum(isinstance(node.op, Loop) for node in graph.nodes)


@pytest.mark.parametrize("steps", [-20, 0, 5, 16, 37])
def test_groups_and_the_steps_that_are_left_give_the_same(steps):
    rates = np.linspace(0.5, 1, 37)
    graph = optimize(fy.trace(decay, X, rates, steps))
    assert loops_of(graph) == 2
    for ours, expected in zip(interpret(graph, X, rates, steps), decay(X, rates, steps)):
        np.testing.assert_array_equal(ours, expected)


def test_small_arrays_and_stencils_are_left_alone():
    def shifting(x, steps):
        for _ in range(steps):
            x = x + x[::-1]
        return x

    assert loops_of(optimize(fy.trace(decay, X[:9], X, 3))) == 1
    assert loops_of(optimize(fy.trace(shifting, X, 3))) == 1
