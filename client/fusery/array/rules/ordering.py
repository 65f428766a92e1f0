"""Sorting and searching."""

import functools
from typing import Any

import numpy as np

from fusery.array.convert import asarray, floating, promoted, provided
from fusery.array.sizing import alike, at_least
from fusery.array.table import implements
from fusery.array.tensor import Tensor, traced
from fusery.errors import ShapeError
from fusery.graph import ops
from fusery.graph.primitives import ArgSort
from fusery.graph.spec import FLOAT64, INT64
from fusery.sizes import largest


@implements(np.argsort)
def argsort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    """Always stable, which is one of the orders that any other kind may give."""
    np.sort([], kind=kind, order=order, stable=stable)  # which checks them
    x = asarray(a)
    x = x.ravel() if axis is None or not x.ndim else x
    return Tensor(ArgSort(ops.normalize_axis(axis or 0, x.ndim))(x.node))


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, *args: Any, **kwargs: Any) -> Any:
    x = asarray(a).ravel() if axis is None else asarray(a)
    return np.take_along_axis(x, argsort(x, axis or 0, *args, **kwargs), axis or 0)


def _partition(
    by: Any, a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> Any:
    """A sorted array is partitioned at every position."""
    np.partition([0], 0, kind=kind, order=order)  # type: ignore[call-overload]
    result, places = by(a, axis), asarray(kth)
    size = result.shape[axis or 0]
    inside = (-size <= places) & (places < size) if result.size else True
    return provided(inside, result, f"kth is out of range for an axis of size {size}")


implements(np.partition)(functools.partial(_partition, sort))
implements(np.argpartition)(functools.partial(_partition, argsort))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    first, *rest = alike([asarray(key) for key in keys])
    if any(key.shape != first.shape for key in rest):
        raise ShapeError("the keys of np.lexsort must have one shape")
    order = argsort(first, axis)
    for key in rest if first.ndim else ():
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order.reshape(first.shape)


def _sorts_before(a: Any, b: Any) -> Any:
    return (a < b) | (np.isnan(b) & ~np.isnan(a))


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """A binary search, unrolled: each step settles one bit of every position."""
    if side not in ("left", "right"):
        raise ValueError(f"side is 'left' or 'right', not {side!r}")
    ordered, values = map(Tensor, promoted(asarray(a), asarray(v)))
    if ordered.ndim != 1:
        raise ShapeError(f"np.searchsorted searches a vector, not {ordered.node.spec}")
    ordered = ordered if sorter is None else ordered[sorter]
    position: Any = Tensor(ops.full(values.shape, 0, INT64))
    for bit in reversed(range(largest(ordered.size).bit_length())):
        further = np.minimum(position + (1 << bit), traced(ordered.size))
        last = ordered[further - 1]
        passed = _sorts_before(last, values) if side == "left" else ~_sorts_before(values, last)
        position = np.where(passed, further, position)
    return position


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = asarray(bins), "left" if right else "right"
    rising, falling = searchsorted(edges, x, side), edges.size - searchsorted(edges[::-1], x, side)
    rises, falls = (~_sorts_before(line[1:], line[:-1]).any() for line in (edges, edges[::-1]))
    return np.where(provided(rises | falls, rises, "bins must rise or fall"), rising, falling)


@implements(np.isin, no_axes="array")
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    found = (asarray(element)[..., None] == asarray(test_elements).ravel()).any(-1)
    return ~found if invert else found


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    at, knots, values = (asarray(floating(a)[0], FLOAT64) for a in (x, xp, fp))
    knots, values = alike([knots, values])
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(f"np.interp needs two equal vectors, not {knots.shape} and {values.shape}")
    if period is not None:
        period = provided(period != 0, abs(period), "the period must not be 0")
        return interp(at % period, *_around(knots % period, values, period))
    knots = Tensor(at_least(2, knots.node, [0]))
    result = _between(at, knots, values) if knots.size != 1 else values[0]
    result = np.where(at < knots[0], values[0] if left is None else left, result)
    return np.where(at > knots[-1], values[-1] if right is None else right, result)


def _around(knots: Any, values: Any, period: Any) -> tuple[Any, Any]:
    """The points of one period in order, between the nearest of the periods on either side."""
    order = argsort(knots)
    knots, values = knots[order], values[order]
    knots = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
    return knots, np.concatenate([values[-1:], values, values[:1]])


def _between(at: Any, knots: Any, values: Any) -> Any:
    low = np.clip(searchsorted(knots, at, "right") - 1, 0, knots.size - 2)
    (x0, y0), (x1, y1) = ((knots[i], values[i]) for i in (low, low + 1))
    slope = (y1 - y0) / (x1 - x0)
    forwards, backwards = slope * (at - x0) + y0, slope * (at - x1) + y1
    # An infinity makes NaN of these, though the value may be plain from a knot or the other side.
    level = np.isnan(backwards) & (y0 == y1) & ~np.isnan(at)
    result = np.where(np.isnan(forwards), np.where((at == x0) | level, y0, backwards), forwards)
    return np.where(at == x1, np.where(backwards == y1, backwards, y1), result)  # for its gradient
