"""Functions that copy elements into a new array: joining, repeating and triangles."""

import math
import operator
from typing import Any

import numpy as np

from fusery.array import lazy, recording
from fusery.array.convert import (
    Axes,
    asarray,
    axes_of,
    check_cast,
    integers,
    node_as,
    operand,
    result_type,
    static,
)
from fusery.array.rules import shapes
from fusery.array.sizing import alike, measure, shape_of, size_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError
from fusery.graph import axes as graph_axes
from fusery.graph import ops, selections
from fusery.graph.node import Node
from fusery.graph.spec import BOOL, INT64, as_dtype
from fusery.sizes import is_open, maximum


@implements(np.concatenate)
def concatenate(
    arrays: Any,
    axis: int | None = 0,
    *,
    out: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Node:
    if out is not None and dtype is not None:
        raise TypeError("out= and dtype= cannot both be given")
    parts = [operand(a) for a in arrays]
    dtype = result_type(*parts) if dtype is None else as_dtype(dtype)
    dtype = dtype if out is None else out.dtype
    for part in parts:
        check_cast(part, dtype, casting)
    nodes = [node_as(part, dtype) for part in parts]
    if axis is None:
        nodes, axis = [ops.ravel(x) for x in nodes], 0
    return ops.concat(nodes, axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, out: Any = None, **options: Any) -> Node:
    if isinstance(arrays, Tensor) and arrays.ndim and out is None and not options:
        return asarray(shapes.moveaxis(arrays, 0, axis)).node
    tensors = alike([asarray(a) for a in arrays])
    if len(found := {x.shape for x in tensors}) > 1:
        raise ShapeError(f"np.stack needs arrays of one shape, not {sorted(found, key=str)}")
    return concatenate([shapes.expand_dims(x, axis) for x in tensors], axis, out=out, **options)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> Node:
    return concatenate([np.atleast_2d(asarray(a)) for a in tup], 0, **options)


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Node:
    parts = [np.atleast_1d(asarray(a)) for a in tup]
    return concatenate(parts, min(parts[0].ndim - 1, 1), **options)


@implements(np.dstack)
def dstack(tup: Any) -> Node:
    return concatenate([np.atleast_3d(asarray(a)) for a in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Node:
    parts = [asarray(a) for a in tup]
    return concatenate([x.reshape(x.size, 1) if x.ndim < 2 else x for x in parts], 1)


@implements(np.block, no_axes="array")
def block(arrays: Any) -> Node:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if isinstance(item, list) else asarray(item).ndim

    def join(item: Any) -> Node:
        if isinstance(item, list):
            if len(set(map(depth, item))) > 1:
                raise ValueError("the lists must be nested to one depth")
            return concatenate([join(part) for part in item], -depth(item))
        x = asarray(item).node
        return ops.reshape(x, (1,) * (ndim - x.ndim) + x.shape)

    ndim = max(depth(arrays), rank(arrays))
    return join(arrays)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Node:
    return concatenate([asarray(arr), asarray(values)], axis)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    x, axis = (asarray(arr).ravel(), 0) if axis is None else (asarray(arr), axis)
    is_known = isinstance(obj, slice) or lazy.is_known(asarray(obj).node)
    if is_open(x.shape[axis]) or not is_known:
        return ops.take(x.node, _all_but(obj, x.shape[axis]), axis)
    which = obj if isinstance(obj, slice) else static(obj, "np.delete")
    kept = Tensor(recording.literal(np.delete(range(x.shape[axis]), which).astype(INT64)))
    return x[(*[slice(None)] * ops.normalize_axis(axis, x.ndim), kept)]


def _all_but(places: Any, size: int) -> Node:
    """The other places of an axis. How many there are depends on the data, unless one is given."""
    kept = Tensor(ops.full([size], True, BOOL))
    kept[places] = False
    if isinstance(places, slice) or asarray(places).ndim:
        return selections.flat_nonzero(kept.node, measure)
    return selections.flat_nonzero(kept.node, lambda _: maximum(size - 1, 0))


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    x, axis = (asarray(arr).ravel(), 0) if axis is None else (asarray(arr), axis)
    (axis,) = axes_of(axis, x.ndim)
    where = static(range(x.shape[axis])[obj] if isinstance(obj, slice) else obj, "np.insert")
    if where.dtype == BOOL or not where.size:
        where = np.flatnonzero(where)
    new = asarray(values, x.dtype)
    new = new.reshape((1,) * (x.ndim - new.ndim) + new.shape)
    new = new if where.ndim else shapes.moveaxis(new, 0, axis)
    size, count = x.shape[axis], new.shape[axis] if where.size == 1 else where.size
    new = shapes.broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    order = np.insert(np.arange(operator.index(size)), where, range(size, size + count))
    return ops.take(concatenate([x, new], axis), recording.literal(order), axis)


@implements(np.tile, no_axes="array")
def tile(A: Any, reps: Any) -> Node:
    x, counts = asarray(A).node, shape_of(reps)
    return graph_axes.tile(x, (1,) * (x.ndim - len(counts)) + counts)


@implements(np.repeat, row_major=True)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Node:
    x = (asarray(a).ravel() if axis is None else asarray(a)).node
    (axis,), counts = axes_of(axis or 0, x.ndim), asarray(repeats)
    if counts.size != 1 and (is_open(x.shape[axis]) or not lazy.is_known(counts.node)):
        if counts.ndim != 1 or counts.dtype.kind not in "biu":
            raise ValueError(f"the counts must be a vector of integers, not {counts.node.spec}")
        return selections.repeat(x, counts.node, axis, measure)
    if counts.size != 1:
        known = static(repeats, "the length of np.repeat")
        return ops.take(x, recording.literal(np.arange(x.shape[axis]).repeat(known)), axis)
    return graph_axes.repeat(x, axis, size_of(counts.reshape(())))


@implements(np.resize, row_major=True, no_axes="array")
def resize(a: Any, new_shape: Any) -> Any:
    a, shape = asarray(a), shape_of(new_shape)
    size = math.prod(shape)
    if not a.size:
        return ops.full(shape, 0, a.dtype)
    return Tensor(tile(a.ravel(), -(-size // maximum(a.size, 1))))[:size].reshape(shape)


@implements(np.roll, no_axes="array")
def roll(a: Any, shift: Any, axis: Axes = None) -> Node:
    x = asarray(a).node
    if axis is None:
        return ops.reshape(roll(ops.ravel(x), shift, 0), x.shape)
    shifts, axes = list(shift) if asarray(shift).ndim else [shift], integers(axis)
    for i, j in np.broadcast(range(len(shifts)), range(len(axes))):
        step, along = shifts[i], ops.normalize_axis(axes[j], x.ndim)
        size = x.shape[along]
        if isinstance(step, Tensor) or is_open(step) or is_open(size):
            positions = (Tensor(ops.iota([size], 0)) - step) % maximum(size, 1)
            x = ops.take(x, positions.node, along)
        elif size and (cut := -int(step) % size):
            halves = [ops.slice_axis(x, along, cut, None), ops.slice_axis(x, along, 0, cut)]
            x = ops.concat(halves, along)
    return x


def below_diagonal(rows: int, columns: int, k: Any) -> Any:
    """Where the column is at most the row plus k."""
    return Tensor(ops.iota((1, columns), 1)) <= Tensor(ops.iota((rows, 1), 0)) + k


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    x = asarray(m)
    return np.where(below_diagonal(x.shape[max(-2, -x.ndim)], x.shape[-1], k), x, False)


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    x = asarray(m)
    return np.where(below_diagonal(x.shape[max(-2, -x.ndim)], x.shape[-1], k - 1), False, x)


@implements(np.diag, as_is=True)
def diag(v: Any, k: Any = 0) -> Tensor:
    x, (k,) = asarray(v), integers(k)
    if x.ndim not in (1, 2):
        raise ShapeError(f"np.diag takes a vector or a matrix, not {x.node.spec}")
    if x.ndim == 2:
        return shapes.diagonal(x, k)
    square = (x.size, x.size)
    matrix = ops.select(ops.compare("eq", ops.iota(square, 0), ops.iota(square, 1)), x.node, 0)
    return Tensor(ops.pad(matrix, (max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))))


implements(np.diagflat)(lambda v, k=0: diag(asarray(v).ravel(), k))
