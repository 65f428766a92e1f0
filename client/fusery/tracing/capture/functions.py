"""Copies of the user's functions, in which every outside name means its stand-in."""

import builtins
import dis
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from fusery.tracing import effects, ownership
from fusery.tracing.capture.questions import Questions
from fusery.tracing.capture.rebinder import MISSING, Rebinder
from fusery.tracing.capture.rewriting import rewritten
from fusery.tracing.capture.wrappers import Wrapper
from fusery.tracing.effects import module_of
from fusery.tracing.flow.source import has_loop
from fusery.tracing.guards import Provenance

_BUILT_IN = frozenset(name for name, x in vars(builtins).items() if module_of(x) == "builtins")


class Namespace(ownership.CopiedGlobals):
    """A module's globals and builtins, rebound as they are read. Writes stay in here."""

    def __init__(self, real: dict[str, Any], rebinder: Rebinder) -> None:
        super().__init__(__builtins__=self, __name__=real.get("__name__"), __import__=self._import)
        self["__build_class__"] = builtins.__build_class__
        self.real, self.rebinder = real, rebinder
        self.source = rebinder.guards.fixed(real)
        self.read: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        if name not in self.read:
            self.read[name] = self._fetch(name)
        return self.read[name]

    def _fetch(self, name: str) -> Any:
        rebinder, guards, shared = self.rebinder, self.rebinder.guards, vars(builtins)
        if self._is_global(name):
            return rebinder.rebind(self.real[name], guards.item(self.source, name))
        if name in _BUILT_IN:
            return rebinder.from_library(shared[name], name)
        if name not in shared:
            guards.require("{1} not in {0}", guards.fixed(shared), name)
        return rebinder.rebind(shared[name], guards.item(guards.fixed(shared), name))

    def __iter__(self) -> Iterator[str]:
        self.rebinder.guards.require_names(self.source, self.real)
        return iter({**dict.fromkeys(self.real), **dict.fromkeys(dict.keys(self))})

    keys, values, items = Mapping.keys, Mapping.values, Mapping.items  # type: ignore[assignment]

    def __contains__(self, name: object) -> bool:
        if name in self.real:
            self.rebinder.guards.require("{1} in {0}", self.source, name)
        return super().__contains__(name) or self._is_global(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _is_global(self, name: object) -> bool:
        if name not in self.real:
            self.rebinder.guards.require("{1} not in {0}", self.source, name)
        return name in self.real

    def _import(self, name: str, _: Any = None, *rest: Any, **named: Any) -> Any:
        module = builtins.__import__(name, self.real, *rest, **named)
        return self.rebinder.rebind(module, self.rebinder.guards.fixed(module, name))


class Module(Wrapper):
    """A module whose attributes are rebound. Of a library's, only numbers and text are checked."""

    def __init__(
        self, real: ModuleType, rebinder: Rebinder, scope: Callable[[], Namespace]
    ) -> None:
        super().__init__(real)
        object.__setattr__(self, "_context", (rebinder, scope))

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self._context[1]()

    def __dir__(self) -> list[str]:
        return list(vars(self))

    def __getattr__(self, name: str) -> Any:
        real, rebinder = self.__wrapped__, self._context[0]
        guards, source = rebinder.guards, rebinder.guards.fixed(real, real.__name__)
        is_users = ownership.is_users_module(real.__name__, rebinder.own_packages)
        value = getattr(real, name, MISSING)
        if value is MISSING:
            if is_users:
                guards.require("not hasattr({0}, {1})", source, name)
            return getattr(real, name)
        if is_users:
            value = rebinder.rebind(value, guards.attribute(source, name))
        else:
            if isinstance(value, int | float | str) and real.__name__ not in ("numpy", "math"):
                guards.require_same(guards.attribute(source, name), value)
            value = rebinder.from_library(value, f"{real.__name__}.{name}")
        object.__setattr__(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._context[0].session.report(effects.write(f"{self.__wrapped__.__name__}.{name}"))
        object.__setattr__(self, name, value)


class Functions:
    """Makes the copies, and afterwards finds the writes to names that Python does not announce."""

    def __init__(self, rebinder: Rebinder, questions: Questions) -> None:
        self._rebinder, self._guards, self._questions = rebinder, rebinder.guards, questions
        self._namespaces: dict[int, Namespace] = {}
        self._codes: list[CodeType] = []
        self._reported: set[tuple[str, str]] = set()
        self._cells: list[tuple[str, CellType, Any, CodeType]] = []
        self._attributes: list[tuple[FunctionType, dict[str, Any]]] = []

    def namespace(self, real: dict[str, Any]) -> Namespace:
        if id(real) not in self._namespaces:
            self._namespaces[id(real)] = Namespace(real, self._rebinder)
        return self._namespaces[id(real)]

    def copy(self, real: FunctionType, source: Provenance) -> FunctionType:
        cells = tuple(CellType() for _ in real.__closure__ or ())
        code = rewritten(real.__code__, self._questions)
        copy = _like(real, code, self.namespace(real.__globals__), cells)
        self._rebinder.remember(real, source, copy)  # before its closure, which may hold itself
        self._codes.append(real.__code__)
        self._rebinder.session.has_loops |= has_loop(real.__code__)
        # What a function captures is not an argument, even if the function itself is one.
        inside = Provenance(source.variable, "")
        for index, (name, cell) in enumerate(zip(real.__code__.co_freevars, cells)):
            if (value := _contents(real, index)) is not MISSING:
                variable = self._guards.read(
                    f"{source.variable}.__closure__[{index}].cell_contents"
                )
                cell.cell_contents = self._rebinder.rebind(value, inside.part(variable, name))
                self._cells.append((name, cell, cell.cell_contents, real.__code__))
        inside = replace(inside, name=real.__name__)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(real, name):
                place = self._guards.attribute(inside, name)
                setattr(copy, name, self._rebinder.rebind(getattr(real, name), place))
        self._rebinder.copy_attributes(real, copy, inside)
        self._attributes.append((copy, dict(vars(copy))))
        return copy

    def rewrap(self, wrapper: Any, source: Provenance) -> FunctionType:
        """A library's decorator, such as np.errstate, around the copy of what it decorates."""
        inner = wrapper.__wrapped__
        copy = self._rebinder.rebind(inner, self._guards.fixed(inner, source.name))
        cells = [
            CellType(copy) if _contents(wrapper, index) is inner else cell
            for index, cell in enumerate(wrapper.__closure__ or ())
        ]
        return _like(wrapper, wrapper.__code__, wrapper.__globals__, tuple(cells))

    def report_writes(self) -> None:
        """Report what has been written since the last time that this was asked."""
        writes: list[tuple[str, str, list[CodeType]]] = []
        for namespace in self._namespaces.values():
            names = [name for name in dict.keys(namespace) if not name.startswith("__")]
            writes += [(name, "GLOBAL", self._codes) for name in names]
        for name, cell, before, code in self._cells:
            if _held(cell) is not before:
                writes.append((name, "DEREF", [code]))
        for function, attributes in self._attributes:
            changed = [k for k, v in vars(function).items() if attributes.get(k, MISSING) is not v]
            writes += [(name, "ATTR", self._codes) for name in changed]
        for name, kind, codes in writes:
            if (name, kind) not in self._reported:
                self._reported.add((name, kind))
                where = _line_that_stores(name, kind, codes)
                self._rebinder.session.report(effects.write(name), where)


def _like(real: FunctionType, code: CodeType, scope: dict[str, Any], cells: Any) -> FunctionType:
    copy = FunctionType(code, scope, real.__name__, real.__defaults__, cells)
    copy.__kwdefaults__, copy.__qualname__ = real.__kwdefaults__, real.__qualname__
    copy.__doc__, copy.__module__ = real.__doc__, real.__module__
    copy.__annotations__ = real.__annotations__
    vars(copy).update(vars(real))
    return copy


def _contents(function: Any, index: int) -> Any:
    return _held(function.__closure__[index])


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _line_that_stores(name: str, kind: str, codes: Iterable[CodeType]) -> str | None:
    """Where some code sets a name whose `kind` is GLOBAL, DEREF or ATTR."""
    pending = list(codes)
    while pending:
        code = pending.pop(0)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for step in dis.get_instructions(code):
            if step.opname in (f"STORE_{kind}", f"DELETE_{kind}") and step.argval == name:
                line = step.positions.lineno if step.positions else code.co_firstlineno
                return f"{os.path.basename(code.co_filename)}:{line}"
    return None
