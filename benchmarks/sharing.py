"""Four processes on the same cores, against one that has them to itself.

Each calls the same workload without a pause. Fusery's time is that between two results of any of
the four, so the speed-up is the share of a lone process's throughput that they keep.
"""

import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import command, stopwatch
from benchmarks.contest import STOPWATCH, Row, Settings
from benchmarks.engines import FUSERY, Engines
from benchmarks.processes import Process
from benchmarks.workloads import WORKLOADS

NAMES = ("matmul_small", "mlp_step", "minilm", "resnet50")  # from microseconds to 30 ms a call
SETTINGS = Settings(rounds=3, round_seconds=0.5)
PROCESSES = 4
LEAD_IN = 0.1  # seconds, in which all get going


def calls_between(start: float, end: float) -> float:
    """A call that lies partly outside counts in part."""
    call, ends = stopwatch.held[0].call, [time.monotonic()]
    while ends[-1] < end:
        call()
        ends.append(time.monotonic())
    before, by_the_end = np.interp([start, end], ends, range(len(ends)))
    return by_the_end - before


def seconds_a_result(processes: Sequence[Process], seconds: float) -> float:
    start = time.monotonic() + LEAD_IN
    question = "benchmarks.sharing:calls_between", start, start + seconds
    with ThreadPoolExecutor(len(processes)) as threads:
        return seconds / sum(threads.map(lambda each: each.call(*question), processes))


def rows(names: Sequence[str], engines: Engines, settings: Settings) -> Iterator[Row]:
    processes = [engines[f"{FUSERY} {number}"] for number in range(PROCESSES)]
    for name in names:
        for each in processes:  # the first compiles for all
            each.call(
                f"{STOPWATCH}:prepare", "benchmarks.engines.ways:prepare", FUSERY, WORKLOADS[name]
            )
        rounds = [
            [
                seconds_a_result(group, settings.round_seconds)
                for group in (processes, processes[:1])
            ]
            for _ in range(settings.rounds)
        ]
        yield Row(name, dict(zip((FUSERY, "alone"), map(statistics.median, zip(*rounds)))))


if __name__ == "__main__":
    parser = command.Parser("benchmarks.sharing", __doc__, NAMES)
    if (options := parser.read()).realtime:
        parser.error("at real-time priority the processes would not take turns")
    sys.exit(command.run(rows, options, SETTINGS))
