"""exp and the functions made from it, and erf. None of them branches.

They write x as n ln 2 + r with a whole n, so that exp(x) is 2ⁿ times a polynomial in a small r.
AVX-512 reads a table of two registers in one instruction, which makes the polynomials shorter, and
saves tanh and erf their divisions.
"""

import math
from collections.abc import Sequence

from fusery.graph.spec import FLOAT32
from fusery_compiler.backends.elementwise.number import Number, at_least, at_most, fma, sqrt, where
from fusery_compiler.backends.elementwise.vector_math import avx512, coefficients
from fusery_compiler.backends.elementwise.vector_math.constants import LN2
from fusery_compiler.backends.elementwise.vector_math.floats import (
    Pair,
    Whole,
    by_width,
    exact_sum,
    exponent_bias,
    flip_sign,
    fraction_bits,
    nearest_whole,
    pieces,
    polynomial,
    sign_bit,
    subtract_multiple,
)

SATURATED = 40.0  # beyond this, 1 is lost beside exp(x) even in float64


def ln2_parts(like: Number) -> list[float]:
    """The first is short enough that its product with any exponent is exact."""
    return pieces(LN2, [int(by_width(like, 16, 40)), fraction_bits(like) + 1])


def _clamp(x: Number, unit: float) -> Number:
    """Keep x / unit within what `_scale` takes, which is far into overflow and underflow.

    At the lower end a factor is exactly 0, so a masked softmax meets no slow subnormal product.
    """
    limit = 2 * exponent_bias(x) * unit
    return at_most(at_least(x, -limit), limit)


def _scale(y: Number, twice_biased: Number) -> Number:
    """y 2ⁿ, from low bits that hold n + 2 bias. As two factors, 2ⁿ also reaches inf and 0."""
    shift = fraction_bits(y)
    first = (twice_biased << (shift - 1)) & -(1 << shift)
    second = (twice_biased << shift) - first
    return y * first.view(y.dtype) * second.view(y.dtype)


def _reduce(x: Number, offset: int) -> tuple[Whole, Number]:
    n = nearest_whole(x, 1 / math.log(2), offset)
    return n, subtract_multiple(x, n.value, ln2_parts(x))


def _power_of_two(biased: Number, like: Number) -> Number:
    return (biased << fraction_bits(like)).view(like.dtype)


def _small_exp(r: Number) -> Number:
    return fma(polynomial(r, coefficients.EXP), r, 1)


def _small_expm1(r: Number) -> Number:
    return fma(r * r, polynomial(r, coefficients.EXPM1), r)


def _tabled_exp(x: Number) -> Number:
    """Here n has a fraction, whose power is in the table. Too large an x would make r large too."""
    roots = coefficients.ROOTS_OF_TWO[x.dtype]
    shifter = 1.5 * 2 ** fraction_bits(x) / len(roots)
    shifted = fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    r, root = subtract_multiple(x, n, ln2_parts(x)), avx512.entry(roots, shifted)
    y = avx512.scaled(fma(root * r, polynomial(r, coefficients.TABLED_EXP), root), n)
    return where(x < -(exponent_bias(x) + fraction_bits(x) + 1) * math.log(2), 0, y)


def _piecewise(x: Number, step: float, tables: Sequence[Sequence[float]]) -> Number:
    """An odd function that levels off, with a polynomial around each multiple of a step."""
    a = at_most(abs(x), step * (len(tables[0]) - 1))
    n = nearest_whole(a, 1 / step)
    r, index = fma(n.value, -step, a), n.low_bits.view(x.dtype)
    y, *lower = (avx512.entry(table, index) for table in reversed(tables))
    for coefficient in lower:
        y = fma(y, r, coefficient)
    return flip_sign(y, sign_bit(x))


def exp(x: Number) -> Number:
    if x.scope.has_avx512:
        return _tabled_exp(at_most(x, 2 * exponent_bias(x) * math.log(2)))
    n, r = _reduce(_clamp(x, math.log(2)), 2 * exponent_bias(x))
    return _scale(_small_exp(r), n.low_bits)


