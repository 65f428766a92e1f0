"""Stand-ins for the user's objects.

An object gets an instance of its class's twin, which fetches each attribute from the real object
when it is first read.
"""

import contextlib
import copy
import functools
import inspect
import types
from dataclasses import is_dataclass, replace
from typing import Any

from fusery import trees
from fusery.tracing.capture import classes
from fusery.tracing.capture.containers import watched
from fusery.tracing.capture.rebinder import MISSING, Rebinder
from fusery.tracing.guards import Numbers, Provenance, Role

_HOLDERS = ("argparse", "collections")  # libraries whose objects only hold the user's values


def has_stand_in(kind: type, rebinder: Rebinder) -> bool:
    if kind is types.SimpleNamespace or issubclass(kind, trees.Record):
        return True
    is_known = rebinder.is_users(kind) or kind.__module__ in _HOLDERS
    return is_known and not issubclass(kind, type) and classes.is_plain(kind, rebinder)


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


def _is_filled(real: Any, slot: Any) -> bool:
    with contextlib.suppress(AttributeError):
        slot.__get__(real)
        return True
    return False


class _Attributes:
    """The attributes of one real object, as the trace has read and written them."""

    def __init__(self, real: Any, source: Provenance, rebinder: Rebinder) -> None:
        self.real, self.rebinder = real, rebinder
        self.source = _source_of_attributes(real, source, rebinder)
        self.own = vars(real) if type(real).__dictoffset__ else None
        self.read: dict[str, Any] = {}
        self.written: dict[str, types.CellType] = {}  # in cells, which a branch can carry

    def get(self, name: str) -> Any:
        """An attribute that is stored, or MISSING for a method, a property or nothing."""
        if name not in self.read:
            self.read[name] = self._fetch(name) if self._is_stored(name) else MISSING
        return self.written[name].cell_contents if name in self.written else self.read[name]

    def _fetch(self, name: str) -> Any:
        source = self.rebinder.guards.attribute(self.source, name)
        return self.rebinder.rebind(getattr(self.real, name), source)

    def _is_stored(self, name: str) -> bool:
        """If it is not, a later call must find the same method, or nothing, in its place."""
        real, kind, require = self.real, type(self.real), self.rebinder.guards.require
        found = inspect.getattr_static(real, name, MISSING)
        if self.own is not None and name in self.own and self.own[name] is found:
            return True
        if found is MISSING:
            if isinstance(kind.__getattribute__, types.FunctionType) and hasattr(real, name):
                return True
            if not hasattr(kind, "__getattr__"):
                require("not hasattr({0}, {1})", self.source, name)
                return False
        elif name.startswith("__"):
            return False
        elif isinstance(found, types.MemberDescriptorType):
            if _is_filled(real, found):
                return True
            require("not {1}({0}, {2})", self.source, _is_filled, found)
        elif not hasattr(type(found), "__get__"):
            return True
        elif isinstance(found, types.FunctionType) and not self._twin_guards(name):
            require("getattr({0}, {1}).__func__ is {2}", self.source, name, found)
            return False
        if self.own is not None and not inspect.isdatadescriptor(found):
            require("{1} not in {0}.__dict__", self.source, name)
        return False

    def _twin_guards(self, name: str) -> bool:
        owner = next(base for base in type(self.real).__mro__ if name in vars(base))
        return id(owner) in self.rebinder.twins

    def every(self) -> dict[str, Any]:
        if self.own is None:
            raise AttributeError(f"'{type(self.real).__name__}' object has no attribute '__dict__'")
        guards = self.rebinder.guards
        guards.require_names(guards.attribute(self.source, "__dict__"), self.own)
        written = {name: cell.cell_contents for name, cell in self.written.items()}
        return {name: self._own(name) for name in self.own} | written

    def _own(self, name: str) -> Any:
        """What is in `__dict__`, even where a descriptor of that name keeps it there."""
        if (value := self.get(name)) is not MISSING:
            return value
        guards = self.rebinder.guards
        variable = guards.item(guards.attribute(self.source, "__dict__"), name).variable
        return self.rebinder.rebind(vars(self.real)[name], self.source.part(variable, name))

    def set(self, name: str | None, value: Any) -> None:
        if name is None:  # several at once, through __dict__
            self.rebinder.session.replace(self.source, None, None)
            return
        self.get(name)
        session, source = self.rebinder.session, self.source.part("", name)
        session.replace(source, self.read[name], value)
        cell = self.written.setdefault(name, types.CellType(self.read[name]))
        session.note_change(cell, source.name)
        cell.cell_contents = value


class CachedProperty(functools.cached_property[Any]):
    """Keeps its value for a stand-in aside, since filling a cache is no write that matters."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        kept = getattr(type(instance), "__cached__", None)
        if kept is None:
            return super().__get__(instance, owner)
        if self not in kept:
            kept[self] = self.func(instance)
        return kept[self]


def _replacements(kind: type, rebinder: Rebinder) -> dict[str, Any]:
    """For the built-in methods that would go by the stand-in's own address or its empty dict."""
    namespace = types.SimpleNamespace
    methods: dict[Any, Any] = {
        object.__eq__: lambda self, other: rebinder.is_same(self, other) or NotImplemented,
        # Not the real object's hash, or the two would share their entries in libraries' caches.
        object.__hash__: lambda self: hash((id(rebinder.original(self)), id(rebinder))),
        object.__repr__: lambda self: repr(rebinder.original(self)),
        namespace.__eq__: lambda self, other: namespace(**vars(self)) == other,
        namespace.__ne__: lambda self, other: namespace(**vars(self)) != other,
        namespace.__repr__: lambda self: repr(copy.copy(self)),
    }
    return {x.__name__: new for x, new in methods.items() if getattr(kind, x.__name__) is x}


def stand_in(real: Any, source: Provenance, rebinder: Rebinder) -> Any:
    kind: Any = classes.twin(type(real), rebinder)
    attributes = _Attributes(real, source, rebinder)

    def get(self: Any, name: str) -> Any:
        if name in ("__class__", "__dict__"):
            return kind if name == "__class__" else watched(attributes.every(), attributes.set)
        value = attributes.get(name)
        return object.__getattribute__(self, name) if value is MISSING else value

    def put(self: Any, name: str, value: Any = MISSING) -> None:
        found = inspect.getattr_static(type(real), name, None)
        if hasattr(type(found), "__set__") and not isinstance(found, types.MemberDescriptorType):
            object.__setattr__(self, name, value)
        else:
            attributes.set(name, value)

    def reduce(self: Any, protocol: int) -> Any:
        """For `copy.copy`, which gives an object that the function may change."""
        state = {} if attributes.own is None else attributes.every()
        for name, _ in inspect.getmembers_static(type(real), inspect.ismemberdescriptor):
            if attributes.get(name) is not MISSING:
                state[name] = attributes.get(name)
        return kind.__new__, (kind,), state

    hooks = {"__getattribute__": get, "__setattr__": put, "__delattr__": put}
    members = {**hooks, "__reduce_ex__": reduce, "__cached__": {}}
    outside = classes.derive(kind, (kind,), members)
    for name, method in _replacements(type(real), rebinder).items():
        type.__setattr__(outside, name, method)  # afterwards, or __eq__ would take __hash__ away
    is_namespace = issubclass(kind, types.SimpleNamespace)
    result = (types.SimpleNamespace if is_namespace else object).__new__(outside)
    # `object.__setattr__`, which frozen dataclasses use, goes past the hooks.
    rebinder.watch(source, lambda: bool(object.__getattribute__(result, "__dict__")))
    return result
