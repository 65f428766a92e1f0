"""Each engine's ways to run a program, and their race."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from benchmarks.contest import Contest, Row, Settings, disagreement
from benchmarks.engines import FUSERY, Engines
from benchmarks.science import PROGRAMS, algebra, discrete, dynamics, fields  # noqa: F401
from benchmarks.stopwatch import Way

SETTINGS = Settings(rounds=5, round_seconds=0.05, compile_seconds=120)
TOLERANCE = 1e-8

Function = Callable[..., Any]
Fresh = Callable[[], list[Any]]  # gives arguments that no call has written to


def on_fusery(function: Function, fresh: Fresh) -> list[Function]:
    import fusery as fy

    return [fy.jit(function)]


def on_numba(function: Function, fresh: Fresh) -> list[Function]:
    """With its own threads for whole-array expressions, and without."""
    import numba

    warnings.simplefilter("ignore", numba.NumbaWarning)
    found = []
    for parallel in (False, True):
        with suppress(numba.NumbaError, AssertionError):  # its threads cannot broadcast
            twin = FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__
            )
            twin.__qualname__ += f"_{parallel}"  # its cache goes by the name, and not by options
            compiled = numba.njit(twin, parallel=parallel, cache=True)
            compiled(*fresh())
            found.append(compiled)
    return found


def on_jax(function: Function, fresh: Fresh) -> list[Function]:
    import jax

    from benchmarks.science import on_jax

    if not hasattr(on_jax, function.__name__):
        return []
    numbers = [i for i, x in enumerate(fresh()) if not isinstance(x, np.ndarray)]
    compiled = jax.jit(getattr(on_jax, function.__name__), static_argnums=numbers)
    return [lambda *arguments: np.asarray(compiled(*arguments))]


ENGINES: dict[str, Callable[[Function, Fresh], list[Function]]] = {
    "numpy": lambda function, fresh: [function],
    "numba": on_numba,
    "jax": on_jax,
    FUSERY: on_fusery,
}


def prepare(engine: str, name: str) -> list[Way]:
    arguments = PROGRAMS[name].arguments(np.random.default_rng(0))

    def fresh() -> list[Any]:
        return [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]

    def result(call: Function) -> np.ndarray:
        return np.asarray(call(*fresh()))

    calls = ENGINES[engine](PROGRAMS[name].function, fresh)
    return [Way(call, partial(result, call), fresh) for call in calls]


def rows(
    names: Sequence[str], engines: Engines, settings: Settings, without: Collection[str] = ()
) -> Iterator[Row]:
    for name in names:
        contest = Contest(name, engines.of(x for x in ENGINES if x not in without), settings)
        contest.prepare(f"{__name__}:prepare", name, first_call=True)
        contest.check(partial(disagreement, tolerance=TOLERANCE))
        yield contest.run()
