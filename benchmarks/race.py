"""One workload on every engine: check that the results agree, then time them in turns."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from benchmarks import limits
from benchmarks.engines import FUSERY
from benchmarks.engines.exports import cache_path
from benchmarks.processes import Failure, Process
from benchmarks.workloads import Function, Workload

TOLERANCE = 1e-4  # of the largest value in the result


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

    @property
    def fastest_peer(self) -> str | None:
        peers = [engine for engine in self.seconds if engine != FUSERY]
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """Fusery's speed over the fastest peer's."""
        if FUSERY not in self.seconds or self.fastest_peer is None:
            return None
        return self.seconds[self.fastest_peer] / self.seconds[FUSERY]


def race(workload: Workload, engines: dict[str, Process], settings: Settings) -> Row:
    row = Row(workload.name)
    saved = cache_path(workload, "npz")
    expected = None
    if settings.saved_peers and saved.exists():
        with np.load(saved) as stored:
            expected, row.seconds = stored["result"], json.loads(str(stored["seconds"]))
        engines = {FUSERY: engines[FUSERY]}

    rounds: dict[tuple[str, int], list[float]] = {}  # by engine, and way of running on it
    for name, process in engines.items():
        try:
            results = process.call(
                "benchmarks.stopwatch:prepare", name, workload, seconds=settings.compile_seconds
            )
        except Failure as failure:
            row.problems[name] = str(failure)
            continue
        for way, result in enumerate(results):
            expected = result if expected is None else expected
            if problem := disagreement(result, expected):
                row.problems[name] = problem
            else:
                rounds[name, way] = []

    _take_turns(rounds, engines, settings, row)
    for (name, _), times in rounds.items():
        row.seconds[name] = min(statistics.median(times), row.seconds.get(name, np.inf))
        row.problems.pop(name, None)
    if expected is not None:
        _find_limit(row, workload, expected.nbytes, settings.realtime)
    if any(name != FUSERY for name, _ in rounds):
        peers = {name: time for name, time in row.seconds.items() if name != FUSERY}
        np.savez(saved, result=expected, seconds=json.dumps(peers))
    return row


def disagreement(result: np.ndarray, expected: np.ndarray) -> str | None:
    if result.shape != expected.shape:
        return f"its result has shape {result.shape}, not {expected.shape}"
    if expected.dtype.kind == "f" and result.dtype != expected.dtype:
        return f"its result is {result.dtype}, not {expected.dtype}"
    error = np.abs(result - expected).max() / np.abs(expected).max()
    return None if error <= TOLERANCE else f"its result is off by {error:.1e} of the largest value"


def geometric_mean(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows if row.speedup)


def _take_turns(
    rounds: dict[tuple[str, int], list[float]],
    engines: dict[str, Process],
    settings: Settings,
    row: Row,
) -> None:
    """Short rounds, one engine after another, so that a noisy spell falls on all of them."""
    for _ in range(settings.rounds):
        best = min((min(times) for times in rounds.values() if times), default=np.inf)
        for (name, way), times in list(rounds.items()):
            if name != FUSERY and len(times) >= 3 and min(times) > 3 * best:
                continue  # too far behind for more rounds to matter
            arguments = way, settings.round_seconds, settings.realtime
            try:
                times.append(engines[name].call("benchmarks.stopwatch:time_round", *arguments))
            except Failure as failure:
                row.problems[name] = str(failure)
                del rounds[name, way]


def _find_limit(row: Row, workload: Workload, bytes_written: int, realtime: bool) -> None:
    bounds = {"arithmetic": workload.flops / limits.peak_flops(realtime)}
    if isinstance(workload, Function):
        bounds["arithmetic"] *= np.dtype(workload.dtype).itemsize / 4
        moved = bytes_written + (workload.bytes_read or sum(x.nbytes for x in workload.inputs()))
        bounds["bandwidth"] = moved / limits.bandwidth(moved, realtime)
    row.limited_by, row.limit_seconds = max(bounds.items(), key=lambda bound: bound[1])
