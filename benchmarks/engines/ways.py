"""An engine's functions for a workload, as the stopwatch takes them."""

import pkgutil
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.stopwatch import Way
from benchmarks.workloads import Training, Workload


def prepare(engine: str, workload: Workload) -> list[Way]:
    functions = pkgutil.resolve_name(f"benchmarks.engines.{ENGINES[engine].prepare}")(workload)
    return ways_of(functions, workload)


def ways_of(functions: list[Callable[..., np.ndarray]], workload: Workload) -> list[Way]:
    def result(call: Callable[[], np.ndarray]) -> np.ndarray:
        if not isinstance(workload, Training):
            return np.array(call())
        losses = np.array([float(call()) for _ in range(4)])
        return np.append(losses[0], 10 * np.diff(losses))  # their fall shows a right update

    inputs = workload.inputs() if functions else []
    calls = [partial(function, *inputs) for function in functions]
    return [Way(call, partial(result, call)) for call in calls]
