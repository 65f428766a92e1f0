"""What runs inside an engine's process: it holds the model in one format, and times it."""

import time

import numpy as np

from benchmarks import stopwatch
from benchmarks.decoder import engine

_ways = []


def prepare(name: str, model: str, format: str, every: bool) -> tuple[int, int]:
    """How many ways the engine has, and the bytes of its weights."""
    _ways[:] = engine(name).load(model, format, every)
    return len(_ways), engine(name).weight_bytes(model, format, every)


def scores(way: int, ids: np.ndarray) -> np.ndarray:
    result = np.array(_ways[way](ids, 0))
    stopwatch.wait_until_quiet()
    return result


def rate(way: int, ids: np.ndarray, at: int, each: int, realtime: bool) -> float:
    """Tokens a second for those from `at` on, in calls of `each`."""
    step = _ways[way]
    with stopwatch.priority(realtime):
        step(ids[at : at + 1], at)  # wakes the threads
        start = time.perf_counter()
        for place in range(at, len(ids), each):
            step(ids[place : place + each], place)
        seconds = time.perf_counter() - start
    stopwatch.wait_until_quiet()
    return (len(ids) - at) / seconds