def capped_exp(x: Number) -> Number:
    """exp for x <= SATURATED. As it cannot overflow, one factor can reach 0: the polynomial is
    made smaller, and 2ⁿ larger by as much."""
    if x.scope.has_avx512:
        return _tabled_exp(x)
    lift = 64
    bias = exponent_bias(x) + lift
    n, r = _reduce(at_least(x, -bias * math.log(2)), bias)
    small = {x.dtype: [c * 2.0**-lift for c in coefficients.EXP[x.dtype]]}
    return fma(polynomial(r, small), r, 2.0**-lift) * _power_of_two(n.low_bits, x)


def exp2(x: Number) -> Number:
    x = _clamp(x, 1)
    n = nearest_whole(x, 1, 2 * exponent_bias(x))
    return _scale(_small_exp((x - n.value) * math.log(2)), n.low_bits)


def short_exp(x: Number) -> Number:
    """exp in float64, over the range and to about 10 bits past the precision of float32."""
    x = at_most(at_least(x, -120), 120)
    n = nearest_whole(x, 1 / math.log(2), exponent_bias(x))
    r = fma(n.value, -math.log(2), x)
    return fma(polynomial(r, coefficients.SHORT_EXP), r, 1) * _power_of_two(n.low_bits, x)


def long_exp(x: Pair) -> Number:
    """exp of a pair, so nearly correctly rounded that a result which is a float comes out exact."""
    high = _clamp(x.high, math.log(2))
    n = nearest_whole(high, 1 / math.log(2), 2 * exponent_bias(high))
    first, second = ln2_parts(high)
    rest = fma(n.value, -second, where(high == x.high, x.low, 0))
    r = exact_sum(fma(n.value, -first, high), rest)
    start = exact_sum(high.like(1), r.high)
    tail = fma(r.high * r.high, polynomial(r.high, coefficients.EXPM1), start.low + r.low)
    return _scale(start.high + tail, n.low_bits)


def _half_exp(x: Number) -> tuple[Number, Number]:
    """exp(x) / 2 and, where |x| < SATURATED, expm1(x) / 2. Halves overflow later."""
    bias = exponent_bias(x)
    x = at_most(at_least(x, -SATURATED), 2 * bias * math.log(2))
    n, r = _reduce(x, 2 * bias - 1)
    small, power = _small_expm1(r), _power_of_two(n.low_bits - bias, x)
    return _scale(small + 1, n.low_bits), fma(power, small, power - 0.5)


def _unless_tiny(x: Number, y: Number) -> Number:
    """For functions that start as x: keeps -0 and the last bit of a subnormal."""
    return where(abs(x) < 2.0**-60, x, y)


def expm1(x: Number) -> Number:
    large, small = _half_exp(x)
    return _unless_tiny(x, 2 * where(x > SATURATED, large, small))


def sinh(x: Number) -> Number:
    a = abs(x)
    large, h = _half_exp(a)
    y = where(a > SATURATED, large, h + h / fma(h, 2, 1))
    return _unless_tiny(x, flip_sign(y, sign_bit(x)))


def cosh(x: Number) -> Number:
    h, _ = _half_exp(abs(x))
    return h + 0.25 / h


def tanh(x: Number) -> Number:
    """e / (e + 2), where e = expm1(2 |x|)."""
    if x.scope.has_avx512 and x.dtype == FLOAT32:
        return _piecewise(x, coefficients.TANH_STEP, coefficients.TANH_PIECES)
    a = at_most(abs(x), by_width(x, 10, 20))
    a = a + a
    n = nearest_whole(a, 1 / math.log(2), exponent_bias(x))
    # The error of a one-part ln 2 grows with n, far more slowly than tanh flattens.
    small = _small_expm1(fma(n.value, -math.log(2), a))
    power = _power_of_two(n.low_bits, x)
    e = fma(power, small, power - 1)
    return flip_sign(e / (e + 2), sign_bit(x))


def erf(x: Number) -> Number:
    """u / sqrt(1 + u²) hides the errors of a large u, so one short polynomial serves all x."""
    if x.scope.has_avx512 and x.dtype == FLOAT32:
        return _piecewise(x, coefficients.ERF_STEP, coefficients.ERF_PIECES)
    end = by_width(x, 4, 6)
    x = at_most(at_least(x, -end), end)
    u = fma(x, polynomial(x * x, coefficients.ERF), x)
    return u / sqrt(fma(u, u, 1))
