"""Arithmetic on open sizes agrees with that on their values, and so do their bounds."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

from fusery.errors import ArgumentError, FormatError, OpenSizeError, SizeError
from fusery.sizes import Dim, always, bounds, divide, is_open, maximum, minimum, substitute, text
from fusery.sizes.solving import Solver

n, past, w = Dim("n", 7), Dim("past", 5, min=0), Dim("w", 12, min=3)
POINTS = [
    dict(zip((n, past, w), values))
    for values in itertools.product(range(1, 8), range(6), (3, 4, 9, 12))
]
STEPS = [operator.add, operator.sub, operator.mul, minimum, maximum]


def random_size(choose, depth):
    """A size, and its value at each of the points."""
    if not depth:
        leaf = choose([n, n, past, w, w, -3, 0, 1, 2, 5])
        return leaf, [point.get(leaf, leaf) for point in POINTS]
    a, ours = random_size(choose, depth - 1)
    if (step := choose([*STEPS, operator.floordiv, operator.mod])) in STEPS:
        b, theirs = random_size(choose, choose(range(depth)))
    else:
        b = choose([2, 3, 4, -2, n, 2 * w - 1])
        theirs = [substitute(b, point) for point in POINTS]
    return step(a, b), list(map(step, ours, theirs))


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed):
    choose = random.Random(seed).choice
    for _ in range(40):
        size, values = random_size(choose, choose([1, 2, 3, 3]))
        assert [substitute(size, point) for point in POINTS] == values, size
        low, high = bounds(size)
        assert low <= min(values) and max(values) <= high, size
        again = text.from_data(text.to_data(size))
        assert again == size == pickle.loads(pickle.dumps(size))
        quotient, rest = divide(size, n * w + 2)
        assert quotient * (n * w + 2) + rest == size


def test_equal_sizes_are_spelled_alike():
    assert (n + past) * w - w * past == w * n
    assert n * 384 // 12 == np.int64(32) * n
    assert (w + 2) * n * 6 // (3 * w + 6) == 2 * n
    assert ((w - 1) // 2 + 1 - 1) // 2 + 1 == (w + 3) // 4
    assert n - n == 0 and not is_open(n * 4 % 2)
    assert minimum(n, 7) == n and maximum(n - 1, 0) == n - 1


def test_bounds_see_through_quotients_and_extremes():
    assert always(w - w // 4 * 4) and bounds(w % 4) == (0, 3)
    assert bounds(minimum(past + n, 9) - minimum(past, 9))[1] == 7
    assert always(n * w - n) and not always(n * past - n)


def test_what_needs_the_number_is_an_error():
    assert n < 8 and not n < 1 and n + 1 > n and n != 1
    for need in (int, float, range, lambda n: [0] * n, lambda n: n < 4, lambda n: max(n, 3)):
        with pytest.raises(OpenSizeError, match="only at run time"):
            need(n)


@pytest.mark.parametrize("given", [("a b", 4), ("if", 4), (1, 4), ("n", 0), ("n", 4.0), ("n", n)])
def test_a_bad_dim_is_refused(given):
    with pytest.raises(ArgumentError):
        Dim(*given)


@pytest.mark.parametrize("size", ["m", "n ** 2", "n / 2", "n +", "exit()", "n // 0", "-" * 9999])
def test_bad_text_is_refused(size):
    with pytest.raises(FormatError):
        text.parse(size, {"n": n})


def test_dims_follow_from_shapes():
    solver = Solver([(past + n, 4), (2 * n,)], ["mask", "x"])
    assert solver.solve([(5, 4), (6,)]) == {n: 3, past: 2}
    with pytest.raises(SizeError, match=r"axis 0 of 'x' has size 7, and must be 2 \* n"):
        solver.solve([(5, 4), (7,)])
    with pytest.raises(SizeError, match=r"n is 8, by axis 0 of 'x'.* 1 to 7") as caught:
        solver.solve([(9, 4), (16,)])
    assert caught.value.hint == "compile with fy.Dim('n', max=8), or --dim n=1..8"
