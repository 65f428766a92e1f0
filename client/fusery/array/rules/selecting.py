"""Functions whose result's length depends on the data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusery.array import dispatch
from fusery.array.convert import asarray
from fusery.array.rules.shapes import moveaxis
from fusery.array.sizing import measure
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.graph import ops, selections
from fusery.graph.node import Node


def _selects(function: Any) -> Callable[[Any], Any]:
    """Enter a rule. Of literals the result is a literal, which may decide shapes in turn."""

    def enter(rule: Any) -> Any:
        @implements(function, as_is=True)
        @functools.wraps(rule)
        def apply(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            known = dispatch.folded((args, kwargs))
            if known is None:
                result = rule(*args, **kwargs)
            else:
                result = dispatch.as_literals(function(*known[0], **known[1]))
            return result if out is None else dispatch.write_out(out, result)

        return apply

    return enter


@_selects(np.nonzero)
def nonzero(a: Any) -> tuple[Tensor, ...]:
    x = asarray(a).node
    if not x.ndim:
        raise ValueError("it takes an array with axes")
    return tuple(map(Tensor, selections.nonzero(x, measure)))


@_selects(np.flatnonzero)
def flatnonzero(a: Any) -> Tensor:
    return Tensor(selections.flat_nonzero(asarray(a).node, measure))


@_selects(np.argwhere)
def argwhere(a: Any) -> Any:
    x = asarray(a)
    return np.stack(nonzero(np.atleast_1d(x)))[: x.ndim].T


@_selects(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if asarray(condition).ndim != 1:
        raise ValueError("the condition must be a vector")
    return np.take(asarray(a), flatnonzero(condition), axis)


@_selects(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(asarray(condition).ravel(), arr)


@_selects(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = asarray(ar)
    if axis is None or (x.ndim == 1 and ops.normalize_axis(axis, 1) == 0):
        found = selections.unique(x.ravel().node, equal_nan, measure)
        values, inverse = Tensor(found.values), ops.reshape(found.inverse, x.shape)
    else:  # where NumPy tells all NaNs apart
        found = selections.unique(moveaxis(x, axis, 0).node, False, measure)
        values, inverse = moveaxis(found.values, 0, axis), found.inverse
    parts: list[tuple[Node, bool]] = [
        (found.indices, return_index),
        (inverse, return_inverse),
        (found.counts, return_counts),
    ]
    asked = [Tensor(node) for node, is_wanted in parts if is_wanted]
    return (values, *asked) if asked else values


def _named_unique(function: Any, *flags: bool) -> None:
    named = type(function([0]))
    _selects(function)(lambda x: named(*unique(x, *flags, equal_nan=False)))


_selects(np.unique_values)(lambda x: unique(x, equal_nan=False))
_named_unique(np.unique_inverse, False, True)
_named_unique(np.unique_counts, False, False, True)
_named_unique(np.unique_all, True, True, True)


@_selects(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(np.concatenate([asarray(ar1), asarray(ar2)], None))


@_selects(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    x = asarray(ar1).ravel() if assume_unique else unique(ar1)
    return extract(np.isin(x, asarray(ar2), invert=True), x)
