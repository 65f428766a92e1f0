"""Stand-ins for the user's classes and objects.

A class gets a twin with copies of its methods. An object gets an instance of that twin, which
fetches each attribute from the real object when it is first read.
"""

import abc
import functools
import inspect
import types
import typing
from dataclasses import is_dataclass, replace
from typing import Any

from fusery import trees
from fusery.tracing import effects, ownership
from fusery.tracing.capture.containers import watched
from fusery.tracing.capture.rebinder import Rebinder
from fusery.tracing.guards import Numbers, Provenance, Role

_MISSING = object()
_MARKERS = (abc.ABC, typing.Generic, typing.Protocol)  # bases that a twin does without
_NOT_COPIED = {"__dict__", "__weakref__", "__slots__", "__init_subclass__", "__del__"}
_NOT_COPIED |= {"__abstractmethods__", "_abc_impl", "__class_getitem__", "__orig_bases__"}
_HOLDERS = ("argparse", "collections")  # libraries whose objects only hold the user's values
_WRITTEN_IN_PYTHON, _IMMUTABLE = 1 << 9, 1 << 8  # type flags


class Twin(abc.ABCMeta):
    """The class of twins, which report writes to their own attributes."""

    def __setattr__(cls, name: str, value: Any) -> None:
        _report_write(cls, name)
        super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        _report_write(cls, name)
        super().__delattr__(name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, vars(cls).get("_real", ())) or super().__instancecheck__(
            instance
        )


def _report_write(kind: Twin, name: str) -> None:
    if session := vars(kind).get("_reports_to"):
        session.report(effects.write(f"{kind.__name__}.{name}"))


def is_made_here(value: Any) -> bool:
    """Whether something is a twin, a stand-in, or an object that the traced function made."""
    return isinstance(value, Twin) or isinstance(type(value), Twin)


def is_plain(kind: type) -> bool:
    """Whether all the state of a class's objects is in their attributes."""

    def in_python(base: type) -> bool:
        return base.__flags__ & (_WRITTEN_IN_PYTHON | _IMMUTABLE) == _WRITTEN_IN_PYTHON

    roots = (object, types.SimpleNamespace, tuple if hasattr(kind, "_fields") else None, *_MARKERS)
    bases = [base for base in kind.__mro__ if base not in roots]
    return type(kind) in (type, abc.ABCMeta, type(typing.Protocol)) and all(map(in_python, bases))


def has_twin(kind: type, rebinder: Rebinder) -> bool:
    return ownership.is_users_module(kind.__module__, rebinder.own_packages) and is_plain(kind)


def has_stand_in(kind: type, rebinder: Rebinder) -> bool:
    if kind is types.SimpleNamespace or issubclass(kind, trees.Record):
        return True
    return has_twin(kind, rebinder) or (kind.__module__ in _HOLDERS and is_plain(kind))


class _ClassAttribute:
    def __init__(self, real: type, name: str, rebinder: Rebinder) -> None:
        self.real, self.name, self.rebinder = real, name, rebinder

    @functools.cached_property
    def value(self) -> Any:
        guards = self.rebinder.guards
        source = guards.attribute(guards.fixed(self.real, self.real.__name__), self.name)
        return self.rebinder.rebind(getattr(self.real, self.name), source)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.value


def twin(real: type, rebinder: Rebinder) -> type:
    if not has_twin(real, rebinder):
        return real
    if (known := rebinder.twins.get(real)) is None:
        bases = tuple(twin(base, rebinder) for base in real.__bases__ if base not in _MARKERS)
        known = rebinder.twins[real] = Twin(real.__name__, bases, {"_real": real})
        rebinder.originals[id(known)] = real
        for name, value in vars(real).items():
            if name not in _NOT_COPIED and not isinstance(value, types.MemberDescriptorType):
                setattr(known, name, _member(real, name, value, rebinder))
        known._reports_to = rebinder.session
    return known


def _member(real: type, name: str, value: Any, rebinder: Rebinder) -> Any:
    def copy(function: Any) -> Any:
        return function and rebinder.rebind(function, rebinder.guards.fixed(function, name))

    if isinstance(value, types.FunctionType):
        return copy(value)
    if isinstance(value, staticmethod | classmethod):
        return type(value)(copy(value.__func__))
    if isinstance(value, property):
        return property(copy(value.fget), copy(value.fset), copy(value.fdel))
    if isinstance(value, functools.cached_property):
        return property(copy(value.func))
    if name.startswith("__") or hasattr(type(value), "__get__"):
        return value
    return _ClassAttribute(real, name, rebinder)


