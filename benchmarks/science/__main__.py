"""Time scientists' programs, unedited, beside NumPy, Numba and JAX.

Engines take turns, each in a process of its own. A time is the median of the rounds, for the
engine's fastest way. Fusery's first call includes its compile, unless a cache holds the build.
The exit status is 1 if Fusery fails or disagrees.
"""

import argparse
import fnmatch
import os
import statistics
import sys
from contextlib import ExitStack

import numpy as np

from benchmarks.engines import cores
from benchmarks.processes import Failure, Process
from benchmarks.report import milliseconds, processor
from benchmarks.science import session

HOPELESS = 0.2  # seconds of plain NumPy, beyond which one run is enough


def agree(result: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = 1e-8 * np.abs(expected).max() if expected.dtype.kind in "fc" else 0
    return result.shape == expected.shape and bool(np.abs(result - expected).max() <= tolerance)


def race(name: str, engines: dict[str, Process], options: argparse.Namespace) -> dict[str, float]:
    """Each engine's seconds, and those of Fusery's first call."""
    firsts = {
        engine: process.call(f"{session.__name__}:prepare", engine, name, seconds=120)
        for engine, process in engines.items()
    }
    [(expected, plain)] = firsts["NumPy"]
    ways = [(engine, way) for engine in firsts for way in range(len(firsts[engine]))]
    if wrong := [engine for engine, way in ways if not agree(firsts[engine][way][0], expected)]:
        raise Failure(f"{wrong[0]} disagrees with NumPy")
    times = {way: [] for way in ways if way[0] != "NumPy" or plain < HOPELESS}
    for _ in range(options.rounds):
        for (engine, way), each in times.items():
            timer = f"{session.__name__}:time_round"
            each.append(engines[engine].call(timer, way, 0.05, options.realtime))
    best = {"NumPy": plain}
    if "Fusery" in firsts:
        [(_, best["first"])] = firsts["Fusery"]
    for (engine, _), each in times.items():
        best[engine] = min(best.get(engine, np.inf), statistics.median(each))
    return best


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.science", description=__doc__)
    parser.add_argument("programs", nargs="*", default=["*"], help=", ".join(session.PROGRAMS))
    parser.add_argument("--without", nargs="+", default=[], choices=["Fusery", "Numba", "JAX"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--realtime", action="store_true", help="time at real-time priority")
    options = parser.parse_args()
    os.environ.pop("FUSERY_THREADS", None)
    names = [n for n in session.PROGRAMS if any(fnmatch.fnmatch(n, x) for x in options.programs)]
    print(f"{cores()} cores of {processor()}. Milliseconds.\n")
    print("| Program | Speed-up |", " | ".join(session.ENGINES), "| First call, s |")
    print("|---|" + "---:|" * (len(session.ENGINES) + 2))
    speedups = []
    with ExitStack() as stack:
        chosen = [engine for engine in session.ENGINES if engine not in options.without]
        engines = {engine: stack.enter_context(Process()) for engine in chosen}
        for name in names:
            try:
                best = race(name, engines, options)
            except Failure as failure:
                print(f"| {name} | {failure} |", flush=True)
                continue
            ours, first = best.get("Fusery", np.nan), best.pop("first", np.nan)
            speedups.append(min(best[each] for each in best if each != "Fusery") / ours)
            cells = [milliseconds(best[each]) if each in best else "" for each in session.ENGINES]
            row = [name, f"{speedups[-1]:.2f}×", *cells, f"{first:.1f}"]
            print("|", " | ".join(row), "|", flush=True)
    if speedups:
        mean, least = statistics.geometric_mean(speedups), min(speedups)
        print(
            f"\nGeometric mean {mean:.2f}× over {len(speedups)} of {len(names)}; least {least:.2f}×"
        )
    return int(len(speedups) < len(names))


if __name__ == "__main__":
    sys.exit(main())
