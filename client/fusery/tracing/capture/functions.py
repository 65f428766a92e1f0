"""Copies of the user's functions, in which every outside name means its stand-in."""

import builtins
import dis
import os
from collections.abc import Iterable
from dataclasses import replace
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from fusery.tracing import effects, ownership
from fusery.tracing.capture.rebinder import Rebinder
from fusery.tracing.guards import Provenance

_MISSING = object()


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
            rebinder = self.rebinder
            if self._is_global(name):
                found = rebinder.rebind(self.real[name], rebinder.guards.item(self.source, name))
            else:
                found = rebinder.from_library(vars(builtins)[name], name)
            self.read[name] = found
        return self.read[name]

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


class Module:
    """A module whose attributes are rebound. Only the user's own are checked on later calls."""

    def __init__(self, real: ModuleType, rebinder: Rebinder) -> None:
        vars(self).update(_real=real, _rebinder=rebinder, __doc__=real.__doc__)

    def __getattr__(self, name: str) -> Any:
        real, rebinder = self._real, self._rebinder
        value = getattr(real, name)
        if ownership.is_users_module(real.__name__, rebinder.own_packages):
            source = rebinder.guards.attribute(rebinder.guards.fixed(real, real.__name__), name)
            vars(self)[name] = rebinder.rebind(value, source)
        else:
            vars(self)[name] = rebinder.from_library(value, f"{real.__name__}.{name}")
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._rebinder.session.report(effects.write(f"{self._real.__name__}.{name}"))
        vars(self)[name] = value


class Functions:
    """Makes the copies, and afterwards finds the writes to names that Python does not announce."""

    def __init__(self, rebinder: Rebinder) -> None:
        self._rebinder, self._guards = rebinder, rebinder.guards
        self._namespaces: dict[int, Namespace] = {}
        self._codes: list[CodeType] = []
        self._reported: set[tuple[str, str]] = set()
        self._cells: list[tuple[str, CellType, Any, CodeType]] = []
        self._attributes: list[tuple[FunctionType, dict[str, Any]]] = []

    def copy(self, real: FunctionType, source: Provenance) -> FunctionType:
        if id(real.__globals__) not in self._namespaces:
            self._namespaces[id(real.__globals__)] = Namespace(real.__globals__, self._rebinder)
        cells = tuple(CellType() for _ in real.__closure__ or ())
        copy = _with_scope(real, self._namespaces[id(real.__globals__)], cells)
        self._rebinder.remember(real, source, copy)  # before its closure, which may hold itself
        self._codes.append(real.__code__)
        # What a function captures is not an argument, even if the function itself is one.
        inside = Provenance(source.variable, "")
        for index, (name, cell) in enumerate(zip(real.__code__.co_freevars, cells)):
            if (value := _contents(real, index)) is not _MISSING:
                variable = self._guards.read(
                    f"{source.variable}.__closure__[{index}].cell_contents"
                )
                cell.cell_contents = self._rebinder.rebind(value, inside.part(variable, name))
                self._cells.append((name, cell, cell.cell_contents, real.__code__))
        inside = replace(inside, name=real.__name__)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(real, name):
                setattr(copy, name, self._attribute(real, inside, name))
        for name in vars(real):
            if not name.startswith("__"):
                setattr(copy, name, self._attribute(real, inside, name))
        self._attributes.append((copy, dict(vars(copy))))
        return copy

    def _attribute(self, real: FunctionType, source: Provenance, name: str) -> Any:
        return self._rebinder.rebind(getattr(real, name), self._guards.attribute(source, name))

    def rewrap(self, wrapper: Any, source: Provenance) -> FunctionType:
        """A library's decorator, such as np.errstate, around the copy of what it decorates."""
        inner = wrapper.__wrapped__
        copy = self._rebinder.rebind(inner, self._guards.fixed(inner, source.name))
        cells = [
            CellType(copy) if _contents(wrapper, index) is inner else cell
            for index, cell in enumerate(wrapper.__closure__ or ())
        ]
        return _with_scope(wrapper, wrapper.__globals__, tuple(cells))

    def report_writes(self) -> None:
        """Report what has been written since the last time that this was asked."""
        writes: list[tuple[str, str, list[CodeType]]] = []
        for namespace in self._namespaces.values():
            names = [name for name in namespace if not name.startswith("__")]
            writes += [(name, "GLOBAL", self._codes) for name in names]
        for name, cell, before, code in self._cells:
            if _held(cell) is not before:
                writes.append((name, "DEREF", [code]))
        for function, attributes in self._attributes:
            changed = [k for k, v in vars(function).items() if attributes.get(k, _MISSING) is not v]
            writes += [(name, "ATTR", self._codes) for name in changed]
        for name, kind, codes in writes:
            if (name, kind) not in self._reported:
                self._reported.add((name, kind))
                where = _line_that_stores(name, kind, codes)
                self._rebinder.session.report(effects.write(name), where)


def _with_scope(real: FunctionType, scope: dict[str, Any], cells: Any) -> FunctionType:
    copy = FunctionType(real.__code__, scope, real.__name__, real.__defaults__, cells)
    copy.__kwdefaults__, copy.__qualname__ = real.__kwdefaults__, real.__qualname__
    vars(copy).update(vars(real))
    return copy


def _contents(function: Any, index: int) -> Any:
    return _held(function.__closure__[index])


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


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
