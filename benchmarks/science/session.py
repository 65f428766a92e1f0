"""What runs inside an engine's process: it holds one program at a time, and times it."""

import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from benchmarks import stopwatch
from benchmarks.science import PROGRAMS, algebra, discrete, dynamics, fields  # noqa: F401

Way = Callable[..., Any]
_ways: list[Way] = []
_arguments: list[Any] = []


def on_fusery(name: str) -> list[Way]:
    import fusery as fy

    return [fy.jit(PROGRAMS[name].function)]


def on_numba(name: str) -> list[Way]:
    """With its own threads for whole-array expressions, and without."""
    import numba

    warnings.simplefilter("ignore", numba.NumbaWarning)
    ways = []
    for parallel in (False, True):
        with suppress(numba.NumbaError, AssertionError):  # its threads cannot broadcast
            way = numba.njit(PROGRAMS[name].function, parallel=parallel, cache=not parallel)
            way(*_fresh())
            ways.append(way)
    return ways


def on_jax(name: str) -> list[Way]:
    import jax

    from benchmarks.science import on_jax

    if not hasattr(on_jax, name):
        return []
    numbers = [i for i, x in enumerate(_arguments) if not isinstance(x, np.ndarray)]
    compiled = jax.jit(getattr(on_jax, name), static_argnums=numbers)
    return [lambda *arguments: np.asarray(compiled(*arguments))]


ENGINES: dict[str, Callable[[str], list[Way]]] = {
    "Fusery": on_fusery,
    "NumPy": lambda name: [PROGRAMS[name].function],
    "Numba": on_numba,
    "JAX": on_jax,
}


def prepare(engine: str, name: str) -> list[tuple[np.ndarray, float]]:
    """For each way, its result, and the seconds that its first call took."""
    _arguments[:] = PROGRAMS[name].arguments(np.random.default_rng(0))
    _ways[:] = ENGINES[engine](name)
    firsts = [_timed(way) for way in _ways]
    stopwatch.wait_until_quiet()
    return [(np.asarray(result), seconds) for result, seconds in firsts]


def time_round(way: int, seconds: float, realtime: bool) -> float:
    times: list[float] = []
    with stopwatch.priority(realtime):
        while sum(times) < seconds:
            times.append(_timed(_ways[way])[1])
    stopwatch.wait_until_quiet()
    return statistics.median(times)


def _fresh() -> list[Any]:
    return [x.copy() if isinstance(x, np.ndarray) else x for x in _arguments]


def _timed(way: Way) -> tuple[Any, float]:
    arguments, start = _fresh(), time.perf_counter()
    return way(*arguments), time.perf_counter() - start