def _source_of_attributes(real: Any, source: Provenance, rebinder: Rebinder) -> Provenance:
    """Numbers on an object are mostly settings, and they nest as `trees.flatten` has it."""
    if isinstance(real, trees.Record):
        return replace(source, numbers=Numbers.NONE)
    if source.numbers is Numbers.NONE or source.role is Role.CAPTURED:
        return source
    if is_dataclass(real):
        return replace(source, numbers=Numbers.FLOATS)
    # A graph's call cannot take such an object, so there its arrays are weights.
    role = source.role if rebinder.session.reusable else Role.CAPTURED
    return replace(source, role=role, numbers=Numbers.CHANGING)


class _Attributes:
    """The attributes of one real object, as the trace has read and written them."""

    def __init__(self, real: Any, source: Provenance, rebinder: Rebinder) -> None:
        self.real, self.rebinder = real, rebinder
        self.source = _source_of_attributes(real, source, rebinder)
        self.read: dict[str, Any] = {}
        self.written: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        """An attribute that is stored, or _MISSING for a method, a property or nothing."""
        if name not in self.read:
            self.read[name] = self._fetch(name)
        return self.written.get(name, self.read[name])

    def _fetch(self, name: str) -> Any:
        real, guards = self.real, self.rebinder.guards
        found = inspect.getattr_static(real, name, _MISSING)
        is_slot = isinstance(found, types.MemberDescriptorType) and hasattr(real, name)
        is_own = getattr(real, "__dict__", {}).get(name, self) is found
        if found is _MISSING and not hasattr(type(real), "__getattr__"):
            guards.require("not hasattr({0}, {1})", self.source, name)
        if isinstance(found, types.FunctionType) and not is_own:
            guards.require("getattr({0}, {1}).__func__ is {2}", self.source, name, found)
        if found is _MISSING or not (is_slot or is_own or not hasattr(type(found), "__get__")):
            return _MISSING
        return self.rebinder.rebind(getattr(real, name), guards.attribute(self.source, name))

    def every(self) -> dict[str, Any]:
        names = [*vars(self.real)]
        self.rebinder.guards.require("[*{0}.__dict__] == {1}", self.source, names)
        return {name: self.get(name) for name in names} | self.written

    def set(self, name: str | None, value: Any) -> None:
        if name is None:  # several at once, through __dict__
            self.rebinder.session.replace(self.source, None, None)
            return
        self.get(name)
        self.rebinder.session.replace(self.source.part("", name), self.read[name], value)
        self.written[name] = value


def stand_in(real: Any, source: Provenance, rebinder: Rebinder) -> Any:
    kind: Any = twin(type(real), rebinder)
    attributes = _Attributes(real, source, rebinder)

    def get(self: Any, name: str) -> Any:
        if name in ("__class__", "__dict__"):
            return kind if name == "__class__" else watched(attributes.every(), attributes.set)
        value = _MISSING if name.startswith("__") else attributes.get(name)
        return object.__getattribute__(self, name) if value is _MISSING else value

    def put(self: Any, name: str, value: Any = _MISSING) -> None:
        if isinstance(inspect.getattr_static(kind, name, None), property):
            object.__setattr__(self, name, value)
        else:
            attributes.set(name, value)

    def reduce(self: Any, protocol: int) -> Any:
        """For `copy.copy`, which gives an object that the function may change."""
        return kind.__new__, (kind,), attributes.every()

    hooks = {"__getattribute__": get, "__setattr__": put, "__delattr__": put}
    outside: Any = Twin(kind.__name__, (kind,), {**hooks, "__reduce_ex__": reduce})
    is_namespace = issubclass(kind, types.SimpleNamespace)
    result = (types.SimpleNamespace if is_namespace else object).__new__(outside)
    # `object.__setattr__`, which frozen dataclasses use, goes past the hooks.
    rebinder.watch(source, lambda: bool(object.__getattribute__(result, "__dict__")))
    return result
