"""Guards: what a trace read from outside, kept as straight-line Python that reads it again.

A later call may use the same compiled program if every condition still holds. Generating the
checks as code makes that call cost a microsecond or two, however deep its arguments nest.
"""

import enum
import keyword
import struct
from collections.abc import (
    Callable,
    Collection,
    Iterator,
    Sequence,
)
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from fusery.graph.spec import Array, Spec
from fusery.trees import Setting, Tree

_bits = struct.Struct("2d").pack


class Role(enum.Enum):
    ARGUMENT = enum.auto()
    DONATED = enum.auto()  # an argument whose arrays may be written to
    CAPTURED = enum.auto()


class Numbers(enum.Enum):
    """Which Python numbers are inputs of the program. The rest are compiled in."""

    ALL = enum.auto()
    FLOATS = enum.auto()
    CHANGING = enum.auto()  # floats that have been seen to change between calls
    NONE = enum.auto()


@dataclass(frozen=True)
class Provenance:
    """Where a value was found."""

    variable: str  # holds it in the generated code
    name: str  # for people, such as `model.layers.0.weight`
    role: Role = Role.CAPTURED
    numbers: Numbers = Numbers.CHANGING

    def part(self, variable: str, key: object) -> "Provenance":
        return replace(self, variable=variable, name=f"{self.name}.{key}".lstrip("."))


