"""Guards for values that get no stand-in, so that nothing shows which of their parts are read."""

from collections.abc import ItemsView, KeysView, MappingView, ValuesView
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np

from fusery.tracing.capture.rebinder import MISSING, Rebinder
from fusery.tracing.guards import Provenance, same


def require_unchanged(value: Any, rebinder: Rebinder) -> None:
    """For an object that is the same on every call. Only the user's own are checked in depth."""
    kind = value if isinstance(value, type) else type(value)
    if rebinder.is_users(kind) or isinstance(value, np.ndarray):
        _in_depth(value, rebinder)
    elif _has_state(value):
        guards = rebinder.guards
        guards.require("{1}({0}, {2})", guards.fixed(value), _same_state, _state_of(value))


def _in_depth(value: Any, rebinder: Rebinder) -> None:
    kind, guards = type(value), rebinder.guards
    is_users = rebinder.is_users(value if isinstance(value, type) else kind)
    is_container = isinstance(value, dict | list | set | tuple)
    if id(value) in rebinder.unchanged or not (is_users or is_container or kind is np.ndarray):
        return
    rebinder.unchanged.add(id(value))
    source = guards.fixed(value)
    parts: list[tuple[Any, Provenance]] = []
    if isinstance(value, np.ndarray):
        guards.require_same(source, value.copy())
        for item in value.flat if value.dtype == object else ():
            _in_depth(item, rebinder)
    if is_container:
        parts += zip(value, guards.unpack(source, len(value)))
    if isinstance(value, dict):
        parts += zip(dict.values(value), guards.unpack(source, len(value), dict.values))
    if is_users and hasattr(value, "__dict__"):
        members = guards.attribute(source, "__dict__")
        guards.require("len({0}) == {1}", members, len(vars(value)))
        parts += [(x, guards.item(members, k)) for k, x in vars(value).items() if _is_data(k)]
    for part, place in parts:
        is_scalar = type(part) in (int, float, str)
        (guards.require_same if is_scalar else guards.require_identity)(place, part)
        _in_depth(part, rebinder)
    for base in (kind, *(value.__bases__ if isinstance(value, type) else ())):
        _in_depth(base, rebinder)


def _is_data(name: str) -> bool:
    """Not Python's own bookkeeping, nor an enum's."""
    return name == "_value_" or not (name.startswith("_") and name.endswith("_"))


def _has_state(value: Any) -> bool:
    """Whether a library's value holds others that its user may replace, as a fitted model does."""
    if isinstance(value, MappingView | ContextVar):
        return True
    if isinstance(value, type | ModuleType) or type(value).__module__.split(".")[0] == "fusery":
        return False
    return isinstance(getattr(value, "__dict__", None), dict) and not hasattr(value, "__name__")


def _state_of(value: Any) -> list[Any]:
    """What an object or a view of a dict holds, one level deep."""
    if isinstance(value, ContextVar):
        return [value.get(MISSING)]
    if isinstance(value, KeysView | ValuesView):
        return list(value)
    items = value if isinstance(value, ItemsView) else vars(value).items()
    return [part for item in items for part in item]


def _same_state(value: Any, state: list[Any]) -> bool:
    now = _state_of(value)
    return len(now) == len(state) and all(
        a is b or (isinstance(a, int | float | str) and same(a, b)) for a, b in zip(now, state)
    )
