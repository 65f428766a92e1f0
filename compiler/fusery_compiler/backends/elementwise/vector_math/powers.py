"""Powers and roots. Where the true result is a float, as 10² is, they give exactly that."""

import math

from fusery.graph.spec import FLOAT32, FLOAT64
from fusery_compiler.backends.elementwise.control import repeat
from fusery_compiler.backends.elementwise.number import Number, copysign, fma, sqrt, unsigned, where
from fusery_compiler.backends.elementwise.vector_math.exponentials import long_exp, short_exp
from fusery_compiler.backends.elementwise.vector_math.floats import (
    INT32,
    Pair,
    by_width,
    can_widen,
    exact_product,
    exponent_bias,
    flip_sign,
    fraction_bits,
    sign_bit,
)
from fusery_compiler.backends.elementwise.vector_math.logarithms import (
    long_log,
    short_log,
    with_limits,
)

# Constant exponents for which a few products and roots stay within the error bound.
SIMPLE_EXPONENTS = (-2, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4)


def _positive_power(a: Number, y: Number) -> Number:
    """exp(y log a). The product needs extra bits, because exp magnifies its error."""
    if can_widen(a):
        logarithm = with_limits(a.astype(FLOAT64), short_log(a))
        return short_exp(y.astype(FLOAT64) * logarithm).astype(FLOAT32)
    high, low = long_log(a)
    product = exact_product(y, with_limits(a, high))
    return long_exp(Pair(product.high, fma(y, low, product.low)))


def _is_whole(x: Number) -> Number:
    return x.op("math.trunc") == x


def power(x: Number, y: Number) -> Number:
    a = abs(x)
    magnitude = where((y == 0) | (a == 1), 1, _positive_power(a, y))
    whole = _is_whole(y)
    # To choose between two signed results instead is miscompiled by Mesa 22 with AVX-512.
    result = flip_sign(magnitude, where(whole & ~_is_whole(y * 0.5), sign_bit(x), 0))
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)


def simple_power(x: Number, exponent: float) -> Number:
    if exponent == int(exponent):
        return by_squaring(x if exponent > 0 else 1 / x, abs(int(exponent)))
    x = where((x == 0) | (x == -math.inf), abs(x), x)  # where pow and sqrt differ
    root = sqrt(x)
    if exponent == 1.5:
        return x * root
    return root if exponent > 0 else 1 / root


def by_squaring(x: Number, exponent: int) -> Number:
    result = x.like(1)
    for digit in f"{exponent:b}":
        result = result * result * x if digit == "1" else result * result
    return result


def integer_power(x: Number, exponent: Number) -> Number:
    """For exponents that are not negative. The loop ends with the largest one's last bit."""

    def step(result: Number, square: Number, bits: Number) -> tuple[Number, ...]:
        return where((bits & 1) == 0, result, result * square), square * square, bits >> 1

    bits = exponent.view(unsigned(exponent.dtype))
    return repeat(lambda result, square, bits: bits != 0, step, x.like(1), x, bits)[0]


def cbrt(x: Number) -> Number:
    # Scaled towards 1, so that nothing below overflows or underflows.
    small = abs(x) < 1
    a = abs(x) * where(small, 2.0**60, x.like(2.0**-60))
    # The top bits of a float are nearly its logarithm, so a third of them is within 4%.
    dropped = 8 * x.dtype.itemsize - 32
    offset = int((2 * exponent_bias(x) / 3 - 0.035) * 2 ** (fraction_bits(x) - dropped))
    guess = (a.bits >> dropped).astype(unsigned(INT32)) / 3 + offset
    y = (guess.astype(a.bits.dtype) << dropped).view(x.dtype)
    for _ in range(int(by_width(x, 2, 3))):
        y = fma(a / (y * y) - y, 1 / 3, y)
    # One more of Newton's steps, on an exact residual.
    square = exact_product(y, y)
    cube = exact_product(square.high, y)
    y += (a - cube.high - fma(square.low, y, cube.low)) / (3 * square.high)
    y *= where(small, 2.0**-20, x.like(2.0**20))
    return where((x == 0) | (a == math.inf), x, copysign(y, x))
