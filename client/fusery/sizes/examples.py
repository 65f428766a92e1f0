"""Values for dims where no call gives any: to plan for, to time at, and to check with."""

import math
import random
from collections.abc import Callable, Iterable, Mapping

from fusery.sizes.expressions import Dim

_TRIES = 500


def usual_value(dim: Dim) -> int:
    """Bounds are chosen with room to spare, and most calls stay far below them."""
    return clipped(dim, max(min(dim.max // 8, 8 * math.isqrt(dim.max)), 2))


def clipped(dim: Dim, value: int) -> int:
    return min(max(value, dim.min), dim.max)


def values_near(
    wanted: Mapping[Dim, int], fit: Callable[[dict[Dim, int]], bool], hints: Iterable[int] = ()
) -> dict[Dim, int] | None:
    """The wanted values if they fit together, or else others that do. `hints` are worth trying."""
    choose = random.Random(0)
    ends = [end for dim in wanted for end in dim.range]
    pool = sorted({1, *wanted.values(), *hints})
    for attempt in range(_TRIES):
        values = {dim: clipped(dim, value) for dim, value in wanted.items()}
        for dim in choose.sample(list(values), min(math.isqrt(attempt), len(values))):
            near = choose.choice(pool if attempt < _TRIES // 2 else pool + ends)
            values[dim] = clipped(dim, choose.choice([near, near, 2 * near, near + 1]))
        if fit(values):
            return values
    return None
