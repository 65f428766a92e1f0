"""The variables, containers and objects that a block can reach, and what it does to them."""

import collections
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import Tensor
from fusery.errors import TraceError
from fusery.tracing import ownership

_LEAVES = frozenset({Tensor, bool, int, float, str, type(None), range, slice})
_WHOLE: tuple[Any, ...] = (set, collections.deque, bytearray)  # whose items have no place
_HOLD_FUNCTIONS = (
    MethodType,
    BuiltinMethodType,
    functools.partial,
    classmethod,
    staticmethod,
    property,
)
_ORDERED = collections.OrderedDict


@dataclass(frozen=True)
class Unset:
    """In a variable that has no value, or whose values on two paths have no common type."""

    reason: TraceError | None = None
    is_none: bool = False  # it stands for None, in a variable that is tested for that


UNSET, NONE = Unset(), Unset(is_none=True)


@dataclass(frozen=True)
class Place:
    """A variable, an item of a list or a dict, or an attribute."""

    owner: int  # the id of `holder`
    key: Any
    holder: Any = field(compare=False)
    name: str = field(compare=False)

    @property
    def label(self) -> str:
        return self.name.removesuffix(".0") if self.name.startswith("the ") else f"'{self.name}'"

    def get(self) -> Any:
        return _items(self.holder)[self.key]

    def set(self, value: Any) -> None:
        holder = self.holder
        kind = type(holder)
        if kind is CellType:
            holder.cell_contents = value
        elif issubclass(kind, list | dict):
            _base_of(holder).__setitem__(holder, self.key, value)
        elif issubclass(kind, type):
            type.__setattr__(holder, self.key, value)
        else:
            self.key.__set__(holder, value)


def _base_of(holder: Any) -> Any:
    """The built-in class whose methods change it without telling a subclass."""
    return next(x for x in (_ORDERED, dict, list, *_WHOLE, object) if issubclass(type(holder), x))


def _items(holder: Any) -> dict[Any, Any]:
    kind = type(holder)
    if kind is CellType:
        try:
            return {None: holder.cell_contents}
        except ValueError:
            return {None: UNSET}
    if issubclass(kind, np.ndarray):
        return {holder.tobytes(): None}
    if issubclass(kind, type):
        return dict(vars(holder))
    base = _base_of(holder)
    if issubclass(base, dict):
        return dict(base.items(holder))
    if base is not object:
        return dict(enumerate(base.__iter__(holder)))
    found = {}
    for slot in _slots(kind):
        try:
            found[slot] = slot.__get__(holder)
        except AttributeError:
            continue
    return found


def _slots(kind: type) -> list[Any]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [x for x in members if isinstance(x, MemberDescriptorType)]


class Snapshot:
    """What one variable, container or object held."""

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name, self.items = holder, name, _items(holder)

    def changes(self) -> dict[Place, Any] | None:
        """The places with a new value, or None if it has gained or lost some."""
        now = _items(self.holder)
        if list(now) != list(self.items):
            return None
        changed = {key: value for key, value in now.items() if value is not self.items[key]}
        if changed and issubclass(type(self.holder), _WHOLE):
            return None
        return {self._place(key): value for key, value in changed.items()}

    def _place(self, key: Any) -> Place:
        name = self.name if key is None else f"{self.name}.{getattr(key, '__name__', key)}"
        return Place(id(self.holder), key, self.holder, name)

    def restore(self) -> None:
        holder, changed = self.holder, self.changes()
        base = _base_of(holder)
        if changed is not None:
            for place in changed:
                place.set(self.items[place.key])
        elif issubclass(type(holder), np.ndarray):
            holder[...] = np.frombuffer(next(iter(self.items)), holder.dtype).reshape(holder.shape)
        elif base in (list, *_WHOLE):
            base.clear(holder)
            (set.update if base is set else base.extend)(holder, self.items.values())
        else:
            if base is not object:
                base.clear(holder)
            for key in _items(holder).keys() - self.items.keys():
                delattr(holder, getattr(key, "__name__", key))
            for key, value in self.items.items():
                self._place(key).set(value)


class Heap:
    """A snapshot of all that some functions can reach through their closures."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.snapshots: dict[int, Snapshot] = {}
        self.iterator: str | None = None  # the name of one, which cannot be wound back
        self.values: list[Any] = []  # all that it has come across
        self._seen: dict[int, Any] = {}
        for function in functions:
            self.add(function, "")

    @property
    def size(self) -> int:
        return sum(len(snapshot.items) for snapshot in self.snapshots.values())

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def add(self, value: Any, name: str) -> None:
        pending = [(value, name)]
        while pending:
            value, name = pending.pop()
            self.values.append(value)
            if type(value) not in _LEAVES and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += reversed(list(self._parts(value, name)))

    def _parts(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        """Classes go by `type`, since stand-ins claim those of what they stand for."""
        kind = type(value)
        if kind is FunctionType:
            if is_copy(value):
                yield from zip(value.__closure__ or (), value.__code__.co_freevars)
                yield from ((x, name) for x in (value.__defaults__, value.__globals__))
                yield from [(vars(value), name)] * bool(vars(value))
        elif kind in _HOLD_FUNCTIONS:
            parts = "__self__", "__func__", "func", "args", "keywords", "fget", "fset"
            yield from ((getattr(value, part, None), name) for part in parts)
        elif issubclass(kind, tuple | frozenset):
            yield from ((x, name) for x in value)
        elif issubclass(kind, (CellType, list, dict, *_WHOLE)):
            yield from self._contents(value, name)
        elif kind is np.ndarray:
            if value.flags.writeable and value.dtype != object:
                yield from self._contents(value, name)
        elif issubclass(kind, Iterator) and not _is_ours(kind):
            self.iterator = name
        elif issubclass(kind, type):
            if "<locals>" in value.__qualname__ and not _is_ours(kind):  # twins report writes
                yield from self._contents(value, value.__name__)
                yield from ((base, name) for base in value.__bases__)
        elif not (issubclass(kind, ModuleType) or _is_ours(kind)):
            yield kind, name
            if kind.__dictoffset__:
                yield object.__getattribute__(value, "__dict__"), name
            if _slots(kind):
                yield from self._contents(value, name)

    def _contents(self, holder: Any, name: str) -> Iterator[tuple[Any, str]]:
        snapshot = self.snapshots[id(holder)] = Snapshot(holder, name)
        if not isinstance(holder, ownership.CopiedGlobals):
            yield from ((x, name) for x in snapshot.items.values())


def is_copy(function: FunctionType) -> bool:
    return isinstance(function.__globals__, ownership.CopiedGlobals)


def _is_ours(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package in ("fusery", "numpy") and not issubclass(kind, trees.Record)
