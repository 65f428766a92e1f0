"""Lays a DAG out in rows, from the top down, in the manner of Sugiyama."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

GAP, ROW_GAP = 18, 34
_SWEEPS = 4


@dataclass(eq=False)
class Place:
    """Room in one row, for a box or for an edge that passes through."""

    width: float = 0
    height: float = 0
    x: float = 0  # of its centre
    top: float = 0
    floor: float = 0  # the bottom of its row
    above: list["Place"] = field(default_factory=list)
    below: list["Place"] = field(default_factory=list)
    passing: bool = False


def arrange(boxes: Sequence[Place], sources: Sequence[Sequence[int]]) -> list[list[Place]]:
    """Place the boxes, each of which comes after its sources, and give the rows."""
    depths = _depths(sources)
    rows: list[list[Place]] = [[] for _ in range(max(depths, default=-1) + 1)]
    lanes = [[box] for box in boxes]  # all the edges from one box share a lane
    for box, depth, earlier in zip(boxes, depths, sources):
        rows[depth].append(box)
        for source in dict.fromkeys(earlier):
            lane, span = lanes[source], depth - depths[source]
            while len(lane) < span:
                lane.append(Place(passing=True))
                rows[depths[source] + len(lane) - 1].append(lane[-1])
                _join(lane[-2], lane[-1])
            _join(lane[span - 1], box)

    for row in rows:
        _pack(row, [0] * len(row))
    for sweep in range(2 * _SWEEPS + 1):
        downwards = sweep % 2 == 0
        for row in rows if downwards else reversed(rows):
            wishes = {place: _wish(place, downwards) for place in row}
            row.sort(key=wishes.__getitem__)
            _pack(row, [wishes[place] for place in row])
    _shift_into_view(rows)
    return rows


def _depths(sources: Sequence[Sequence[int]]) -> list[int]:
    """Each box goes just above its first user, so that weights do not all gather at the top."""
    depths: list[int] = []
    users: list[list[int]] = [[] for _ in sources]
    for index, earlier in enumerate(sources):
        depths.append(max((depths[source] + 1 for source in earlier), default=0))
        for source in earlier:
            users[source].append(index)
    for index in reversed(range(len(sources))):
        depths[index] = min((depths[user] - 1 for user in users[index]), default=depths[index])
    return depths


def _join(upper: Place, lower: Place) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _wish(place: Place, downwards: bool) -> float:
    neighbours = (place.above or place.below) if downwards else (place.below or place.above)
    return fmean(other.x for other in neighbours) if neighbours else place.x


def _pack(row: Sequence[Place], wishes: Sequence[float]) -> None:
    """As near to their wishes as they can be in this order: those that collide move as one."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + GAP)
    runs: list[list[float]] = []
    for wish, offset in zip(wishes, offsets):
        runs.append([wish - offset])
        while len(runs) > 1 and fmean(runs[-2]) > fmean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    starts = [start for run in runs for start in [fmean(run)] * len(run)]
    for place, start, offset in zip(row, starts, offsets):
        place.x = start + offset


def _shift_into_view(rows: Sequence[Sequence[Place]]) -> None:
    left = min((place.x - place.width / 2 for row in rows for place in row), default=0)
    top = float(GAP)
    for row in rows:
        floor = top + max(place.height for place in row)
        for place in row:
            place.x += GAP - left
            place.top, place.floor = top, floor
        top = floor + ROW_GAP
