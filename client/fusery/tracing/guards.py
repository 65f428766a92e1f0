"""Guards: what a trace read from outside, kept as straight-line Python that reads it again.

A later call may use the same compiled program if every condition still holds. Generating the
checks as code makes that call cost a microsecond or two, however deep its arguments nest.
"""

import enum
import keyword
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import dataclass, replace
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from fusery.graph.spec import Spec
from fusery.trees import Setting, Tree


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


def _same(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    return repr(a) == repr(b) if isinstance(a, float | complex) else bool(a == b)


def _same_code(a: Any, b: FunctionType) -> bool:
    return type(a) is FunctionType and a.__code__ is b.__code__ and a.__globals__ is b.__globals__


def _state_of(value: Any) -> list[Any]:
    """What an object or a view of a dict holds, one level deep."""
    if isinstance(value, KeysView | ValuesView):
        return list(value)
    if isinstance(value, ItemsView):
        return [part for item in value for part in item]
    held = value if isinstance(value, MappingProxyType) else vars(value)
    return [*held.keys(), *held.values()]


def _same_state(value: Any, state: list[Any]) -> bool:
    now = _state_of(value)
    return len(now) == len(state) and all(
        a is b or (isinstance(a, int | float | str) and _same(a, b)) for a, b in zip(now, state)
    )


def _fits(array: Any, spec: Spec) -> bool:
    if type(array) is not np.ndarray or array.shape != spec.shape:
        return False
    return bool(array.dtype == spec.dtype or array.dtype.newbyteorder() == spec.dtype)


class Guards:
    """Users' values reach the generated code as constants, never as text."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"same": _same, "same_code": _same_code, "fits": _fits}

    def constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def fixed(self, value: Any, name: str = "") -> Provenance:
        """A source that is the same object on every call."""
        return Provenance(self.constant(value), name)

    def read(self, expression: str) -> str:
        variable = f"v{len(self._lines)}"
        self._lines.append(f"{variable} = {expression}")
        return variable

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
        if source.variable not in self._constants or condition != "{0} is {1}":
            text = condition.format(source.variable, *map(self.constant, values))
            self._lines.append(f"if not ({text}): return NotImplemented")

    def require_same(self, source: Provenance, value: Any) -> None:
        self.require("{0} is {1} or same({0}, {1})", source, value)

    def require_same_state(self, source: Provenance, value: Any) -> None:
        self.require("{1}({0}, {2})", source, _same_state, _state_of(value))

    def require_type(self, source: Provenance, value: Any) -> None:
        self.require("type({0}) is {1}", source, type(value))

    def require_alias(self, source: Provenance, other: Provenance) -> None:
        self.require(f"{{0}} is {other.variable}", source)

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
        arrays = ", ".join(source.variable for source, _ in inputs)
        fit = [f"fits({source.variable}, {self.constant(spec)})" for source, spec in inputs]
        code = [
            "def call(args, kwargs):",
            "    try:",
            *(f"        {line}" for line in self._lines),
            "    except (AttributeError, LookupError, TypeError, ValueError):",
            "        return NotImplemented",
            f"    result = fast({arrays})",
            "    if result is NotImplemented:",
            *(f"        if not {condition}: return NotImplemented" for condition in fit),
            f"        result = flat({arrays})",
            f"    return {results}",
            "def nest(result):",
            f"    return {results}",
        ]
        scope = {**self._constants, "fast": fast, "flat": flat}
        exec(compile("\n".join(code), f"{__file__} (generated)", "exec"), scope)
        return scope["call"], scope["nest"]