def same(a: Any, b: Any) -> bool:
    """Whether no code could tell two values apart, as it can 1 and 1.0, or 0.0 and -0.0."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if isinstance(a, float | complex):
        return _bits(a.real, a.imag) == _bits(b.real, b.imag)
    if isinstance(a, range):
        return (a.start, a.stop, a.step) == (b.start, b.stop, b.step)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b)


def _same_code(a: Any, b: FunctionType) -> bool:
    """Whether `a` is another closure of the function that made `b`."""
    if type(a) is not FunctionType or a.__globals__ is not b.__globals__:
        return False
    return (a.__name__, a.__qualname__, a.__doc__) == (b.__name__, b.__qualname__, b.__doc__)


def _fits(array: Any, spec: Spec) -> bool:
    """The program itself judges open sizes."""
    if type(array) is not np.ndarray or array.ndim != len(spec.shape):
        return False
    if array.shape != spec.shape:
        for given, size in zip(array.shape, spec.shape):
            if type(size) is int and given != size:
                return False
    return bool(array.dtype == spec.dtype or array.dtype.newbyteorder() == spec.dtype)


class Guards:
    """Users' values reach the generated code as constants, never as text."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}  # each once, in order
        self._constants: dict[str, Any] = {"same": same, "same_code": _same_code, "fits": _fits}
        self._reads: dict[str, str] = {}
        self._row_major: set[str] = set()
        self._distinct: dict[Any, dict[str, None]] = {}

    def constant(self, value: Any) -> str:
        self._constants[name := f"c{id(value)}"] = value
        return name

    def fixed(self, value: Any, name: str = "") -> Provenance:
        """A source that is the same object on every call."""
        return Provenance(self.constant(value), name)

    def read(self, expression: str) -> str:
        variable = self._reads.setdefault(expression, f"v{len(self._reads)}")
        self._lines[f"{variable} = {expression}"] = None
        return variable

    def unpack(
        self, source: Provenance, count: int, view: Callable[[Any], Any] | None = None
    ) -> list[Provenance]:
        """The items of a value, or of a view of it. A later call must have as many."""
        whole = self.converted(source, view).variable if view else source.variable
        variables = [f"{whole}_{index}" for index in range(count)]
        self._lines[f"[{', '.join(variables)}] = {whole}"] = None
        return [replace(source, variable=variable) for variable in variables]

    def item(self, source: Provenance, key: Any) -> Provenance:
        index = key if type(key) is int else self.constant(key)
        return source.part(self.read(f"{source.variable}[{index}]"), key)

    def attribute(self, source: Provenance, name: str) -> Provenance:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return source.part(self.read(f"{source.variable}.{name}"), name)
        return source.part(self.read(f"getattr({source.variable}, {self.constant(name)})"), name)

    def converted(self, source: Provenance, function: Callable[[Any], Any]) -> Provenance:
        return replace(source, variable=self.read(f"{self.constant(function)}({source.variable})"))

    def require(self, condition: str, source: Provenance, *values: Any) -> None:
        """`condition` names the source's value as {0}, and `values` as {1} and so on."""
        text = condition.format(source.variable, *map(self.constant, values))
        self._lines[f"if not ({text}): return NotImplemented"] = None

    def require_identity(self, source: Provenance, value: Any) -> None:
        if source.variable != self.constant(value):
            self.require("{0} is {1}", source, value)

    def require_same(self, source: Provenance, value: Any) -> None:
        if type(value) in (int, str):
            self.require(
                "{0} is {1} or type({0}) is {2} and {0} == {1}", source, value, type(value)
            )
        elif isinstance(value, np.ndarray):  # which may have been written to since
            self.require("same({0}, {1})", source, value)
        else:
            self.require("{0} is {1} or same({0}, {1})", source, value)

    def require_layout(self, source: Provenance, array: Array) -> None:
        """That of a row-major array is left to `_fit`, which the fast path does not need."""
        if array.flags.c_contiguous:
            self._row_major.add(source.variable)
        else:
            self.require("{0}.strides == {1}", source, array.strides)

    def require_fit(self, source: Provenance, spec: Spec) -> None:
        self._lines[f"if not ({self._fit(source, spec)}): return NotImplemented"] = None

    def _fit(self, source: Provenance, spec: Spec) -> str:
        name = source.variable
        by_rows = f" and {name}.flags.c_contiguous" if name in self._row_major else ""
        return f"fits({name}, {self.constant(spec)}){by_rows}"

    def require_type(self, source: Provenance, value: Any) -> None:
        self.require("type({0}) is {1}", source, type(value))

    def require_names(self, source: Provenance, names: Collection[str]) -> None:
        """The keys of a dict of attributes or of keyword arguments."""
        self.require("[*{0}] == {1}" if names else "not {0}", source, [*names])

    def require_alias(self, source: Provenance, other: Provenance, holds: bool = True) -> None:
        if source.variable != other.variable:
            self.require(f"{{0}} {'is' if holds else 'is not'} {other.variable}", source)

    def require_distinct(self, source: Provenance, group: object) -> None:
        """The values in one group, which compare by identity, stay different objects."""
        self._distinct.setdefault(id(group), {})[source.variable] = None

    def nesting(self, tree: Tree, leaves: Iterator[str]) -> str:
        """An expression that builds a nested value from expressions for its leaves."""
        if tree.kind is None:
            return next(leaves)
        if tree.kind in (type(None), Setting):
            return self.constant(tree.unflatten([]))
        items = [self.nesting(child, leaves) for child in tree.children]
        if tree.kind is dict:
            items = [f"{self.constant(key)}: {item}" for key, item in zip(tree.keys, items)]
        listed = "".join(f"{item}, " for item in items)
        forms: dict[type, str] = {tuple: f"({listed})", list: f"[{listed}]", dict: f"{{{listed}}}"}
        return forms.get(tree.kind) or f"{self.constant(tree.assemble)}({listed})"

    def functions(
        self,
        inputs: Sequence[tuple[Provenance, Spec]],
        results: str,
        fast: Callable[..., Any],
        flat: Callable[..., Any],
    ) -> tuple[Callable[[Any, Any], Any], Callable[[Any], Any]]:
        """`call(args, kwargs)`, which gives NotImplemented if a condition fails, and `nest`.

        `results` is an expression in `result`, the program's flat outputs. `fast` checks the
        types of the inputs natively, so Python looks at them only if it declines.
        """
        for group in self._distinct.values():
            if len(group) > 1:
                self.require(
                    "len({0}) == {1}", Provenance(f"{{{', '.join(group)}}}", ""), len(group)
                )
        arrays = ", ".join(source.variable for source, _ in inputs)
        fit = [self._fit(source, spec) for source, spec in inputs]
        code = [
            "def call(args, kwargs):",
            "    try:",
            *(f"        {line}" for line in self._lines),
            "    except (AttributeError, LookupError, TypeError, ValueError):",
            "        return NotImplemented",
            f"    result = fast({arrays})",
            "    if result is NotImplemented:",
            *(f"        if not ({condition}): return NotImplemented" for condition in fit),
            f"        result = flat({arrays})",
            f"    return {results}",
            "def nest(result):",
            f"    return {results}",
        ]
        scope = {**self._constants, "fast": fast, "flat": flat}
        exec(compile("\n".join(code), f"{__file__} (generated)", "exec"), scope)
        return scope["call"], scope["nest"]
