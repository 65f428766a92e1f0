"""The NumPy functions that work on tensors, and advice about those that cannot."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fusery.errors import UnsupportedError
from fusery.graph.node import current_origin

F = TypeVar("F", bound=Callable[..., Any])
# What a result without axes is, where the usual (a view, or else a scalar) is not NumPy's.
NoAxes: TypeAlias = Literal["array", "as given"] | None


class Rule(NamedTuple):
    function: Callable[..., Any]
    as_is: bool  # it returns views, or no array, so its result is not made into a new array
    row_major: bool  # NumPy's result is row-major whatever the layout of the operands
    creates: bool  # it applies even when no argument is a tensor
    no_axes: NoAxes


RULES: dict[Any, Rule] = {}


_dispatchers: list[Callable[..., Any]] = []


def dispatcher(function: F) -> F:
    """Enter what applies the rules. Like them it makes tensors, so a tensor finds it here."""
    _dispatchers.append(function)
    return function


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _dispatchers[-1](function, *args, **kwargs)


def implements(
    *functions: Any,
    as_is: bool = False,
    row_major: bool = False,
    creates: bool = False,
    no_axes: NoAxes = None,
) -> Callable[[F], F]:
    """Enter a function in the table. It may return nodes or tensors, and need not take `out`."""

    def enter(function: F) -> F:
        rule = Rule(function, as_is or creates, row_major, creates, no_axes)
        RULES.update(dict.fromkeys(functions, rule))
        return function

    return enter


CALL_OUTSIDE = "call it outside and pass the result in, or write it with supported functions"


def name_of(function: Any) -> str:
    if function in (operator.getitem, operator.setitem):
        return "indexing"
    if isinstance(function, np.ufunc) and function.__name__ not in vars(np):  # such as SciPy's
        return function.__name__
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{getattr(function, '__name__', function)}".replace("numpy.", "np.", 1)


def unsupported(function: Any) -> UnsupportedError:
    if isinstance(function, np.vectorize):
        hint = "call the function on whole arrays, with np.where in place of `if`"
        return UnsupportedError("np.vectorize cannot be traced", hint=hint, where=current_origin())
    problem = f"{name_of(function)} is not supported on traced arrays"
    return UnsupportedError(problem, hint=CALL_OUTSIDE, where=current_origin())
