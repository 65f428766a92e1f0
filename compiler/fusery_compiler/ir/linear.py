"""The scalars of a procedure: registers, literals, and sums of int64 registers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fusery.graph.spec import BOOL, INT64, DType


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """One statement gives it its value."""

    number: int  # larger for one that was made later
    dtype: DType


@dataclass(frozen=True, slots=True)
class Immediate:
    dtype: DType
    data: bytes


@dataclass(frozen=True, slots=True)
class Linear:
    """`constant + sum(register * factor)`. In a running procedure it wraps around."""

    terms: tuple[tuple[Register, int], ...] = ()  # in the order of their numbers
    constant: int = 0

    @staticmethod
    def of(x: "Linear | Register | int") -> "Linear":
        if isinstance(x, Linear):
            return x
        return Linear(((x, 1),)) if isinstance(x, Register) else Linear((), x)

    @staticmethod
    def total(parts: Iterable[tuple["Linear", int]]) -> "Linear":
        """The sum of each part times its factor."""
        factors: dict[Register, int] = {}
        constant = 0
        for part, times in parts:
            constant += part.constant * times
            for register, factor in part.terms:
                factors[register] = factors.get(register, 0) + factor * times
        kept = [term for term in factors.items() if term[1]]
        return Linear(tuple(sorted(kept, key=lambda term: term[0].number)), constant)

    @property
    def dtype(self) -> DType:
        return INT64

    @property
    def known(self) -> int | None:
        return None if self.terms else self.constant

    def factor(self, register: Register) -> int:
        return next((factor for x, factor in self.terms if x is register), 0)

    def at(self, values: Mapping[Register, "Linear"]) -> "Linear":
        if not any(x in values for x, _ in self.terms):
            return self
        parts = [(values.get(x) or Linear.of(x), factor) for x, factor in self.terms]
        return Linear.total(parts) + self.constant

    def __add__(self, other: "Linear | int") -> "Linear":
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        return Linear.total([(self, 1), (other, 1)])

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    def __mul__(self, times: int) -> "Linear":
        terms = tuple((x, factor * times) for x, factor in self.terms if times)
        return Linear(terms, self.constant * times)


Scalar: TypeAlias = Linear | Register | Immediate  # an int64 is always a Linear


def scalar_of(register: Register) -> Scalar:
    return Linear.of(register) if register.dtype == INT64 else register


def as_linear(x: Scalar) -> Linear:
    assert isinstance(x, Linear), "only an int64 is a sum"
    return x


def literal(value: Any, dtype: DType) -> Scalar:
    array = np.asarray(value, dtype)
    return Linear((), int(array)) if dtype == INT64 else Immediate(dtype, array.tobytes())


def value_of(x: Scalar) -> Any:
    """As a NumPy scalar, or None if it is known only at run time."""
    if isinstance(x, Immediate):
        return np.frombuffer(x.data, x.dtype)[0]
    return np.int64(x.constant) if isinstance(x, Linear) and not x.terms else None


def registers_in(scalars: Iterable[Scalar]) -> list[Register]:
    found: list[Register] = []
    for x in scalars:
        if isinstance(x, Linear):
            found += [register for register, _ in x.terms]
        elif isinstance(x, Register):
            found.append(x)
    return found


ZERO, ONE = Linear(), Linear((), 1)
TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)
