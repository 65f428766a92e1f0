"""Calls that are easy to get silently wrong, compiled, each with its right value."""

import math

import numpy as np
import pytest

import fusery as fy
from tests.numpy_checks import assert_same, check, in_numpy

inf, nan = np.inf, np.nan


def halves(*values):
    return [np.full((2, 2), value, "f2") for value in values]


CASES = {
    "nanmax of int64": (
        lambda x: (np.nanmax(x), np.nanmin(-x), np.fmax.reduce(x)),
        [np.array([1700000000123456789, 1])],
        (1700000000123456789, -1700000000123456789, 1700000000123456789),
    ),
    "math.floor of a huge integer": (lambda n: math.floor(n), [2**53 + 1], 2**53 + 1),
    "interp beside an infinity": (
        lambda x, fp: np.interp(x, [0, 1, 2], fp),
        [np.array([0, 1, 0.5, 1.5, 2]), np.array([5, inf, 7])],
        np.array([5, inf, inf, inf, 7]),
    ),
    "piecewise of elementwise functions": (
        lambda x: np.piecewise(
            x,
            [x > 0],
            [lambda t: np.polyval([1, 0, 1], t), lambda t: np.interp(t, [-8, 0], [0, 4])],
        ),
        [np.array([-6.0, 1, 2])],
        np.array([1.0, 2, 5]),
    ),
    "piecewise that centres a piece, under a known condition": (
        lambda x: np.piecewise(x, [np.arange(3) > 0], [lambda t: t - t.mean(), 0]),
        [np.array([-6.0, 1, 2])],
        np.array([0, -0.5, 0.5]),
    ),
    "gradient with unsigned coordinates": (
        lambda f, x: np.gradient(f, x),
        [np.array([1.0, 4, 9]), np.uint32([5, 3, 0])],
        np.array([-1.5, -47 / 30, -5 / 3]),
    ),
    "gradient with coordinates far apart": (
        lambda f, x: np.gradient(f, x),
        [np.array([0.0, 200]), np.int8([-100, 100])],
        np.array([1.0, 1]),
    ),
    "histogram over an empty range": (
        lambda x: np.histogram(x, 3, range=(5, 5))[0],
        [np.array([5, 5])],
        np.array([0, 2, 0]),
    ),
    "histogram of nothing": (
        lambda x: np.histogram(x, 2),
        [np.zeros(0)],
        (np.array([0, 0]), np.array([0, 0.5, 1])),
    ),
    "histogram of light weights after a heavy one": (
        lambda x, w: np.histogram(x, 1, weights=w)[0] - 2**24,
        [np.zeros(5), np.float32([2**24, 1, 1, 1, 1])],
        np.float32([4]),
    ),
    "float16 einsum of three": (
        lambda a, b, c: np.einsum("ij,jk,kl", a, b, c),
        halves(200, 200, 0.001),
        halves(160.1)[0],
    ),
    "float16 einsum that sums an operand first": (
        lambda a, b: np.einsum("ij,kl->ik", a, b),
        halves(40000, 0.001),
        halves(160.1)[0],
    ),
    "nanvar without freedom": (
        lambda x: (np.nanvar(x, ddof=2), np.nanstd(x, ddof=3), np.var(x[:2], ddof=2)),
        [np.array([1, 2, nan])],
        (nan, nan, inf),
    ),
    "a positional ddof": (
        lambda x: (np.nanvar(x, None, None, None, 1), x[:2].std(0, None, None, 1, True)),
        [np.array([1, 2, nan])],
        (0.5, np.sqrt([0.5])),
    ),
    "odd reflection": (
        lambda x: [
            np.pad(x, (2, 4), mode, reflect_type="odd") for mode in ("reflect", "symmetric")
        ],
        [np.array([1, 2, 4])],
        [np.array([-2, 0, 1, 2, 4, 6, 7, 8, 10]), np.array([0, 1, 1, 2, 4, 4, 6, 7, 7])],
    ),
    "convolution with an infinite tap": (
        lambda x, taps: np.convolve(x, taps),
        [np.array([1.0, 2, 3]), np.array([inf, 1])],
        np.array([inf, inf, inf, 3]),
    ),
    "a sum into a wider array": (
        lambda x: np.sum(x, 0, None, np.zeros(())),
        [np.array([2**62, 2**62, 2**62])],
        3.0 * 2**62,
    ),
    "a reduction that starts from the identity": (
        lambda x: np.hypot.reduce(x),
        [np.array([-3.0])],
        3.0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_edge_case(name):
    function, arguments, right = CASES[name]
    assert_same(in_numpy(function, *arguments), right)
    assert_same(fy.jit(function)(*arguments), right)


@pytest.mark.parametrize("piece", [lambda t: t - t.mean(), lambda t: t / t.size, np.cumsum])
def test_piecewise_takes_a_function_that_is_not_elementwise(piece):
    check(lambda x: np.piecewise(x, [x > 0], [piece, 0]), np.array([-6.0, 1, 2]))


@pytest.mark.parametrize(
    "function",
    [lambda x: np.histogram(x / (x - 1)), lambda x: np.digitize(2, x)],
    ids=["an infinite range", "bins out of order"],
)
def test_values_that_numpy_refuses_are_reported_when_the_program_runs(function):
    compiled = fy.jit(function)
    compiled(np.array([2.0, 3, 4]))
    with pytest.raises(fy.FuseryError, match=r"(?s)out of range.*bins, ranges"):
        compiled(np.array([2.0, 1, 4]))
