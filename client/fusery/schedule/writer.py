"""The text of the script that the DSL is writing, with each op located at the user's line."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from fusery.errors import ArgumentError

HANDLE = "!transform.any_op"
INTEGER = "!transform.param<i64>"

_current: ContextVar["Writer"] = ContextVar("schedule_writer")


@dataclass(frozen=True)
class Value:
    """An SSA value of the script."""

    name: str
    type: str

    def __str__(self) -> str:
        return self.name


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._ids = itertools.count()

    @staticmethod
    def current() -> "Writer":
        try:
            return _current.get()
        except LookupError:
            raise ArgumentError(
                "no schedule is being defined", hint="call this within a function under @define"
            ) from None

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def fresh(self, type: str) -> Value:
        return Value(f"%v{next(self._ids)}", type)

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def op(self, text: str, results: Sequence[str] = ()) -> list[Value]:
        values = [self.fresh(type) for type in results]
        self.line(f"{assigning(values)}{text} {location()}")
        return values

    def typed_op(
        self, text: str, operands: Sequence[Value], results: Sequence[str] = ()
    ) -> list[Value]:
        """An op whose syntax ends with its function type."""
        returned = results[0] if len(results) == 1 else f"({names(results)})"
        return self.op(f"{text} : ({types(operands)}) -> {returned}", results)

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def region(self, header: str, footer: str = "") -> Iterator[None]:
        self.line(f"{header} {{")
        with self.indented():
            yield
        self.line(" ".join(filter(None, ("}", footer, location()))))


def names(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))


def types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def assigning(values: Sequence[Value]) -> str:
    return f"{names(values)} = " if values else ""


def yielding(values: Sequence[Value], op: str = "transform.yield") -> str:
    return f"{op} {names(values)} : {types(values)}" if values else op


def quoted(text: str) -> str:
    plain = bytes(range(32, 127)).translate(None, b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:02X}" for b in text.encode()) + '"'


def literal(value: object) -> str:
    """A Python value as an attribute."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float):
        return f"{value:.17e}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if hasattr(value, "__index__"):
        return str(value.__index__())
    raise ArgumentError(f"{value!r} cannot stand in a schedule", hint="use numbers or strings")


def location() -> str:
    """The innermost line that is not ours."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("fusery.", "contextlib")):
        frame = frame.f_back
    if frame is None:
        return "loc(unknown)"
    return f"loc({quoted(Path(frame.f_code.co_filename).name)}:{frame.f_lineno}:1)"
