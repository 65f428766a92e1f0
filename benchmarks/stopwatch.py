"""What runs inside an engine's process: it holds one workload at a time, and times it."""

import gc
import os
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.workloads import Training, Workload

_ways: list[Callable[[], np.ndarray]] = []


def prepare(engine: str, workload: Workload) -> list[np.ndarray]:
    """Compile the workload. Gives the result of each way to run it, for checking."""
    _ways.clear()
    gc.collect()
    functions = pkgutil.resolve_name(f"benchmarks.engines.{ENGINES[engine].prepare}")(workload)
    inputs = workload.inputs() if functions else []
    _ways.extend(partial(function, *inputs) for function in functions)
    if isinstance(workload, Training):  # how the loss falls shows that the update is right
        losses = [np.array([float(way()) for _ in range(4)]) for way in _ways]
        results = [np.append(each[0], 10 * np.diff(each)) for each in losses]
    else:
        results = [np.array(way()) for way in _ways]
    wait_until_quiet()
    return results


def time_round(way: int, seconds: float, realtime: bool) -> float:
    """The median time of a call, over about that many seconds."""
    call = _ways[way]
    with priority(realtime):
        repeat(call, seconds / 3)  # wakes the threads, and fills the caches
        times = repeat(call, seconds)
    wait_until_quiet()
    return statistics.median(times)


@contextmanager
def priority(realtime: bool) -> Iterator[None]:
    """If asked, put every thread of this process ahead of whatever else the machine runs."""
    if not realtime:
        yield
        return
    policy, level = os.sched_getscheduler(0), os.sched_getparam(0)
    _schedule_threads(os.SCHED_FIFO, os.sched_param(10))
    try:
        yield
    finally:
        _schedule_threads(policy, level)


def realtime_is_permitted() -> bool:
    try:
        with priority(realtime=True):
            return True
    except (OSError, AttributeError):
        return False


def _schedule_threads(policy: int, level: "os.sched_param") -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setscheduler(int(thread), policy, level)


def repeat(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def wait_until_quiet() -> None:
    """Thread pools spin for a while after their last job, which would slow the next engine."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
