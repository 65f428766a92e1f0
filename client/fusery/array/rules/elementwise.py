"""Elementwise functions that are not ufuncs, and questions about an array's type."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusery.array import dispatch
from fusery.array.convert import (
    Axes,
    asarray,
    axes_of,
    check_cast,
    floating,
    holds_arrays,
    node_as,
    operand,
    promoted,
    result_type,
    static,
    truth,
    weak_type,
)
from fusery.array.masked import Masked, elementwise
from fusery.array.memory import ArrayMemory
from fusery.array.rules import formulas, parts
from fusery.array.rules.selecting import nonzero
from fusery.array.rules.ufuncs import loop_of, stored
from fusery.array.sizing import alike
from fusery.array.table import implements
from fusery.array.tensor import Tensor, traced
from fusery.errors import ArgumentError
from fusery.graph import complexes, ops
from fusery.graph.node import Node
from fusery.graph.primitives import Bitcast
from fusery.graph.spec import BOOL, as_dtype


@elementwise
def erf(x: Any) -> Tensor:
    """The error function, which NumPy lacks."""
    value = operand(x)
    result: Tensor = dispatch.fresh(ops.unary("erf", node_as(value, loop_of(np.tanh, [value])[0])))
    return result


@implements(np.where, no_axes="array")
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    operands = [operand(x), operand(y)]
    dtype = result_type(*operands)
    # Unlike a ufunc, np.where wraps a Python integer that does not fit.
    wrapped = [asarray(v) if weak_type(v) is int and dtype.kind in "iu" else v for v in operands]
    return ops.select(truth(condition), *[node_as(value, dtype) for value in wrapped])


@implements(np.select, no_axes="array")
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Node:
    if not len(condlist) or any(asarray(condition).dtype != BOOL for condition in condlist):
        raise TypeError("the conditions must be one boolean array or more")
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = ops.select(truth(condition), choice, result)
    return result


@implements(np.clip, as_is=True)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
    **options: Any,
) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("give a_min and a_max, or min and max, not both")
    x = asarray(a)
    bounds = {"max": min if a_min is None else a_min, "min": max if a_max is None else a_max}
    given = {fn: operand(bound) for fn, bound in bounds.items() if bound is not None}
    if dtype is None:
        dtype = result_type(x, *given.values())
    dtype = as_dtype(dtype)
    for value in (x, *given.values()):
        check_cast(value, dtype, options.get("casting", "same_kind"))
    node = ops.cast(x.node, dtype)
    for fn, bound in given.items():
        if weak_type(bound) is int and dtype.kind in "iu":
            bound = _within(bound, np.iinfo(dtype), fn)
        node = ops.binary(fn, node, node_as(bound, dtype))
    result = dispatch.fresh(node, dispatch.in_axis_order([x, *given.values()]))
    return stored(result, out, **options)


def _within(bound: Any, limits: Any, fn: str) -> Any:
    """A Python integer bound beyond the dtype's range clips nothing."""
    if not isinstance(bound, Tensor):
        return max(bound, limits.min) if fn == "max" else min(bound, limits.max)
    limit = limits.min if fn == "max" else min(limits.max, np.iinfo(np.int64).max)
    return Tensor.over(ArrayMemory(ops.binary(fn, bound.node, limit)), scalar=True, weak=True)


@implements(np.ndarray.view, as_is=True, no_axes="as given")
def view(x: Tensor, dtype: Any = None) -> Tensor:
    x = asarray(x)
    old, new = x.dtype, x.dtype if dtype is None else as_dtype(dtype)
    if new == old:
        return x.viewed(lambda whole: whole, lambda _, part: part, x.storage.strides)
    if "c" in (old.kind, new.kind):
        return parts.view_of_pairs(x, new)
    if old.kind == "b" and new.itemsize == 1:
        return x.viewed(lambda whole: ops.cast(whole, new), None, x.storage.strides)
    return x.viewed(Bitcast(new), lambda _, part: Bitcast(old)(part), x.storage.strides)


@implements(np.round, np.around)
def round_(a: Any, decimals: Any = 0) -> Any:
    x, digits = asarray(a), int(static(decimals, "the number of decimals"))
    if x.dtype.kind in "iu" and digits >= 0:
        return x
    if x.dtype.kind == "c":
        return complexes.from_parts(*(round_(part, digits).node for part in (x.real, x.imag)))
    if digits == 0:
        return np.rint(x)
    if x.dtype == BOOL:
        raise TypeError("booleans have no decimals")
    scale = 10.0 ** abs(digits)
    rounded = np.rint(x * scale) / scale if digits > 0 else np.rint(x / scale) * scale
    return rounded.astype(x.dtype)


