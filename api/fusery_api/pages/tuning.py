"""A tuning run as a plot for each kernel: its candidates in order, and the best so far."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fusery.documents import Data

MOST_EVENTS = 20_000
_TICKS = 4
_HIGHEST = 1e100


class Dot(NamedTuple):
    x: float  # from the left, and from the top, as shares of the plot
    y: float | None  # None for a candidate that failed
    trial: Data


@dataclass
class Search:
    kernel: str
    label: str
    trials: list[Data] = field(default_factory=list)
    best: Data | None = None  # the confirmed winner
    ended: bool = False

    @cached_property
    def ranked(self) -> list[Data]:
        good = [trial for trial in self.trials if trial["status"] == "ok"]
        return sorted(good, key=lambda trial: trial["score"])

    @cached_property
    def ticks(self) -> list[float]:
        """Round scores from the lowest up. One that is far off the scale is drawn at its top."""
        scores = [trial["score"] for trial in self.ranked] or [1]
        low, high = min(0, scores[0]), min(scores[-1], 3 * abs(scores[len(scores) // 2]))
        rough = (high - low) / _TICKS or 1
        unit = 10 ** math.floor(math.log10(rough))
        step = next(size * unit for size in (1, 2, 2.5, 5, 10) if size * unit >= rough)
        return [n * step for n in range(math.floor(low / step), math.floor(high / step) + 2)]

    def height(self, score: float) -> float:
        return max(0, (self.ticks[-1] - score) / (self.ticks[-1] - self.ticks[0]))

    @cached_property
    def dots(self) -> list[Dot]:
        return [
            Dot(
                (number + 0.5) / len(self.trials),
                self.height(trial["score"]) if trial["status"] == "ok" else None,
                trial,
            )
            for number, trial in enumerate(self.trials)
        ]

    @property
    def frontier(self) -> list[tuple[float, float]]:
        """For each measured candidate, the height of the best up to there."""
        measured = [(dot.x, dot.y) for dot in self.dots if dot.y is not None]
        lowest = itertools.accumulate((y for _, y in measured), max)
        return [(x, y) for (x, _), y in zip(measured, lowest)]


def searches(events: Sequence[Data]) -> list[Search]:
    """A client can add to the stream, so an event of any other shape is passed over."""
    found: dict[str, Search] = {}
    for event in events:
        match event:
            case {"type": "search_start", "kernels": list(kernels)}:
                found = found or {k["kernel"]: Search(k["kernel"], k["label"]) for k in kernels}
            case {"type": "candidate_stop", "kernel": str(kernel)} if kernel in found:
                found[kernel].trials += filter(_is_trial, [event])
            case {"type": "kernel_stop", "kernel": str(kernel), "best": best} if kernel in found:
                found[kernel].best, found[kernel].ended = best, True
    return [search for search in found.values() if search.trials]


def _is_trial(event: Data) -> bool:
    match event:
        case {"choices": dict(), "status": "ok", "score": int(score) | float(score)}:
            return abs(score) < _HIGHEST
        case {"choices": dict(), "status": status}:
            return bool(status != "ok")
    return False
