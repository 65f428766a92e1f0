"""Programs as a scientist writes them, beside NumPy, Numba and JAX: python -m benchmarks.science

Fusery and Numba take each as it is. JAX takes the rewrite of the same name in `on_jax.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Arguments = Callable[[np.random.Generator], tuple[Any, ...]]


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]  # which may write to its arguments
    arguments: Arguments


PROGRAMS: dict[str, Program] = {}


def program(arguments: Arguments) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        PROGRAMS[function.__name__] = Program(function, arguments)
        return function

    return enter
