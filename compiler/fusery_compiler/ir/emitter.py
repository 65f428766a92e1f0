"""The one door through which all MLIR is written: typed SSA values and nested regions, as text."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Value:
    name: str
    type: str

    def __str__(self) -> str:
        return self.name


def names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def typed(values: Sequence[Value]) -> str:
    """`%a, %b : f32, f32`, as operands are listed."""
    return f"{names(values)} : {types(values)}" if values else ""


def declared(values: Sequence[Value]) -> str:
    """`%a: f32, %b: f32`, as arguments are declared."""
    return ", ".join(f"{value}: {value.type}" for value in values)


class Emitter:
    """Writes the body of one module."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._ids = itertools.count()

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def fresh(self, type: str) -> Value:
        """A new name, for a block argument or for the result of an op with regions."""
        return Value(f"%v{next(self._ids)}", type)

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def value(self, text: str, type: str) -> Value:
        """An op with one result, in its own syntax."""
        result = self.fresh(type)
        self.line(f"{result} = {text}")
        return result

    def op(self, name: str, *operands: Value) -> Value:
        """An op written `name %a, %b : type` whose result has its last operand's type."""
        return self.value(f"{name} {names(operands)} : {operands[-1].type}", operands[-1].type)

    def convert(self, name: str, operand: Value, type: str) -> Value:
        return self.value(f"{name} {operand} : {operand.type} to {type}", type)

    def constant(self, literal: object, type: str = "index") -> Value:
        return self.value(f"arith.constant {literal} : {type}", type)

    @contextmanager
    def region(
        self, header: str, results: Sequence[Value] = (), footer: str = ""
    ) -> Iterator[None]:
        self.line(f"{names(results)} = {header} {{" if results else f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(f"}} {footer}".rstrip())

    @contextmanager
    def loop(self, begin: Value | int, end: Value | int, step: int = 1) -> Iterator[Value]:
        """An `scf.for` over indices that carries nothing."""
        low, high, by = (
            x if isinstance(x, Value) else self.constant(x) for x in (begin, end, step)
        )
        index = self.fresh("index")
        with self.region(f"scf.for {index} = {low} to {high} step {by}"):
            yield index
