"""Moves between the lanes of several vectors."""

from collections.abc import Sequence

from fusery_compiler.backends.elementwise.control import shuffled
from fusery_compiler.backends.elementwise.number import Number


def transposed(rows: Sequence[Number]) -> list[Number]:
    """A square."""
    half = len(rows) // 2
    zipped = [lane for i in range(half) for lane in (i, len(rows) + i)]
    halves = zipped, [lane + half for lane in zipped]
    for _ in range(half.bit_length()):
        rows = [shuffled(a, b, x) for a, b in zip(rows, rows[half:]) for x in halves]
    return list(rows)


def sums_of_lanes(rows: Sequence[Number]) -> Number:
    """The sum of each vector, in a lane of its own. There are no more of them than lanes."""
    lanes = rows[0].scope.lanes or 1
    even, odd = (range(first, 2 * lanes, 2) for first in (0, 1))
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]])
        rows = [shuffled(a, b, even) + shuffled(a, b, odd) for a, b in pairs]
    return rows[0]
