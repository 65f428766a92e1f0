"""Greedy non-maximum suppression, whose every step depends on those before it."""

import numpy as np

from fusery.errors import ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.spec import BOOL, FLOAT32, Array, Spec


@primitive
class Suppress(Primitive):
    """Which boxes to keep, going down float32 rows of `top, left, bottom, right, overlap, quota`.

    A row whose quota is not negative starts a group, which keeps at most that many. A box is
    dropped if its intersection over union with one that its group has kept is above `overlap`.
    """

    COLUMNS = 6
    version = 2

    def infer(self, rows: Spec) -> Spec:
        if rows.shape[1:] != (self.COLUMNS,) or rows.dtype != FLOAT32:
            raise ShapeError(f"boxes are float32 rows of {self.COLUMNS}, not {rows}")
        return Spec(rows.shape[:1], BOOL)

    def evaluate(self, rows: Array) -> Array:
        keep, first, room = np.zeros(len(rows), BOOL), 0, 0.0
        areas = (rows[:, 2] - rows[:, 0]) * (rows[:, 3] - rows[:, 1])
        for i, row in enumerate(rows):
            if row[5] >= 0:
                first, room = i, row[5]
            if room >= 1:
                kept = first + np.flatnonzero(keep[first:i])
                sides = np.minimum(rows[kept, 2:4], row[2:4]) - np.maximum(rows[kept, :2], row[:2])
                shared = np.maximum(sides, 0).prod(axis=1)
                overlaps = shared / (areas[kept] + areas[i] - shared)
                keep[i] = not np.any((shared > 0) & (overlaps > row[4]))
                room -= int(keep[i])
        return keep
