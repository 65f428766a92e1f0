"""asin, acos, atan and atan2."""

import math
from fractions import Fraction

from fusery_compiler.backends.elementwise.number import Number, copysign, fma, isnan, sqrt, where
from fusery_compiler.backends.elementwise.vector_math import coefficients
from fusery_compiler.backends.elementwise.vector_math.constants import PI
from fusery_compiler.backends.elementwise.vector_math.floats import (
    constant_pair,
    odd_series,
    polynomial,
)


def _subtract_from(constant: Fraction, y: Number) -> Number:
    high, low = constant_pair(constant, y)
    return high - (y - low)


def _small_asin(a: Number) -> tuple[Number, Number]:
    """Whether a is over ½; there asin(sqrt((1 - a) / 2)), half of acos(a), and else asin(a)."""
    steep = a > 0.5
    square = where(steep, (1 - a) * 0.5, a * a)
    t = where(steep, sqrt(square), a)
    return steep, fma(t * square, polynomial(square, coefficients.ASIN), t)


def asin(x: Number) -> Number:
    steep, y = _small_asin(abs(x))
    return copysign(where(steep, _subtract_from(PI / 2, y + y), y), x)


def acos(x: Number) -> Number:
    steep, y = _small_asin(abs(x))
    near_end = where(x < 0, _subtract_from(PI, y + y), y + y)
    return where(steep, near_end, _subtract_from(PI / 2, copysign(y, x)))


def _first_quadrant(rise: Number, run: Number) -> Number:
    steep = rise > run
    y = odd_series(where(steep, run, rise) / where(steep, rise, run), coefficients.ATAN)
    return where(steep, _subtract_from(PI / 2, y), y)


def atan(x: Number) -> Number:
    return copysign(_first_quadrant(abs(x), x.like(1)), x)


def atan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    angle = where(rise == run, math.pi / 4, _first_quadrant(rise, run))  # also for inf / inf
    angle = where((rise == 0) & ~isnan(x), 0, angle)  # also for 0 / 0
    return copysign(where(x.bits < 0, _subtract_from(PI, angle), angle), y)
