"""Copies of lists, dicts and the like from outside, which report any attempt to change them."""

import collections
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusery.tracing import libraries
from fusery.tracing.reader import Source

if TYPE_CHECKING:
    from fusery.tracing.rebinding import Rebinder

KINDS = (dict, list, collections.deque, set, bytearray)
_MUTATORS = """__delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ add append
    appendleft clear difference_update discard extend extendleft insert intersection_update pop
    popitem popleft remove reverse rotate setdefault sort symmetric_difference_update update"""


class Outside:
    """The base of the copies."""

    __slots__ = ()


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def mutate(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._replace(None, None)
        return method(self, *args, **kwargs)

    return mutate


@functools.lru_cache(maxsize=64)
def _outside(kind: Any) -> Any:
    def set_item(self: Any, key: Any, value: Any) -> None:
        self._replace(key, value)
        kind.__setitem__(self, key, value)

    names = [name for name in _MUTATORS.split() if hasattr(kind, name)]
    members: dict[str, Any] = {name: _reporting(getattr(kind, name)) for name in names}
    members["__setitem__"] = set_item
    members["__slots__"] = ("_replace",)
    members["copy"] = members["__copy__"] = lambda self: kind(self)
    members["__reduce_ex__"] = lambda self, protocol: kind(self).__reduce_ex__(protocol)
    members["__class__"] = property(lambda self: kind)
    return type(kind.__name__, (kind, Outside), members)


def stand_in(real: Any, source: Source, rebinder: "Rebinder") -> Any:
    reader = rebinder.reader
    base: Any = next(kind for kind in KINDS if isinstance(real, kind))
    is_users = libraries.is_users_module(type(real).__module__, rebinder.own_packages)
    copy = base.__new__(_outside(type(real) if is_users else base))
    rebinder.remember(real, source, copy)  # before its items, which may hold it
    items: dict[Any, Any] = {}

    def replace(key: Any, value: Any) -> None:
        if type(key) is int and base is not dict and key < 0:
            key += len(real)
        old = None if isinstance(key, slice) else items.get(key)
        rebinder.session.replace(source if old is None else source.part("", key), old, value)

    object.__setattr__(copy, "_replace", replace)
    if base in (set, bytearray):
        reader.require_same(source, real.copy())
        base.__init__(copy, real)
        return copy
    if base is dict:
        reader.require("type({0}) is {1} and [*{0}] == {2}", source, type(real), [*real])
    else:
        reader.require("type({0}) is {1} and len({0}) == {2}", source, type(real), len(real))
    for key in list(real) if base is dict else range(len(real)):
        items[key] = rebinder.rebind(real[key], reader.item(source, key))
    base.__init__(copy, items if base is dict else items.values())
    if is_users and getattr(real, "__dict__", None):
        state = rebinder.rebind(vars(real), reader.attribute(source, "__dict__"))
        object.__setattr__(copy, "__dict__", state)
    return copy
