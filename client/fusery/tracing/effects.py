"""What a function may do besides computing its result, and how each such thing is recognised."""

import enum
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusery.errors import TraceError


class Purity(enum.IntEnum):
    """The most that a function does. The first two compile."""

    PURE = 0
    LOCAL_MUTATION = 1
    OUTSIDE_MUTATION = 2
    IO = 3


class ImpureError(TraceError):
    """A function whose effects compiled code would not repeat."""

    code = "impure"


class Effect(NamedTuple):
    purity: Purity
    action: str  # completes "the function ..."
    advice: str


def write(name: str, is_argument: bool = False) -> Effect:
    if is_argument:
        advice = "work on a .copy() and return it, or list the argument in donate_argnums"
        return Effect(Purity.OUTSIDE_MUTATION, f"writes to its argument '{name}'", advice)
    advice = "return the new value, and store it outside the function"
    return Effect(Purity.OUTSIDE_MUTATION, f"writes to '{name}', which outlives the call", advice)


_RANDOM = {"numpy.random", "random", "_random", "secrets", "uuid"}
_IO = {
    *("os", "posix", "nt", "genericpath", "pathlib", "glob", "shutil", "tempfile", "io", "_io"),
    *("time", "datetime", "logging", "pprint", "tqdm", "matplotlib", "sqlite3", "queue"),
    *("socket", "_socket", "subprocess", "urllib", "urllib3", "http", "requests", "httpx"),
}
_IO_FUNCTIONS = (
    *(print, input, open, breakpoint),
    *(np.save, np.savez, np.savez_compressed, np.savetxt),
    *(np.load, np.loadtxt, np.genfromtxt, np.fromfile, np.memmap),
)


def module_of(function: Any) -> str:
    """Where a callable was written, whatever `functools.wraps` has made it claim."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    is_own = isinstance(function, type) or not hasattr(function, "__wrapped__")
    return str(getattr(function, "__module__", None) if is_own else type(function).__module__)


def _modules_of(value: Any) -> set[str]:
    """The packages that define a function, a method or an object's class and its bases."""
    owner = value.__self__ if isinstance(value, BuiltinMethodType | MethodType) else value
    if isinstance(owner, ModuleType):
        names = [owner.__name__]
    else:
        names = [kind.__module__ for kind in type(owner).__mro__]
        names += [module_of(value)] if callable(value) else []
    return {".".join(str(name).split(".")[:depth]) for name in names for depth in (1, 2)}


def effect_of(value: Any, name: str) -> Effect | None:
    """What using a function or object from a library amounts to, if it is known to matter."""
    modules = _modules_of(value)
    if modules & _RANDOM:
        advice = "draw the numbers outside and pass them in"
        return Effect(Purity.OUTSIDE_MUTATION, f"draws random numbers with {name}", advice)
    if modules & _IO or any(value is function for function in _IO_FUNCTIONS):
        return Effect(Purity.IO, f"does I/O with {name}", "do that outside the function")
    if isinstance(value, Iterator):
        advice = "take the next value outside and pass it in"
        return Effect(Purity.OUTSIDE_MUTATION, f"advances the iterator '{name}'", advice)
    return None
