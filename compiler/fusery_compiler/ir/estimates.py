"""How the planner reasons about sizes and strides that may be open.

What makes code right is proved, by `divides` or `sizes.always`, and an open size may leave it
unproved. What only makes code fast is judged by `typical` numbers.
"""

import math
from collections.abc import Iterable

from fusery.sizes import Dim, bounds, dims_in, divide, is_open, substitute
from fusery.sizes.effort import remembered
from fusery.sizes.examples import usual_value
from fusery.sizes.expressions import terms


class Extent(Dim):
    """The size of a block along an open axis. Only the last block is not whole."""


def typical(size: int) -> int:
    """A number to plan for, in place of a size or the length of a stride."""
    return _typical(size) if is_open(size) else abs(size)


@remembered
def _typical(size: int) -> int:
    return max(abs(substitute(size, {dim: typical_value(dim) for dim in dims_in([size])})), 2)


def typical_value(dim: Dim) -> int:
    return dim.max if isinstance(dim, Extent) else usual_value(dim)


def modest(size: int) -> int:
    """In a call that is smaller than most. Threads should share the work well even then."""
    return math.isqrt(max(bounds(size)[0], 1) * typical(size))


def volume(sizes: Iterable[int]) -> int:
    return math.prod([abs(size) if type(size) is int else typical(size) for size in sizes])


def is_backward(stride: int) -> bool:
    if is_open(stride):
        stride = substitute(stride, {dim: dim.max for dim in dims_in([stride])})
    return stride < 0


def growth(size: int) -> tuple[int, int]:
    """A key by which sizes and strides sort after those that divide them."""
    if not is_open(size):
        return 0, abs(size)
    factors, count = next(iter(terms(size).items()))
    return len(factors), abs(count)


def divides(part: int, whole: int) -> bool:
    return divide(whole, part)[1] == 0


def common_divisor(sizes: Iterable[int]) -> int:
    """For numbers, the greatest."""
    given = [size for size in sizes if size != 0]
    number = whole_factor(*given)
    if not given or not is_open(least := min(given, key=growth)):
        return number
    rest = least // whole_factor(least) * (-1 if is_backward(least) else 1)
    return number * rest if all(divides(rest, size) for size in given) else number


def whole_factor(*sizes: int) -> int:
    """The greatest number that is shown to divide them all, whatever the dims are."""
    return math.gcd(*(count for size in sizes for count in terms(size).values()))
