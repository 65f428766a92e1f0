"""Twins of the user's classes, whose members are fetched from the real class when first used."""

import abc
import functools
import types
import typing
from typing import Any

import numpy as np

from fusery.tracing import effects
from fusery.tracing.capture.rebinder import Rebinder
from fusery.tracing.guards import Provenance

_METACLASSES = (type, abc.ABCMeta, type(typing.Protocol))
_MARKERS = (abc.ABC, typing.Generic, typing.Protocol)  # bases that a twin does without
_NOT_COPIED = {"__dict__", "__weakref__", "__slots__", "__init_subclass__", "__del__"}
_NOT_COPIED |= {"__abstractmethods__", "_abc_impl", "__class_getitem__", "__orig_bases__"}
_WRITTEN_IN_PYTHON, _IMMUTABLE = 1 << 9, 1 << 8  # type flags
_own = vars(type)["__dict__"].__get__  # vars() of a twin as it is, past `Twin.__dict__`


class Twin(abc.ABCMeta):
    """The class of twins, which report writes to their own attributes.

    The twin of a metaclass is both an instance and a subclass of this, so `super()` is no use.
    """

    def __setattr__(cls, name: str, value: Any) -> None:
        _report_write(cls, name)
        type.__setattr__(cls, name, value)

    def __delattr__(cls, name: str) -> None:
        _report_write(cls, name)
        type.__delattr__(cls, name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return type.__instancecheck__(cls, instance) or isinstance(instance, _real(cls) or ())

    __subclasscheck__ = type.__subclasscheck__  # what is registered is known to the real class

    def __subclasses__(cls) -> Any:
        if _real(cls) is None:
            return type.__subclasses__(cls)
        real, rebinder = _own(cls)["__twin_of__"]
        source = rebinder.guards.converted(rebinder.guards.fixed(real), type.__subclasses__)
        return list(rebinder.rebind(type.__subclasses__(real), source))

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is not None and other is _real(cls))

    # Not the real class's hash, or the two would share their entries in libraries' caches.
    __hash__ = type.__hash__

    @property  # type: ignore[misc]
    def __class__(cls) -> Any:
        return type(_real(cls) or object) if type(cls) is Twin else type(cls)

    @property  # type: ignore[misc]
    def __dict__(cls) -> Any:  # type: ignore[override]
        real, own = _real(cls), _own(cls)
        if real is None:
            return own
        members = {name: own.get(name, value) for name, value in vars(real).items()}
        return {name: x.value if isinstance(x, _Member) else x for name, x in members.items()}


def _real(kind: Twin) -> Any:
    return _own(kind).get("__twin_of__", (None,))[0]


def _report_write(kind: Twin, name: str) -> None:
    if _real(kind) is not None:
        _own(kind)["__twin_of__"][1].session.report(effects.write(f"{kind.__name__}.{name}"))


def is_made_here(value: Any) -> bool:
    """Whether something is a twin, a stand-in, or an object that the traced function made."""
    return isinstance(value, Twin) or isinstance(type(value), Twin)


def is_plain(kind: type, rebinder: Rebinder) -> bool:
    """Whether all the state of a class's objects is in their attributes."""

    def in_python(base: type) -> bool:
        return base.__flags__ & (_WRITTEN_IN_PYTHON | _IMMUTABLE) == _WRITTEN_IN_PYTHON

    def is_known(meta: type) -> bool:  # a library's may do anything, as that of enums does
        return all(x in (object, *_METACLASSES) or rebinder.is_users(x) for x in meta.__mro__)

    if issubclass(kind, type):
        return is_known(kind)
    roots = (object, types.SimpleNamespace, tuple if hasattr(kind, "_fields") else None)
    return is_known(type(kind)) and all(x in roots or in_python(x) for x in kind.__mro__)


def has_twin(kind: type, rebinder: Rebinder) -> bool:
    return not is_made_here(kind) and rebinder.is_users(kind) and is_plain(kind, rebinder)


def derive(like: type, bases: tuple[type, ...], members: dict[str, Any], meta: Any = Twin) -> Any:
    """A class named as another, made without running a metaclass, which might register it."""
    names = {"__module__": like.__module__, "__qualname__": like.__qualname__}
    return abc.ABCMeta.__new__(meta, like.__name__, bases, names | members)


def twin(real: type, rebinder: Rebinder) -> type:
    if id(real) in rebinder.twins:
        return rebinder.twins[id(real)]
    if not has_twin(real, rebinder):
        return real
    meta, *bases = (
        Twin if kind in _METACLASSES else twin(kind, rebinder)
        for kind in (type(real), *real.__bases__)
        if kind not in _MARKERS
    )
    known: type = derive(real, tuple(bases), {}, meta)
    rebinder.twins[id(real)] = known
    rebinder.note_origin(known, real)
    guards = rebinder.guards
    lineage = "{0}.__mro__ is {1} and type({0}) is {2}"
    guards.require(lineage, guards.fixed(real), real.__mro__, type(real))
    members = guards.fixed(vars(real), real.__name__)
    # A new name goes last, so this sees one even where another has been deleted.
    names = "len({0}) == {1} and next(reversed({0})) == {2}"
    guards.require(names, members, len(vars(real)), next(reversed(vars(real))))
    left_out = _NOT_COPIED | ({"__setattr__", "__delattr__"} if issubclass(real, type) else set())
    for name, value in vars(real).items():
        if name not in left_out and not isinstance(value, types.MemberDescriptorType):
            type.__setattr__(known, name, _member(name, value, members, rebinder))
    type.__setattr__(known, "__twin_of__", (real, rebinder))
    return known


def _member(name: str, value: Any, members: Provenance, rebinder: Rebinder) -> Any:
    kind = type(value)
    is_setting = isinstance(value, int | float | str | np.ndarray) and name != "__module__"
    if name.startswith("__") and not (is_setting or hasattr(kind, "__get__")):
        return value  # Python's own, such as __annotations__
    is_data = hasattr(kind, "__set__") or hasattr(kind, "__delete__")
    member = (_DataMember if is_data else _Member)(name, value, members, rebinder)
    return member.value if name == "__get__" else member  # which Python calls without binding it


class _Member:
    def __init__(self, name: str, real: Any, members: Provenance, rebinder: Rebinder) -> None:
        self.name, self.real, self.members, self.rebinder = name, real, members, rebinder

    @functools.cached_property
    def value(self) -> Any:
        return self.rebinder.rebind(self.real, self.rebinder.guards.item(self.members, self.name))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bind = getattr(type(self.value), "__get__", None)
        return self.value if bind is None else bind(self.value, instance, owner)


class _DataMember(_Member):
    def __set__(self, instance: Any, value: Any) -> None:
        self.value.__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self.value.__delete__(instance)
