"""Indexing as functions: take, put and their relatives."""

import math
from typing import Any

import numpy as np

from fusery.array import dispatch
from fusery.array.convert import (
    asarray,
    check_cast,
    destination,
    node_as,
    operand,
    result_type,
    truth,
)
from fusery.array.layout import dense_strides
from fusery.array.rules.indexing import fitted
from fusery.array.sizing import shape_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError
from fusery.graph import ops
from fusery.graph.spec import BOOL, INT64, Shape


def _in_mode(indices: Any, size: int, mode: str) -> Any:
    index = asarray(indices)
    if index.dtype == BOOL or (index.dtype.kind == "f" and not index.size):  # such as []
        index = index.astype(INT64)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if index.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {index.dtype}")
    if mode == "raise":
        return index
    return index.astype(INT64) % size if mode == "wrap" else np.clip(index, 0, size - 1)


def no_negatives(index: Any, size: int) -> Any:
    """Indices for a function in which a negative one is out of range."""
    if index.dtype.kind not in "biu":
        raise TypeError(f"indices must be integers, not {index.dtype}")
    return np.where(index < 0, index.astype(INT64) - size, index.astype(INT64))


@implements(np.take, row_major=True)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    x = asarray(a)
    x = x.ravel() if axis is None or not x.ndim else x
    along = ops.normalize_axis(axis or 0, x.ndim)
    plain = isinstance(indices, int) and mode == "raise"
    return x[
        (*[slice(None)] * along, indices if plain else _in_mode(indices, x.shape[along], mode))
    ]


def _along(x: Tensor, indices: Any, axis: int) -> tuple[Tensor, ...]:
    index, axis = asarray(indices), ops.normalize_axis(axis, x.ndim)
    if index.ndim != x.ndim or index.dtype == BOOL:
        raise ShapeError(f"{x.node.spec} needs integers with as many axes, not {index.node.spec}")
    lines = [[size if i == j else 1 for j, size in enumerate(x.shape)] for i in range(x.ndim)]
    return tuple(index if i == axis else Tensor(ops.iota(line, i)) for i, line in enumerate(lines))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    x = asarray(arr).ravel() if axis is None else asarray(arr)
    return x[_along(x, indices, axis or 0)]


@implements(np.put_along_axis, as_is=True)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    x = destination(arr)
    if axis is None:
        put(x, indices, Tensor(fitted(_as_stored(values, x).node, asarray(indices).shape)))
    else:
        x[_along(x, indices, axis)] = values


@implements(np.put, as_is=True)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x = destination(a)
    flat, index = x.flatten(), _in_mode(ind, x.size, mode).ravel()
    if (values := _as_stored(v, x)).size:
        flat[index] = np.resize(values, index.shape)
        x[...] = flat.reshape(x.shape)


def _as_stored(values: Any, x: Tensor) -> Any:
    return Tensor(node_as(operand(values), x.dtype))


@implements(np.putmask, as_is=True)
def putmask(a: Any, mask: Any, values: Any) -> None:
    x = destination(a)
    if isinstance(values, Tensor) and not values.scalar:
        check_cast(values, x.dtype, "safe")
    chosen, values = asarray(mask).reshape(x.shape), _as_stored(values, x)
    if values.size:
        copyto(x, np.resize(values, x.shape), where=chosen)


@implements(np.copyto, as_is=True)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    x, value = destination(dst), operand(src)
    check_cast(value, x.dtype, casting)
    new = fitted(node_as(value, x.dtype), x.shape)
    if where is not True:
        new = ops.select(ops.broadcast_to(truth(where), x.shape), new, x.node)
    x.storage.store(new)


@implements(np.fill_diagonal, as_is=True)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x, value = destination(a), operand(val)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ShapeError(f"np.fill_diagonal needs a matrix or a cube, not {x.node.spec}")
    if wrap and x.ndim == 2:  # a tall matrix has one diagonal after another
        put(x, range(0, x.size, x.shape[1] + 1), value)
    elif np.ndim(value):
        put(x, Tensor(ops.iota([min(x.shape)], 0)) * sum(dense_strides(x.shape)), value)
    else:
        first, *rest = [Tensor(ops.iota(x.shape, axis)) for axis in range(x.ndim)]
        x[np.all(asarray([first == other for other in rest]), 0)] = value


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    options = [operand(choice) for choice in choices]
    dtype = result_type(*options)
    index = no_negatives(_in_mode(a, len(options), mode), len(options))
    index, *nodes = ops.broadcast(index.node, *[node_as(option, dtype) for option in options])
    # Only a select tells the gradient what is left out.
    stacked = asarray([np.where(Tensor(index) == i, Tensor(x), False) for i, x in enumerate(nodes)])
    return take_along_axis(stacked, Tensor(index)[None], 0)[0]


@implements(np.ix_, as_is=True)
def ix_(*args: Any) -> tuple[Tensor, ...]:
    lines = [asarray(arg) for arg in args]
    if any(line.ndim != 1 for line in lines):
        raise ShapeError("np.ix_ takes vectors")
    lines = [line.nonzero()[0] if line.dtype == BOOL else line for line in lines]
    shapes = [[-1 if i == j else 1 for j in range(len(args))] for i in range(len(args))]
    return tuple(line.reshape(shape) for line, shape in zip(lines, shapes))


@implements(np.unravel_index, as_is=True)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    """As in NumPy, the results are views of one array."""
    sizes = shape_of(shape)
    if not sizes and asarray(indices).ndim:
        raise ValueError("a shape without axes takes one index")
    index = _inside(indices, math.prod(sizes), "raise")
    parts = [index // step % size for size, step in zip(sizes, _steps(sizes, order))]
    if not parts:
        return ()
    together = dispatch.fresh(np.stack(parts, -1), dispatch.copy_by_rows([indices]))
    return tuple(np.moveaxis(together, -1, 0))


def _steps(sizes: Shape, order: str) -> Shape:
    if order not in ("C", "F"):
        raise ValueError(f"order is 'C' or 'F', not {order!r}")
    return dense_strides(sizes) if order == "C" else dense_strides(sizes[::-1])[::-1]


def _inside(indices: Any, size: int, mode: str) -> Any:
    """Indices that the program has checked against a size."""
    return take(ops.iota([size], 0), no_negatives(_in_mode(indices, size, mode), size))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    sizes = shape_of(dims)
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    axes = zip(multi_index, sizes, modes, _steps(sizes, order), strict=True)
    return sum((_inside(index, size, mode) * step for index, size, mode, step in axes), asarray(0))
