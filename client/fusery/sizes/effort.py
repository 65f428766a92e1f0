"""A cap on the work that arithmetic on sizes may take, for graphs that others have written."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Allowance:
    steps: int
    refusal: Exception


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def limited(steps: int, refusal: Exception) -> Iterator[None]:
    token = _allowance.set(_Allowance(steps, refusal))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend(steps: int) -> None:
    if allowance := _allowance.get():
        allowance.steps -= steps
        if allowance.steps < 0:
            raise allowance.refusal
