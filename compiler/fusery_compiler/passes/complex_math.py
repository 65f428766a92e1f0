"""Arithmetic and functions of complex numbers, on their real and imaginary parts.

Gradients are taken of these formulas. So a special case is chosen only where the result is not
finite, or has the same derivatives as the general one: a test for `y == 0` would lose those by y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusery.graph import Node, complexes, ops
from fusery.graph.node import Operand
from fusery.graph.ops import binary, compare, select, unary
from fusery.graph.primitives import StraightThrough

LONGEST_LADDER = 100  # NumPy multiplies out the whole powers below this


@dataclass(frozen=True)
class Parts:
    re: Node
    im: Node
    pairs: Node | None = None  # the two in one array, if they came from one
    is_real: bool = False  # it was cast from a real number

    @staticmethod
    def of(pairs: Node) -> "Parts":
        return Parts(*complexes.unpaired(pairs), pairs)

    def viewed(self, view: Callable[[Node], Node]) -> "Parts":
        """`view` rearranges leading axes, and keeps a last one of pairs if there is one."""
        if self.pairs:
            return Parts.of(view(self.pairs))
        return Parts(view(self.re), view(self.im), is_real=self.is_real)

    def each(self, function: Callable[[Node], Node]) -> "Parts":
        return Parts(function(self.re), function(self.im))

    def full(self, re: float, im: float = 0.0) -> "Parts":
        return Parts(ops.full_like(self.re, re), ops.full_like(self.re, im))

    def __neg__(self) -> "Parts":
        return Parts(-self.re, -self.im)

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Parts") -> "Parts":
        return Parts(self.re - other.re, self.im - other.im)

    def __mul__(self, other: "Parts") -> "Parts":
        return Parts(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def __truediv__(self, other: "Parts") -> "Parts":
        """Smith's method, as in NumPy: the divisor's larger part is taken out first."""
        is_flat = compare("ge", _abs(other.re), _abs(other.im))
        large, small = select(is_flat, other.re, other.im), select(is_flat, other.im, other.re)
        ratio = small / large
        scale, c, s = (
            1 / (large + small * ratio),
            select(is_flat, 1, ratio),
            select(is_flat, ratio, 1),
        )
        quotient = Parts((self.re * c + self.im * s) * scale, (self.im * c - self.re * s) * scale)
        by_zero = is_flat & compare("eq", large, 0)
        return choose(by_zero, self.each(lambda x: x * math.inf), quotient)


def choose(condition: Node, a: Parts, b: Parts) -> Parts:
    return Parts(select(condition, a.re, b.re), select(condition, a.im, b.im))


def is_zero(z: Parts) -> Node:
    return compare("eq", z.re, 0) & compare("eq", z.im, 0)


def _abs(x: Node) -> Node:
    return unary("abs", x)


def is_infinite(x: Node) -> Node:
    return compare("eq", _abs(x), math.inf)


def _sign(x: Node) -> Node:
    return binary("copysign", 1, x)


def _times(x: Node, y: Node) -> Node:
    """`x * y`, in which a zero outweighs an infinity or NaN."""
    product = x * y
    zero = select(compare("eq", y, 0), y, select(compare("eq", x, 0), x, product))
    return select(compare("ne", product, product), zero, product)


def _turned(z: Parts) -> Parts:
    """With its parts exchanged, which takes a hyperbolic function to its circular one."""
    return Parts(z.im, z.re)


def _by_size(z: Parts, if_huge: Operand, if_tiny: Operand, otherwise: Operand) -> Node:
    """A choice by whether the magnitude of z might overflow, or be subnormal."""
    limits, size = np.finfo(z.re.dtype), binary("max", _abs(z.re), _abs(z.im))
    rest = select(compare("lt", size, limits.tiny * 4), if_tiny, ops.full_like(size, otherwise))
    return select(compare("gt", size, limits.max / 4), if_huge, rest)


def magnitude(z: Parts) -> Parts:
    length = binary("hypot", z.re, z.im)
    return Parts(select(compare("eq", length, 0), 0, length), z.full(0).im)  # for the gradient


def sqrt(z: Parts) -> Parts:
    x, y = (part * _by_size(z, 0.25, 2.0**60, 1) for part in (z.re, z.im))
    large = unary("sqrt", (_abs(x) + binary("hypot", x, y)) * 0.5) * _by_size(z, 2, 2.0**-30, 1)
    small, sign = select(is_zero(z), z.im, z.im / (large * 2)), _sign(z.im)
    root = choose(compare("lt", z.re, 0), Parts(small * sign, large * sign), Parts(large, small))
    return choose(is_infinite(z.im), Parts(_abs(z.im), z.im), root)


def exp(z: Parts) -> Parts:
    """Where e ** x alone would overflow, it is applied in two halves."""
    is_huge = compare("gt", z.re, math.floor(math.log(np.finfo(z.re.dtype).max)))
    length = unary("exp", select(is_huge, z.re * 0.5, z.re))
    again = select(is_huge, length, 1)
    re, im = (_times(_times(length, unary(fn, z.im)), again) for fn in ("cos", "sin"))
    return Parts(select(is_infinite(z.re) & compare("ne", re, re), length, re), im)


def expm1(z: Parts) -> Parts:
    half = unary("sin", z.im * 0.5)
    re = unary("expm1", z.re) * unary("cos", z.im) - 2 * half * half
    return Parts(re, unary("exp", z.re) * unary("sin", z.im))


def log(z: Parts) -> Parts:
    length = binary("hypot", *(part * _by_size(z, 0.5, 2.0**60, 1) for part in (z.re, z.im)))
    far = unary("log", length) + _by_size(z, math.log(2), -60 * math.log(2), 0)
    is_flat = compare("ge", _abs(z.re), _abs(z.im))
    large, small = select(is_flat, z.re, z.im), select(is_flat, z.im, z.re)
    near = unary("log1p", (large - 1) * (large + 1) + small * small) * 0.5
    is_near = compare("gt", length, 0.75) & compare("lt", length, 1.5)
    return Parts(select(is_near, near, far), binary("atan2", z.im, z.re))


def _plus(number: float, z: Parts) -> Parts:
    """Unlike a complex sum, it keeps the sign of a zero, and so the side of a branch cut."""
    return Parts(z.re + number, z.im)


def sinh(z: Parts) -> Parts:
    x, y = z.re, z.im
    return Parts(
        _times(unary("sinh", x), unary("cos", y)), _times(unary("cosh", x), unary("sin", y))
    )


def cosh(z: Parts) -> Parts:
    x, y = z.re, z.im
    return Parts(
        _times(unary("cosh", x), unary("cos", y)), _times(unary("sinh", x), unary("sin", y))
    )


# These four follow Kahan's "Branch Cuts for Complex Elementary Functions".


def tanh(z: Parts) -> Parts:
    t, s = unary("tan", z.im), unary("sinh", z.re)
    secant = 1 + t * t
    divisor = 1 + secant * s * s
    near = Parts(secant * s * unary("cosh", z.re) / divisor, t / divisor)
    far = Parts(_sign(z.re), _times(4 * t / secant, unary("exp", -2 * _abs(z.re))))
    return choose(compare("gt", _abs(z.re), 20), far, near)


def asin(z: Parts) -> Parts:
    a, b = sqrt(_plus(1, -z)), sqrt(_plus(1, z))
    re = binary("atan2", z.re, a.re * b.re - a.im * b.im)
    near = Parts(re, unary("asinh", a.re * b.im - a.im * b.re))
    far = Parts(binary("atan2", z.re, _abs(z.im)), _log_of_twice(z) * _sign(z.im))
    return choose(_is_far(z), far, near)


def acos(z: Parts) -> Parts:
    a, b = sqrt(_plus(1, -z)), sqrt(_plus(1, z))
    near = Parts(2 * binary("atan2", a.re, b.re), unary("asinh", b.re * a.im - b.im * a.re))
    far = Parts(binary("atan2", _abs(z.im), z.re), _log_of_twice(z) * -_sign(z.im))
    return choose(_is_far(z), far, near)


def acosh(z: Parts) -> Parts:
    angle, sign = acos(z), _sign(z.im)
    return Parts(angle.im * -sign, angle.re * sign)


def _is_far(z: Parts) -> Node:
    """Whether 1 is lost beside its square."""
    return compare("gt", _abs(z.re), 2.0**30) | compare("gt", _abs(z.im), 2.0**30)


def _log_of_twice(z: Parts) -> Node:
    return unary("log", binary("hypot", z.re * 0.5, z.im * 0.5)) + math.log(4)


def atanh(z: Parts) -> Parts:
    sign, y = _sign(z.re), z.im
    x = z.re * sign
    gap = binary("hypot", 1 - x, y)  # from the pole
    beside = (unary("log", binary("hypot", 1 + x, y)) - unary("log", gap)) * 0.5
    away = select(is_infinite(gap), 0, unary("log1p", x / gap / gap * 4) * 0.25)
    near = binary("atan2", 2 * y, (1 - x) * (1 + x) - y * y) * 0.5
    far = _sign(y) * (math.pi / 2) - select(is_infinite(gap), 0, y / gap / gap)
    im = select(_is_far(z) & compare("eq", y, y), far, near)
    return Parts(select(compare("lt", gap, 0.5), beside, away) * sign, im)


def power(z: Parts, w: Parts) -> Parts:
    general, count = exp(w * log(z)), _abs(w.re)
    ladder, square = z.full(1), z
    for bit in range(LONGEST_LADDER.bit_length()):
        is_set = compare("ne", ops.cast(count, "int32") & 1 << bit, 0)
        ladder, square = choose(is_set, ladder * square, ladder), square * square
    ladder = choose(compare("lt", w.re, 0), z.full(1) / ladder, ladder)
    smooth = choose(is_zero(z), ladder, general)  # which varies with w too
    whole = Parts(StraightThrough()(smooth.re, ladder.re), StraightThrough()(smooth.im, ladder.im))
    is_whole = compare("eq", unary("rint", count), count) & compare("lt", count, LONGEST_LADDER)
    of_zero = choose(compare("gt", w.re, 0), z.full(0), z.full(math.nan, math.nan))
    return choose(is_whole & compare("eq", w.im, 0), whole, choose(is_zero(z), of_zero, general))


def literal_power(z: Parts, exponent: complex) -> Parts:
    count = abs(exponent.real)
    if exponent.imag or not count.is_integer() or count >= LONGEST_LADDER:
        of_zero = z.full(0) if exponent.real > 0 else z.full(math.nan, math.nan)
        return choose(is_zero(z), of_zero, exp(z.full(exponent.real, exponent.imag) * log(z)))
    result = z if count else z.full(1)
    for bit in f"{int(count):b}"[1:]:
        result = result * result * z if bit == "1" else result * result
    return z.full(1) / result if exponent.real < 0 else result


UNARY: dict[str, Callable[[Parts], Parts]] = {
    "neg": Parts.__neg__,
    "abs": magnitude,
    "rint": lambda z: z.each(lambda x: unary("rint", x)),
    "sqrt": sqrt,
    "exp": exp,
    "exp2": lambda z: exp(z.each(lambda x: x * math.log(2))),
    "expm1": expm1,
    "log": log,
    "log2": lambda z: log(z).each(lambda x: x * (1 / math.log(2))),
    "log10": lambda z: log(z).each(lambda x: x * (1 / math.log(10))),
    "log1p": lambda z: log(_plus(1, z)),
    "sin": lambda z: _turned(sinh(_turned(z))),
    "cos": lambda z: cosh(Parts(-z.im, z.re)),
    "tan": lambda z: _turned(tanh(_turned(z))),
    "asin": asin,
    "acos": acos,
    "atan": lambda z: _turned(atanh(_turned(z))),
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "asinh": lambda z: _turned(asin(_turned(z))),
    "acosh": acosh,
    "atanh": atanh,
}
BINARY: dict[str, Callable[[Parts, Parts], Parts]] = {
    "add": Parts.__add__,
    "sub": Parts.__sub__,
    "mul": Parts.__mul__,
    "div": Parts.__truediv__,
    "pow": power,
}
