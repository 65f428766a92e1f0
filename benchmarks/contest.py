"""What every suite does with a workload: prepare the engines, check them, and time them."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.engines import FUSERY, RELEASE, cores
from benchmarks.processes import Failure, Process

TOLERANCE = 1e-4  # of the largest value in the result
STOPWATCH = "benchmarks.stopwatch"

Judge = Callable[[Any, Any], str | None]  # how a result differs from the expected one


@dataclass(frozen=True)
class Settings:
    rounds: int = 9
    round_seconds: float = 0.15
    compile_seconds: float = 600
    realtime: bool = False
    saved_peers: bool = False  # take the peers' times and result from their last run


@dataclass
class Row:
    workload: str
    seconds: dict[str, float] = field(default_factory=dict)  # by engine
    problems: dict[str, str] = field(default_factory=dict)  # why an engine has no time
    limit_seconds: float = 0  # the least in which this machine could do the work
    limited_by: str = ""
    notes: dict[str, str] = field(default_factory=dict)  # further columns of its table

    @property
    def fastest_peer(self) -> str | None:
        return min(filter(is_peer, self.seconds), key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """Fusery's speed over the fastest peer's."""
        return self.over(self.fastest_peer)

    def over(self, engine: str | None) -> float | None:
        if FUSERY not in self.seconds or engine not in self.seconds:
            return None
        return self.seconds[engine] / self.seconds[FUSERY]


def is_peer(engine: str) -> bool:
    return engine not in (FUSERY, RELEASE)


def geometric_mean(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows if row.speedup)


class Contest:
    """An engine that fails is out, with the reason in the row, and the others go on."""

    def __init__(self, name: str, engines: Mapping[str, Process], settings: Settings) -> None:
        self.row, self.engines, self.settings = Row(name), engines, settings
        self.results: dict[tuple[str, int], Any] = {}  # by engine and way, of those still in

    def prepare(self, function: str, *arguments: Any, first_call: bool = False) -> None:
        """Have each engine hold the ways that `function(engine, *arguments)` gives.

        They compile side by side. With `first_call` Fusery goes alone, and its time is noted.
        """

        def prepare(engine: str) -> list[Any]:
            return self.ask(engine, "prepare", function, engine, *arguments) or []

        found = {}
        if first_call and FUSERY in self.engines:
            start, found[FUSERY] = time.perf_counter(), prepare(FUSERY)
            self.row.notes["First call, s"] = f"{time.perf_counter() - start:.1f}"
        with ThreadPoolExecutor(cores()) as threads:
            others = [engine for engine in self.engines if engine not in found]
            found.update(zip(others, threads.map(prepare, others)))
        self.results = {(e, way): x for e in self.engines for way, x in enumerate(found[e])}

    def ask(self, engine: str, function: str, *arguments: Any) -> Any:
        """Call a function of stopwatch.py in an engine's process. Gives None if that fails."""
        patience = self.settings.compile_seconds
        try:
            return self.engines[engine].call(
                f"{STOPWATCH}:{function}", *arguments, seconds=patience
            )
        except Failure as failure:
            self.disqualify(engine, str(failure))
            return None

    def disqualify(self, engine: str, problem: str) -> None:
        self.row.problems[engine] = problem
        self.results = {key: x for key, x in self.results.items() if key[0] != engine}

    def check(self, judge: Judge, expected: Any = None) -> Any:
        """Against the first engine's result, unless one is given. Gives what was expected."""
        for (engine, way), result in list(self.results.items()):
            expected = result if expected is None else expected
            if problem := judge(result, expected):
                self.row.problems[engine] = problem
                del self.results[engine, way]
        return expected

    def run(self) -> Row:
        """Short rounds, one engine after another, so that a noisy spell falls on all of them."""
        rounds: dict[tuple[str, int], list[float]] = {key: [] for key in self.results}
        timing = self.settings.round_seconds, self.settings.realtime
        for _ in range(self.settings.rounds):
            best = min((t for key in rounds if is_peer(key[0]) for t in rounds[key]), default=0)
            for (engine, way), times in rounds.items():
                behind = is_peer(engine) and times and min(times) > best * (1 + 3 / len(times))
                is_in = (engine, way) in self.results and not behind
                if is_in and (seconds := self.ask(engine, "time_round", way, *timing)):
                    times.append(seconds)
        for engine, way in self.results:
            median = statistics.median(rounds[engine, way])
            self.row.seconds[engine] = min(median, self.row.seconds.get(engine, np.inf))
            if engine != FUSERY:  # a peer needs only one way that is right
                self.row.problems.pop(engine, None)
        return self.row


def disagreement(
    result: np.ndarray, expected: np.ndarray, tolerance: float = TOLERANCE
) -> str | None:
    if result.shape != expected.shape:
        return f"its result has shape {result.shape}, not {expected.shape}"
    if expected.dtype.kind not in "fc":
        return None if np.array_equal(result, expected) else "its integers differ"
    if result.dtype != expected.dtype:
        return f"its result is {result.dtype}, not {expected.dtype}"
    error = relative_error(result, expected)
    return None if error <= tolerance else f"its result is off by {error:.1e} of the largest value"


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(result - expected).max() / np.abs(expected).max())
