"""Maxima and minima that propagate NaN, in the fewest x86 instructions.

`maxps` is `a > b ? a : b`: it passes on a NaN in `b` alone. LLVM's own sequence also orders the
two zeros, which we leave free, and takes about twice as long.
"""

from fusery_compiler.backends.elementwise.control import lane, some_lanes
from fusery_compiler.backends.elementwise.number import Number, at_least, at_most, isnan, where


def clamp(x: Number, limit: Number, which: str) -> Number:
    """The "max" or "min" of `x` and a `limit` that is not NaN."""
    return at_least(x, limit) if which == "max" else at_most(x, limit)


def extreme(a: Number, b: Number, which: str) -> Number:
    result = clamp(a, b, which)
    if a.scope.lanes is None:
        return where(isnan(b), b, result)
    return (result.bits | isnan(b).convert("arith.extsi", b.bits.dtype)).view(b.dtype)


def reduce(x: Number, start: Number | None = None, *, which: str) -> Number:
    """Fold a vector in half until one lane is left. The halves of an odd length overlap."""
    while (lanes := x.scope.lanes or 1) > 1:
        half = (lanes + 1) // 2
        x = extreme(some_lanes(x, range(half)), some_lanes(x, range(lanes - half, lanes)), which)
    return lane(x, 0) if start is None else extreme(lane(x, 0), start, which)
