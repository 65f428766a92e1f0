"""Copies of lists, dicts and the like from outside, which report any attempt to change them."""

import collections
import functools
from collections.abc import Callable
from operator import is_not
from typing import Any

from fusery.tracing.capture import opaque
from fusery.tracing.capture.rebinder import Rebinder
from fusery.tracing.guards import Numbers, Provenance

KINDS = (collections.OrderedDict, dict, list, collections.deque, set, bytearray)
_MUTATORS = """__delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ add append
    appendleft clear difference_update discard extend extendleft insert intersection_update
    move_to_end pop popitem popleft remove reverse rotate setdefault sort
    symmetric_difference_update update"""


class Outside:
    """The base of the copies."""

    __slots__ = ()
    _before_change: Callable[[Any, Any], None]  # given the key and the value


def _base_of(container: Any) -> Any:
    return next(kind for kind in KINDS if isinstance(container, kind))


def _fill(copy: Any, like: Any, items: Any) -> Any:
    """Put items in a container that has not been initialised, past any methods of a subclass."""
    base = _base_of(like)
    if isinstance(like, dict):
        for key, value in items.items():
            base.__setitem__(copy, key, value)
    else:
        base.__init__(copy, items, *([like.maxlen] if base is collections.deque else []))
    if isinstance(like, collections.defaultdict):
        copy.default_factory = like.default_factory
    return copy


def _contents(container: Any) -> list[Any]:
    values = dict.values(container) if isinstance(container, dict) else ()
    return [*_base_of(container).__iter__(container), *values]


def _unreported(copy: Any) -> Any:
    """A further copy, which the function may change."""
    return _fill(_base_of(copy).__new__(copy.__class__), copy, copy)


def _in_order(copy: Any) -> Any:
    """The order of a set depends on addresses and on its history, which a copy does not share."""
    return iter(sorted(set.__iter__(copy), key=lambda x: copy._order.get(x, len(copy._order))))


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def mutate(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_change(None, None)
        return method(self, *args, **kwargs)

    return mutate


@functools.lru_cache(maxsize=64)
def _outside(kind: Any) -> Any:
    def set_item(self: Any, key: Any, value: Any) -> None:
        self._before_change(key, value)
        kind.__setitem__(self, key, value)

    names = [name for name in _MUTATORS.split() if hasattr(kind, name)]
    members = {
        **{name: _reporting(getattr(kind, name)) for name in names},
        "__setitem__": set_item,
        "__slots__": ("_before_change",),
        "__class__": property(lambda self: kind),
        "__reduce_ex__": lambda self, protocol: _unreported(self).__reduce_ex__(protocol),
        **dict.fromkeys(["copy", "__copy__"], _unreported),
    }
    if issubclass(kind, set):
        members |= {
            "__slots__": ("_before_change", "_order"),
            "__iter__": _in_order,
            "__repr__": lambda self: repr(_unreported(self)),
        }
    return type(kind.__name__, (kind, Outside), members)


def empty_like(real: Any, before_change: Callable[[Any, Any], None]) -> Any:
    """A container of the same class. `before_change` gets None unless one item is being set."""
    kind: Any = type(real)
    copy = _base_of(real).__new__(_outside(kind))
    object.__setattr__(copy, "_before_change", before_change)
    return copy


def watched(items: dict[str, Any], before_change: Callable[[Any, Any], None]) -> Any:
    return _fill(empty_like(items, before_change), items, items)


def keys_of(
    real: Any, source: Provenance, rebinder: Rebinder, view: Callable[[Any], Any] | None = None
) -> list[Any]:
    """Stand-ins for a dict's keys or a set's items, among which no number is an input."""
    keys = list(view(real) if view else real)
    whole = Provenance(source.variable, source.name, numbers=Numbers.NONE)
    return list(map(rebinder.rebind, keys, rebinder.guards.unpack(whole, len(keys), view)))


def stand_in(real: Any, source: Provenance, rebinder: Rebinder) -> Any:
    guards, base = rebinder.guards, _base_of(real)
    items: dict[Any, Any] = {}
    names: dict[Any, Any] = {}  # the real key for each stand-in
    announced = False

    def before_change(key: Any, value: Any) -> None:
        nonlocal announced
        announced = True
        rebinder.session.note_change(copy, source.name)
        if type(key) is int and key < 0 and not isinstance(real, dict):
            key += len(real)
        old = None if isinstance(key, slice) else items.get(key)
        rebinder.session.replace(source if old is None else source.part("", names[key]), old, value)

    def filled(contents: Any) -> Any:
        before = _contents(_fill(copy, real, contents))
        if isinstance(real, collections.defaultdict):
            copy.default_factory = rebinder.part(real, source, "default_factory")
        if hasattr(real, "__dict__"):
            state = rebinder.rebind(vars(real), guards.attribute(source, "__dict__"))
            object.__setattr__(copy, "__dict__", state)

        def has_changed() -> bool:
            now = _contents(copy)
            return not announced and (len(now) != len(before) or any(map(is_not, now, before)))

        rebinder.watch(source, has_changed)
        return copy

    copy = empty_like(real, before_change)
    rebinder.remember(real, source, copy)  # before its items, which may hold it
    guards.require_type(source, real)
    opaque.require_unchanged(type(real), rebinder)
    if base is bytearray:
        guards.require_same(source, real.copy())
        return filled(real)
    if base is collections.deque:
        guards.require_same(guards.attribute(source, "maxlen"), real.maxlen)
    raw = None if type(real) is base else base.__iter__  # the copy applies a subclass's methods
    if base is set:
        keys = keys_of(real, source, rebinder, raw)
        object.__setattr__(copy, "_order", {key: index for index, key in enumerate(keys)})
        return filled(keys)
    if isinstance(real, dict):
        names.update(zip(keys_of(real, source, rebinder, raw), base.__iter__(real)))
        raw = base.values
    else:
        names.update((index, index) for index in range(base.__len__(real)))
    places = guards.unpack(source, len(names), raw)
    for (key, name), value, place in zip(names.items(), raw(real) if raw else real, places):
        items[key] = rebinder.rebind(value, source.part(place.variable, name))
    return filled(items if isinstance(real, dict) else items.values())
