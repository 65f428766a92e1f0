"""Sorting and searching."""

from typing import Any

import numpy as np

from fusery.array.convert import asarray, floating, promoted
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError
from fusery.graph import ops
from fusery.graph.primitives import ArgSort
from fusery.graph.spec import FLOAT64, INT64


@implements(np.argsort)
def argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Always stable, which is one of the orders that any other kind may give."""
    x = asarray(a).ravel() if axis is None else asarray(a)
    return Tensor(ArgSort(ops.normalize_axis(axis or 0, x.ndim))(x.node))


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x = asarray(a).ravel() if axis is None else asarray(a)
    return np.take_along_axis(x, argsort(x, axis or 0), axis or 0)


# A sorted array is partitioned at every position.
implements(np.partition)(lambda a, kth, axis=-1: sort(a, axis))
implements(np.argpartition)(lambda a, kth, axis=-1: argsort(a, axis))


@implements(np.lexsort)
def lexsort(keys: Any) -> Any:
    first, *rest = (asarray(key) for key in keys)
    order = argsort(first)
    for key in rest:
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, -1)), -1)
    return order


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
    for bit in reversed(range(ordered.size.bit_length())):
        further = np.minimum(position + (1 << bit), ordered.size)
        last = ordered[further - 1]
        passed = _sorts_before(last, values) if side == "left" else ~_sorts_before(values, last)
        position = np.where(passed, further, position)
    return position


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = asarray(bins), "left" if right else "right"
    falling = edges.size - searchsorted(edges[::-1], x, side)
    return np.where(edges[0] > edges[-1], falling, searchsorted(edges, x, side))


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    found = (asarray(element)[..., None] == asarray(test_elements).ravel()).any(-1)
    return ~found if invert else found


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, values = (asarray(floating(a)[0], FLOAT64) for a in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(f"np.interp needs two equal vectors, not {knots.shape} and {values.shape}")
    low = np.clip(searchsorted(knots, at, "right") - 1, 0, max(knots.size - 2, 0))
    high = np.minimum(low + 1, knots.size - 1)
    slope = (values[high] - values[low]) / (knots[high] - knots[low])
    result = np.where(at == knots[-1], values[-1], slope * (at - knots[low]) + values[low])
    result = np.where(at < knots[0], values[0] if left is None else left, result)
    return np.where(at > knots[-1], values[-1] if right is None else right, result)
