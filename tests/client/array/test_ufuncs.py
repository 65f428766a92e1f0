"""Every ufunc on every dtype, with the values where formulas go wrong."""

import itertools

import numpy as np
import pytest

import fusery as fy
from fusery.array.rules.formulas import FORMULAS
from tests.numpy_checks import assert_same, check, check_jit, in_numpy, interpreted

DTYPES = ["bool", "i1", "i4", "i8", "u1", "u8", "f2", "f4", "f8"]
EXACT = {
    *("add", "subtract", "multiply", "divide", "sqrt", "square", "reciprocal", "sign", "modf"),
    *("ldexp", "frexp", "nextafter", "copysign", "heaviside", "floor_divide", "remainder"),
}


def samples(dtype):
    kind = np.dtype(dtype).kind
    if kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        return np.array([0, -0.0, 1, -1, 0.3, -2.5, 7, tiny, np.inf, -np.inf, np.nan], dtype)
    if kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 12, limits.max] + [-1, -8, limits.min] * (kind == "i"), dtype)


def operand_sets(ufunc):
    if ufunc.nin == 1:
        return [[samples(dtype)] for dtype in DTYPES]
    pairs = [(t, t) for t in DTYPES] + [("i1", "u1"), ("i8", "u8"), ("u8", "i1"), ("f8", "i4")]
    return [[samples(a)[:, None], samples(b)] for a, b in [*pairs, ("f4", "i1"), ("bool", "f2")]]


@pytest.mark.parametrize("ufunc", FORMULAS, ids=lambda ufunc: ufunc.__name__)
def test_ufunc(ufunc):
    for operands in operand_sets(ufunc):
        if operands[-1].dtype.kind in "biu" and ufunc is np.power:
            operands[-1] = operands[-1][:4]  # NumPy refuses negative exponents
        if operands[0].dtype.kind in "biu" and ufunc is np.reciprocal:
            operands[0] = operands[0][1:]  # and leaves 1 / 0 to the processor
        try:
            expected = in_numpy(ufunc, *operands)
        except TypeError:
            with pytest.raises(fy.FuseryError, match=ufunc.__name__):
                fy.trace(ufunc, *operands)
        else:
            label = str([x.dtype.name for x in operands])
            assert_same(interpreted(ufunc, *operands), expected, ufunc.__name__ in EXACT, label)


@pytest.mark.parametrize(("dtype", "number"), list(itertools.product(DTYPES, [True, 3, 0.1])))
def test_python_numbers_are_weak(dtype, number):
    def literal(x):
        return x * number, number + x, x / number, x < number, np.maximum(x, number)

    def argument(x, n):
        return x * n, n + x, x / n, x < n, np.where(x > 0, x, n), (n + n) * x

    check(literal, samples(dtype), exact=True)
    check(argument, samples(dtype), number, exact=True)


def test_a_python_integer_that_does_not_fit_is_an_error():
    with pytest.raises(fy.FuseryError, match="300"):
        fy.trace(lambda x: x + 300, samples("u1"))
    add = fy.jit(lambda x, n: x + n)
    assert_same(add(samples("u1"), 255), samples("u1") + 255)
    for number in (256, -1):
        with pytest.raises(fy.FuseryError, match="out of range"):
            add(samples("u1"), number)


def test_formulas_compile():
    def formulas(a, b):
        pairs = [np.logaddexp, np.fmax, np.heaviside, np.nextafter]
        return [f(a, b) for f in pairs], np.sign(b), np.signbit(b), np.frexp(b), np.modf(b)

    check_jit(formulas, samples("f4")[:, None], samples("f4"))


def test_erf():
    values = interpreted(fy.erf, np.array([0, 1, -np.inf], "f4"))
    assert_same(values, np.array([0, 0.8427008, -1], "f4"))
    assert interpreted(fy.erf, np.arange(2)).dtype == np.float64
