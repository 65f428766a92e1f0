"""Copies of what holds a function: partial functions, properties, static methods and the like."""

import functools
from typing import Any

from fusery.tracing.capture import opaque
from fusery.tracing.capture.objects import CachedProperty
from fusery.tracing.capture.questions import Questions
from fusery.tracing.capture.rebinder import Rebinder
from fusery.tracing.guards import Provenance

_PARTS: dict[Any, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
}
KINDS = tuple(_PARTS)


def copy(real: Any, source: Provenance, rebinder: Rebinder) -> Any:
    base: Any = next(base for base in KINDS if isinstance(real, base))
    kind: Any = CachedProperty if base is functools.cached_property else type(real)
    rebinder.guards.require_type(source, real)
    opaque.require_unchanged(type(real), rebinder)
    args, kwargs = [rebinder.part(real, source, name) for name in _PARTS[base]], {}
    if "keywords" in _PARTS[base]:
        args, kwargs = [args[0], *args[1]], args[2]
    if base is functools.partial:
        rebinder.guards.require_distinct(source, base)
        result = base.__new__(kind, *args, **kwargs)
    else:
        result = base.__new__(kind)
        base.__init__(result, *args, **kwargs)
    if hasattr(real, "__dict__") and kind not in (staticmethod, classmethod):
        place = Provenance(source.variable, source.name)
        rebinder.copy_attributes(real, result, place, but=(*_PARTS[base], "lock"))
    return result


class SingleDispatch:
    """functools.singledispatchmethod, by the class that the first argument stands for."""

    def __init__(self, real: Any, questions: Questions) -> None:
        self._dispatcher, self._questions = real.dispatcher, questions

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        def method(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            chosen = self._questions.implementation(self._dispatcher, first)
            return chosen.__get__(instance, owner)(first, *args, **kwargs)

        return method
