"""What runs inside an engine's process: it holds one workload at a time, and times it."""

import gc
import os
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

LONG_CALL = 0.1  # seconds, beside which sleeping threads and cold caches are nothing


@dataclass(frozen=True)
class Way:
    """One way in which an engine can run a workload."""

    call: Callable[..., Any]
    result: Callable[[], Any]  # for checking
    arguments: Callable[[], Sequence[Any]] = tuple  # made for each call, which is not timed
    count: int = 1  # of the requests or tokens in a call


held: list[Way] = []


def prepare(function: str, *arguments: Any) -> list[Any]:
    """Hold the ways that "module:function" gives. Gives the result of each."""
    held.clear()
    gc.collect()
    held.extend(pkgutil.resolve_name(function)(*arguments))
    return results()


def results() -> list[Any]:
    found = [way.result() for way in held]
    wait_until_quiet()
    return found


def time_round(number: int, seconds: float, realtime: bool) -> float:
    return time_way(held[number], seconds, realtime)


def time_way(way: Way, seconds: float, realtime: bool) -> float:
    """The median time of a call, a request or a token, over about that many seconds."""
    with priority(realtime):
        times = repeat(
            way.call, seconds / 3, way.arguments
        )  # wakes the threads, and fills the caches
        if times[0] < LONG_CALL:
            times = repeat(way.call, seconds, way.arguments)
    wait_until_quiet()
    return statistics.median(times) / way.count


def repeat(
    call: Callable[..., Any], seconds: float, arguments: Callable[[], Sequence[Any]] = tuple
) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        given = arguments()
        start = time.perf_counter()
        call(*given)
        times.append(time.perf_counter() - start)
    return times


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


def wait_until_quiet() -> None:
    """Thread pools spin for a while after their last job, which would slow the next engine."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
