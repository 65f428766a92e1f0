"""Random nests of loops and branches: each way to their derivatives agrees with the others."""

import random

import numpy as np
import pytest

from fusery.graph import Graph, Spec, batching, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery_compiler.autodiff import differentiate
from fusery_compiler.passes import simplify
from tests.compiler.properties.random_loops import Maker
from tests.compiling import run_compiled


class Smooth(Maker):
    def __init__(self, seed):
        super().__init__(random.Random(seed), deepest=3)
        self.n, self.dtype, self.is_reckless = 4, np.dtype("float64"), False

    def tame(self, x):
        return ops.unary("sin", x) * 2


def case(seed):
    """A function of nodes, its floats, and its integers."""
    data, shapes = np.random.default_rng(seed), [(4, 4), (4, 4), 4, 4, 3, (), ()]

    def loss(*given):
        found = Smooth(seed).loop(dict(zip("abuvwstkp", given)), [], 0)
        return sum(ops.reduce("add", ops.unary("sin", found[name])) for name in "abuvwst")

    floats = [data.uniform(0, 3, (2, *np.atleast_1d(shape).astype(int))) for shape in shapes]
    return loss, floats, [data.integers(0, 4, 2), data.integers(-4, 4, (2, 4))]


def graph_of(function, arrays):
    inputs = [p.Input(f"x{i}", Spec(x.shape, x.dtype))() for i, x in enumerate(arrays)]
    return Graph(function(*inputs), inputs)


def run(function, arrays, **room):
    graph = simplify(differentiate(simplify(graph_of(function, arrays)), **room))
    return interpret(graph, *arrays)


def check(seed, compiled=False):
    loss, floats, integers = case(seed)
    batches, count = [*floats, *integers], len(floats)
    first, second = ([np.asarray(x[i]) for x in batches] for i in range(2))

    def gradients(*given):
        watched = [p.Watch()(x) for x in given[:count]]
        value = loss(*watched, *given[count:])
        return [value, *(p.Gradient()(x, value, ops.full_like(value, 1)) for x in watched)]

    def tangent(*given):
        watched = [p.Watch()(x) for x in given[:count]]
        direction = map(ops.constant, second[:count])
        return [p.Tangent()(loss(*watched, *given[count:]), *watched, *direction)]

    def agree(found, wanted):
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9, err_msg=f"seed {seed}")

    wanted = run(gradients, first)
    agree(run(lambda *given: [loss(*given)], first), wanted[:1])
    agree(run(tangent, first), [sum(map(np.vdot, wanted[1:], second))])
    agree(run(gradients, first, room=64), wanted)
    stacks = run(lambda *given: batching.vectorized(gradients, given), batches)
    agree(stacks, map(np.stack, zip(wanted, run(gradients, second))))
    if compiled:
        agree(run_compiled(graph_of(gradients, first), *first), wanted)


@pytest.mark.parametrize("seed", range(2))
def test_a_few(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(2, 30), 43])
def test_many(seed):
    check(seed, compiled=seed % 3 == 0)
