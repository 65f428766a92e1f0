"""Sizes that depend on data, as the graph's own functions make them."""

import math

import numpy as np
import pytest

import fusery as fy
from fusery.errors import SizeError
from fusery.graph import Graph, Spec, integers, ops, selections
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import Input

N = fy.Dim("n", max=50, min=0)


def number(dtype="int64"):
    return Input("k", Spec((), dtype))()


@pytest.mark.parametrize("length", [0, 1, 2, 13])
def test_selections_agree_with_numpy(length):
    x = Input("x", Spec((N, 2), "int32"))()
    first = ops.reshape(ops.slice_axis(x, 1, 0, 1), [N])
    outputs = [selections.compress(x, first, 0), selections.repeat(x, first, 0)]
    graph = Graph([*outputs, *selections.nonzero(x), *selections.unique(x)])
    a = np.random.default_rng(length).integers(0, 3, (length, 2), np.int32)
    wanted = [a[a[:, 0] != 0], a.repeat(a[:, 0], 0), *a.nonzero()]
    wanted += np.unique(a, True, True, True, axis=0)
    for result, expected in zip(interpret(graph, a), wanted, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_range_follows_from_the_nodes():
    k, mask = number(), Input("mask", Spec((N, 3), bool))()
    assert integers.range_of(ops.reduce("add", ops.cast(mask, "int64"))) == (0, 150)
    assert integers.range_of(ops.binary("min", k, 9) + 1) == (-math.inf, 10)
    assert integers.range_of(ops.binary("mod", k, 7) * 2) == (0, 12)
    assert integers.range_of(number("uint8") + 1) == (0, 255)


def test_arithmetic_stays_symbolic_over_one_dim():
    k, n = number(), ops.constant(N)
    assert integers.known_size(ops.binary("floordiv", n * 2 + 1, 2)) == N
    assert integers.known_size(k + n) is None
    start = integers.size_of(k)
    assert integers.size_of(k + n) - start == N
    assert start.max == integers.DEFAULT_BOUND


def test_a_requirement_is_checked():
    graph = Graph([ops.require(Input("x", Spec([N]))(), 2, N)])
    assert interpret(graph, np.ones(2, "float32"))[0].tolist() == [1, 1]
    with pytest.raises(SizeError, match="needs 2 <= n, but n is 1"):
        interpret(graph, np.ones(1, "float32"))
