"""What a tile fetches while it multiplies, so that memory and arithmetic do not take turns.

It does so once in each *span* of a few steps along the depth.
"""

import math
from typing import NamedTuple

from fusery.sizes import is_open
from fusery_compiler.backends.cpu.tiled.code import Code, Place
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.estimates import typical

SPAN = 16
MOST_LINES = 16  # of b in one span; a longer burst would wait for the cache's buffers
PIECE_LINES = 4
_FRACTION = 16  # bits


class Panel(NamedTuple):
    """Where one lies in b: in runs of adjacent elements. So many `rows` of the product fetch it
    between them, each along so much `depth`."""

    runs: int
    pitch: int
    length: int
    rows: int
    depth: int

    def span(self, line: int, height: int) -> int:
        lines_a_step = self.runs * self.length * height / (line * self.rows * self.depth)
        return max(n for n in (SPAN, 8, 4, 2) if n * lines_a_step <= MOST_LINES or n == 2)

    def fetch(
        self, code: Code, start: Place, row: Number, done: Number, steps: int, height: int
    ) -> None:
        """The share of the tile whose first row is `row`, for so many steps after those `done`."""
        piece = min(self.length, (1 if self.runs == 1 else PIECE_LINES) * start.line)
        per_run = -(-self.length // piece)
        pieces = self.runs * per_run
        per_row = pieces / self.rows
        per_step = per_row * height / self.depth
        reached = row * _fixed(per_row) + done * _fixed(per_step)
        count = min(math.ceil(steps * per_step), pieces)
        first = code.least(reached >> _FRACTION, pieces - count)
        if self.runs == 1:
            start += first * piece
            for index in range(count):
                (start + index * piece).prefetch()
            return
        for index in range(count):
            number = first + index
            run = number.op("arith.divui", per_run)
            at = start + run * code.integer(self.pitch) + (number - run * per_run) * piece
            fetch_line(at, piece, is_aligned=per_run > 1)


def _fixed(x: float) -> int:
    return round(x * (1 << _FRACTION))


def fetch_line(start: Place, length: int, is_aligned: bool = False, to_write: bool = False) -> None:
    """Adjacent elements."""
    offsets = range(0, length, start.line)
    for offset in offsets if is_aligned else dict.fromkeys([*offsets, length - 1]):
        (start + offset).prefetch(to_write=to_write)


def next_rows(a: Place, height: int, across: int, down: int, steps: int) -> None:
    """What the tile below will read of a in these steps, given the strides of rows and depth."""
    if down == 1:
        together = 1 if is_open(across) else max(a.line // max(typical(across), 1), 1)
        for row in range(0, height, together):
            fetch_line(a + (height + row) * across, steps, is_aligned=True)
    elif across == 1:
        for step in range(steps):
            (a + (step * down + height + a.line - 1)).prefetch()
