"""What tuning gains on awkward shapes: python -m benchmarks.tuning [NAME ...] [--budget 60]

Each program is tuned from empty records. Its default and tuned builds then race as whole calls,
beside a second copy of the default, whose distance from the first is the noise.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import fusery as fy
from benchmarks.stopwatch import priority

ROUNDS, TURN_S = 31, 0.01
LEAST_NOISE = 0.03


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


PROGRAMS: dict[str, tuple[Callable[..., np.ndarray], list[tuple[int, ...]]]] = {
    "odd_matmul": (np.matmul, [(197, 771), (771, 333)]),
    "tall_matmul": (np.matmul, [(5003, 37), (37, 23)]),
    "flat_matmul": (np.matmul, [(7, 1021), (1021, 1999)]),
    "short_softmax": (softmax, [(20011, 13)]),
    "column_variance": (lambda x: x.var(axis=0), [(1531, 517)]),
    "transpose_add": (lambda a, b: a.T + b, [(1009, 757), (757, 1009)]),
}


def race(calls: Sequence[Callable[[], object]], realtime: bool) -> list[list[float]]:
    """Each call's median time in each round."""
    rounds: list[list[float]] = [[] for _ in calls]
    with priority(realtime):
        for _ in range(ROUNDS):
            for call, own in zip(calls, rounds):
                times, end = [], time.perf_counter() + TURN_S
                while (start := time.perf_counter()) < end:
                    call()
                    times.append(time.perf_counter() - start)
                own.append(statistics.median(times))
    return rounds


def measure(name: str, budget_s: float, realtime: bool) -> bool:
    """Print one row, and say whether the tuned build is at least as fast, within the noise."""
    function, shapes = PROGRAMS[name]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    graph = fy.trace(function, *inputs)
    with tempfile.TemporaryDirectory() as cache:
        client = fy.Client(cache_dir=cache)
        result = client.tune(graph, budget_s)
        runs = [client.compile(graph, schedule=s).load() for s in (None, result.schedule, None)]
    np.testing.assert_allclose(runs[1](*inputs), function(*inputs), rtol=1e-3, atol=1e-3)
    default, tuned, twin = race([partial(run, *inputs) for run in runs], realtime)
    gain = statistics.median(a / b for a, b in zip(default, tuned))
    noise = statistics.median(abs(a / b - 1) for a, b in zip(default, twin))
    changes = [
        f"{choice} {each.default[choice]} → {value}"
        for each in result.kernels
        for choice, value in each.choices.items()
        if value != each.default[choice]
    ]
    times = [f"{statistics.median(each) * 1e6:.0f}" for each in (default, tuned)]
    cells = (
        name,
        *times,
        f"{gain:.2f}×",
        f"{noise:.1%}",
        str(len(result.trials)),
        ", ".join(changes),
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return gain >= 1 - max(noise, LEAST_NOISE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--budget", type=float, default=60, help="seconds for each program")
    parser.add_argument("--realtime", action="store_true", help="race ahead of other processes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - PROGRAMS.keys():
        parser.error(f"no program {min(unknown)}")
    print("| Program | Default, µs | Tuned, µs | Gain | Noise | Candidates | Changes |")
    print("|---|---|---|---|---|---|---|")
    names = arguments.names or list(PROGRAMS)
    if slower := [x for x in names if not measure(x, arguments.budget, arguments.realtime)]:
        sys.exit(f"tuning made these slower: {', '.join(slower)}")


if __name__ == "__main__":
    main()