@implements(np.fix)
def fix(x: Any) -> Any:
    return np.trunc(asarray(x))


@implements(np.nan_to_num, as_is=True)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    tensor = asarray(x).copy("K") if copy else asarray(x)
    node = result = tensor.node
    if node.spec.kind == "c":
        both = (nan_to_num(part, True, nan, posinf, neginf) for part in complexes.parts(node))
        result = complexes.from_parts(*(part.node for part in both))
    elif node.spec.kind == "f":
        largest = np.nextafter(*np.array([np.inf, 0], node.dtype))
        replacements = [
            (formulas.isnan(node), nan),
            (ops.compare("eq", node, math.inf), largest if posinf is None else posinf),
            (ops.compare("eq", node, -math.inf), -largest if neginf is None else neginf),
        ]
        for found, value in replacements:
            result = ops.select(found, node_as(operand(value), node.dtype), result)
    if copy:  # which is no write, as far as purity goes
        tensor.storage.memory.replace(result)
    elif result is not node:
        tensor.storage.store(result)
    return tensor if tensor.ndim else dispatch.fresh(tensor)


@implements(np.isposinf)
def isposinf(x: Any) -> Any:
    return asarray(x) >= np.inf


@implements(np.isneginf)
def isneginf(x: Any) -> Any:
    return asarray(x) <= -np.inf


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = operand(a), operand(b)
    y = y * 1.0 if weak_type(y) else asarray(y, result_type(y, 1.0))
    close = ((abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = alike([asarray(a1), asarray(a2)])
    if x.shape != y.shape:
        return ops.constant(False)
    return np.all((x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    """Near 0 it is the Taylor series, since the derivatives of the quotient cancel there."""
    wide, dtype = floating(x)
    angle = np.pi * wide
    square, series = angle * angle, 0.0
    for n in reversed(range(10)):
        series = 1 / math.factorial(2 * n + 1) - square * series
    return np.where(
        (abs(square) if dtype.kind == "c" else square) < 1, series, np.sin(angle) / angle
    ).astype(dtype)


@implements(np.piecewise, as_is=True)
def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Any:
    """Each function is given `x[condition]`, which refuses all but elementwise work."""
    x = asarray(x)
    if not isinstance(condlist, list | tuple):
        condlist = condlist if np.ndim(condlist) > min(x.ndim, 1) else [condlist]
    elif x.ndim and not np.ndim(condlist[0]):
        condlist = [condlist]
    conditions = [asarray(condition, BOOL) for condition in condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(operator.or_, conditions))
    if len(funclist) != len(conditions):
        raise ArgumentError("np.piecewise takes one function for each condition, or one more")
    result = np.zeros_like(x)
    for condition, f in zip(conditions, funclist):
        if not callable(f):
            result[condition] = f
        elif isinstance(piece := x[condition], Masked) or piece.size:
            result[condition] = f(piece, *args, **kw)
    return result


def _about_types(function: Any, needs_shape: bool) -> None:
    """Answer a question about shapes or dtypes by asking NumPy about arrays of the same type."""

    def example(x: Any) -> Any:
        if isinstance(x, list | tuple) and holds_arrays(x):
            x = asarray(x)
        if not isinstance(x, Tensor):
            return x
        weak = weak_type(x)
        shape = tuple(map(operator.index, x.shape)) if needs_shape else (1,) * x.ndim
        return weak() if weak else np.broadcast_to(np.zeros((), x.dtype), shape)

    @implements(function, as_is=True)
    def ask(*args: Any, **kwargs: Any) -> Any:
        named = {name: example(value) for name, value in kwargs.items()}
        return dispatch.as_literals(function(*map(example, args), **named))


_ABOUT_DTYPES = np.ndim, np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj
_INDICES_FROM = np.diag_indices_from, np.tril_indices_from, np.triu_indices_from
for _function in (*_ABOUT_DTYPES, *_INDICES_FROM):
    _about_types(_function, needs_shape=_function not in _ABOUT_DTYPES)

implements(np.shape, as_is=True)(lambda a: tuple(map(traced, asarray(a).shape)))


@implements(np.size, as_is=True)
def size(a: Any, axis: Axes = None) -> Any:
    x = asarray(a)
    return traced(math.prod(x.shape[i] for i in axes_of(axis, x.ndim)))
