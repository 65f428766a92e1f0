"""The one door through which all MLIR is written: typed SSA values and nested regions, as text."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

from fusery.sizes import Dim, OpenSize, bounds, maximum
from fusery.sizes.expressions import Applied
from fusery_compiler.ir.estimates import Extent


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


def shaped(kind: str, sizes: Sequence[int], element: str) -> str:
    """A tensor, memref or vector type."""
    return f"{kind}<{''.join(f'{static(size)}x' for size in sizes)}{element}>"


def static(size: int) -> str:
    return "?" if isinstance(size, OpenSize) else str(size)


class Emitter:
    """Writes the body of one module."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._ids = itertools.count()
        self.dims: dict[Dim, Value] = {}  # the `index` of each that is in scope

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
        """An open size is constant too, within a call."""
        if isinstance(literal, OpenSize):
            size = self._size(literal)
            return size if type == "index" else self.convert("arith.index_cast", size, type)
        return self.value(f"arith.constant {literal} : {type}", type)

    def _size(self, size: OpenSize) -> Value:
        match size:
            case Dim():
                return self.dims[size]
            case Applied(fn="//", a=a, b=b):
                # Only what is not negative is divided, which is quickest, and rounds down.
                divisor = maximum(b, 1)
                turns = max(-(bounds(a)[0] // bounds(divisor)[0]), 0)
                operands = self.constant(a + turns * divisor), self.constant(divisor)
                return self.op(
                    "arith.addi", self.op("arith.divui", *operands), self.constant(-turns)
                )
            case Applied(fn=fn, a=a, b=b):
                return self.op(f"arith.{fn}si", self.constant(a), self.constant(b))
        products = [
            reduce(partial(self.op, "arith.muli"), map(self.constant, (*factors, count)))
            for factors, count in size.terms.items()
        ]
        return reduce(partial(self.op, "arith.addi"), products)

    @contextmanager
    def extent(self, value: Value, most: int) -> Iterator[Dim]:
        """An index from 1 to `most` as a size, within a block."""
        dim = Extent(f"extent{len(self.dims)}", most)
        self.dims[dim] = value
        yield dim
        del self.dims[dim]

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Write before all that has been written, and outside its regions."""
        later, depth, self._lines, self._depth = self._lines, self._depth, [], 0
        yield
        self._lines, self._depth = self._lines + later, depth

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
