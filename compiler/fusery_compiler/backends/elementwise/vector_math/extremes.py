"""Maxima and minima that propagate NaN, in the fewest x86 instructions.

`maxps` is `a > b ? a : b`: it passes on a NaN in `b` alone. LLVM's own sequence also orders the
two zeros, which we leave free, and takes about twice as long.
"""

import functools
import math
import operator
from collections.abc import Sequence

from fusery_compiler.backends.elementwise.control import lane, reduced, shuffled, some_lanes
from fusery_compiler.backends.elementwise.number import Number, at_least, at_most, isnan, where


def clamp(x: Number, limit: Number, which: str) -> Number:
    """The "max" or "min" of `x` and a `limit` that is not NaN."""
    return at_least(x, limit) if which == "max" else at_most(x, limit)


def extreme(a: Number, b: Number, which: str) -> Number:
    return _spoilt(clamp(a, b, which), isnan(b))


def _spoilt(x: Number, condition: Number) -> Number:
    if x.scope.lanes is None:
        return where(condition, math.nan, x)
    return (x.bits | condition.convert("arith.extsi", x.bits.dtype)).view(x.dtype)


def of_several(total: Number, parts: Sequence[Number], which: str) -> Number:
    """`extreme` of them all. One comparison looks for NaN in two parts."""
    pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
    found = functools.reduce(operator.or_, (a.compare("uno", b) for a, b in pairs))
    best = functools.reduce(functools.partial(clamp, which=which), parts)
    return _spoilt(clamp(total, best, which), found)


def accumulate(total: Number, x: Number, which: str) -> Number:
    """`extreme`, for lanes that will be combined in the end. Only the first register changes."""
    lanes, width = x.scope.lanes or 1, (64 if x.scope.has_avx512 else 32) // x.dtype.itemsize
    if lanes % width:
        return extreme(total, x, which)
    parts = [some_lanes(x, range(i, i + width)) for i in range(0, lanes, width)]
    first = of_several(some_lanes(total, range(width)), parts, which)
    others = range(lanes + width, 2 * lanes)
    return shuffled(
        some_lanes(first, [*range(width)] * len(parts)), total, [*range(width), *others]
    )


def reduce(x: Number, start: Number | None = None, *, which: str) -> Number:
    """Fold a vector in half until one lane is left. The halves of an odd length overlap."""
    has_nan = reduced(isnan(x), "or")
    while (lanes := x.scope.lanes or 1) > 1:
        half = (lanes + 1) // 2
        x = clamp(some_lanes(x, range(half)), some_lanes(x, range(lanes - half, lanes)), which)
    return _spoilt(lane(x, 0) if start is None else clamp(start, lane(x, 0), which), has_nan)
