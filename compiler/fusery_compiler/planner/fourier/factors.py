"""How to cut a transform up. Costs are in multiply-adds for each complex element."""

import math
from functools import cache

VECTOR_BYTES = 64  # lines of whole vectors this wide suit narrower ones too
LARGEST_RADIX = 67  # a larger prime takes longer than Bluestein's three transforms
PASS_COST = 14  # of reading and writing, beside the 4 for each term of a radix
LONGEST_ROW = 2048  # that is transformed in one piece; the tables of a longer one leave the cache
CHUNK = 4  # vectors of columns that go through the passes together
FEW_ROWS = 8  # that are copied together, if their elements lie far apart


def divisors(size: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    return sorted({*small, *(size // d for d in small)})


def is_smooth(size: int) -> bool:
    for prime in range(2, LARGEST_RADIX + 1):
        while size % prime == 0:
            size //= prime
    return size == 1


def cost(radices: tuple[int, ...]) -> int:
    return sum(4 * radix + PASS_COST for radix in radices)


@cache
def radices(size: int) -> tuple[int, ...]:
    """The largest come first, where they need the fewest matrices."""
    firsts = [d for d in range(min(size, LARGEST_RADIX), 1, -1) if size % d == 0]
    return min(((first, *radices(size // first)) for first in firsts), key=cost, default=())


def padded(width: int, lanes: int) -> int:
    return -(-width // lanes) * lanes


def chunk(columns: int, lanes: int) -> int:
    """How many columns go through all the passes together: a few whole vectors, if they divide."""

    def waste(width: int) -> float:
        return (padded(width, lanes) + lanes / 4) / width

    return min((d for d in divisors(columns) if d <= CHUNK * lanes), key=waste)


def first_factor(size: int, lanes: int) -> int:
    """The length that a row is transformed by first, which is then the number of its columns."""

    def in_one_piece(first: int) -> float:
        rest = size // first
        if rest == 1:
            return 2 * padded(2 * first, lanes)
        few_rows = max(8 / rest, 1)
        width = padded(first, lanes)
        across = cost(radices(rest)) * (1 + lanes / 4 / width)
        return (4 * first * few_rows + across) * width / first + 2 * PASS_COST

    def in_two_sweeps(first: int) -> float:
        width = chunk(first, lanes)
        return padded(width, lanes) / width + abs(math.log(first * first / size)) / 8

    options = divisors(size)[1:] or [1]
    if size > LONGEST_ROW:
        return min(options[:-1], key=in_two_sweeps)
    return min((d for d in options if d <= LARGEST_RADIX), key=in_one_piece)


def convolution_size(least: int) -> int:
    """A length of at least that many, with only small factors, and many of them 2."""
    odd_parts = (1, 3, 5, 7, 9, 15)
    return min(odd << max((-(-least // odd) - 1).bit_length(), 4) for odd in odd_parts)
