"""Functions that make arrays. In a traced function these give tensors, which can be written to."""

import functools
import math
from typing import Any

import numpy as np

from fusery.array import convert, dispatch, lazy, recording
from fusery.array.convert import node_as, operand, result_type, static
from fusery.array.layout import Layout, order_of
from fusery.array.memory import ArrayMemory
from fusery.array.rules import shapes
from fusery.array.rules.joining import below_diagonal
from fusery.array.sizing import depends_on_data, shape_of, size_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor, traced
from fusery.errors import UnsupportedError
from fusery.graph import ops
from fusery.graph.spec import FLOAT64, INT64, as_dtype
from fusery.sizes import is_open, maximum


@implements(np.full, creates=True)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    if (order := order_of(order, "C")) not in ("C", "F"):
        raise ValueError(f"order is 'C' or 'F', not {order!r}")
    value = operand(fill_value)
    node = convert.asarray(value).node if dtype is None else node_as(value, as_dtype(dtype))
    node = ops.broadcast_to(node, shape_of(shape))
    return Tensor.over(ArrayMemory.strided(node, Layout(node.shape, None).of_copy(order)))


def _filled(value: int, shape: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return full(shape, value, FLOAT64 if dtype is None else dtype, order)


@implements(np.full_like, creates=True)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tensor:
    x = convert.asarray(a)
    dtype, order = x.dtype if dtype is None else dtype, order_of(order, "K")
    node = full(x.shape if shape is None else shape, fill_value, dtype).node
    model = x.layout
    if node.shape != x.shape:  # whose layout is known only if that of x is plain
        order = "C" if order != "F" and model.is_contiguous("C") else order
        model = Layout(node.shape, None)
    return Tensor.over(ArrayMemory.strided(node, model.of_copy(order)))


def _filled_like(value: int, a: Any, dtype: Any = None, order: str = "K", **options: Any) -> Tensor:
    return full_like(a, value, dtype, order, **options)


implements(np.zeros, np.empty, creates=True)(functools.partial(_filled, 0))
implements(np.ones, creates=True)(functools.partial(_filled, 1))
implements(np.zeros_like, np.empty_like, creates=True)(functools.partial(_filled_like, 0))
implements(np.ones_like, creates=True)(functools.partial(_filled_like, 1))


def count_to(size: int) -> Any:
    return Tensor(ops.iota([size], 0))


@implements(np.arange, creates=True)
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    bounds = (0, start, step) if stop is None else (start, stop, 1 if step is None else step)
    start, stop, step = bounds
    if _is_open_integer(start) or _is_open_integer(stop):
        return _open_range(start, stop, step, dtype)
    start, stop, step = (static(bound, "the length of np.arange")[()] for bound in bounds)
    dtype = as_dtype(np.result_type(start, stop, step, INT64) if dtype is None else dtype)
    whole = all(bound.dtype.kind in "iu" for bound in (start, stop, step))
    if whole and dtype.kind in "iuf":
        size = len(range(start, stop, step))
        return _from_counter(size, int(start), int(step)).astype(dtype)
    if dtype == FLOAT64:
        start, stop, step = float(start), float(stop), float(step)
        size = max(math.ceil((stop - start) / step), 0)
        return _from_counter(size, start, (start + step) - start).astype(dtype)
    return Tensor(recording.literal(np.arange(start, stop, step, dtype=dtype)))


def _is_open_integer(x: Any) -> bool:
    x = traced(x)
    return isinstance(x, Tensor) and x.dtype.kind in "iu" and not lazy.is_known(x.node)


def _open_range(start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    step = static(step, "the step of np.arange")[()]
    first, last = (convert.asarray(end) for end in (start, stop))
    if first.ndim or last.ndim or not step:
        raise ValueError("it takes numbers, and a step that is not 0")
    if np.result_type(first.dtype, last.dtype, step, INT64) != INT64:
        raise UnsupportedError("np.arange to a traced end takes integers", hint="use np.linspace")
    first, last = first.astype(INT64), last.astype(INT64)
    span = last - first if step > 0 else first - last
    if recording.is_exact() and depends_on_data(span):
        span = np.maximum(span, 0)
    size = (maximum(size_of(span), 0) + abs(int(step)) - 1) // abs(int(step))
    counter = _from_counter(size, 0, int(step))
    is_from_0 = type(start) is int and not start
    return (counter if is_from_0 else counter + first).astype(INT64 if dtype is None else dtype)


def _from_counter(size: int, start: float, step: float) -> Any:
    scaled = count_to(size) if step == 1 else count_to(size) * step
    return scaled + start if start else scaled


@implements(np.linspace, creates=True)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    ends, (num,) = (operand(start), operand(stop)), shape_of(num)
    working = result_type(*ends, 1.0)
    first, last = (Tensor(node_as(end, working)) for end in ends)
    span, intervals = last - first, num - 1 if endpoint else num
    if is_open(num):  # which may be 1, where there is no step
        if retstep:
            ops.require(span.node, 1, intervals)
        intervals = maximum(intervals, 1)
    step = span / intervals if intervals > 0 else Tensor(ops.constant(math.nan))
    counter = count_to(num).astype(working).reshape((num,) + (1,) * span.ndim)
    result = counter * (step if intervals > 0 else span) + first
    if step.ndim and intervals > 0:  # NumPy scales all lines so, if one of them stands still
        result = np.where((step == 0).any(), counter / intervals * span + first, result)
    if endpoint and intervals > 0:
        result = np.where(count_to(num).reshape(counter.shape) == intervals, last, result)
    if dtype is not None:
        result = (np.floor(result) if as_dtype(dtype).kind in "iu" else result).astype(dtype)
    result = np.moveaxis(dispatch.fresh(result, dispatch.copy_by_rows(ends)), 0, axis)
    return (result, step) if retstep else result


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):  # it broadcasts against the ends
        start, stop, base = shapes.broadcast_arrays(start, stop, base)
    powers = np.power(base, linspace(start, stop, num, endpoint))
    return convert.asarray(shapes.moveaxis(powers, 0, axis), dtype)


@implements(np.eye, creates=True)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C") -> Any:
    rows, columns = shape_of((N, N if M is None else M))
    return full(
        (rows, columns), count_to(columns) == count_to(rows)[:, None] + k, dtype or float, order
    )


implements(np.identity, creates=True)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.tri, creates=True)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows, columns = shape_of((N, N if M is None else M))
    return below_diagonal(rows, columns, k).astype(dtype)


@implements(np.meshgrid, creates=True)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids: Any = [
        convert.asarray(x).reshape([-1 if i == axis else 1 for i in range(len(xi))])
        for x, axis in zip(xi, axes)
    ]
    grids = tuple(grids) if sparse else shapes.broadcast_arrays(*grids)
    return dispatch.fresh(grids) if copy else grids


@implements(np.fromfunction, creates=True)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    sizes = shape_of(shape)
    grids = [Tensor(ops.iota(sizes, axis)).astype(dtype) for axis in range(len(sizes))]
    return function(*grids, **kwargs)


@implements(np.indices, as_is=True)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [count_to(size).astype(dtype) for size in shape_of(dimensions)]
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grids if sparse else np.stack(grids)


@implements(np.diag_indices)
def diag_indices(n: Any, ndim: int = 2) -> Any:
    return (count_to(size_of(n)),) * ndim


implements(np.tril_indices)(lambda n, k=0, m=None: np.nonzero(tri(n, m, k, bool)))
implements(np.triu_indices)(lambda n, k=0, m=None: np.nonzero(~tri(n, m, k - 1, bool)))


@implements(np.vander, row_major=True)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    column = convert.asarray(x)
    if column.ndim != 1:
        raise ValueError(f"it takes a vector, not {column.node.spec}")
    column = column.astype(np.promote_types(column.dtype, INT64))[:, None]
    factors = np.where(count_to(column.shape[0] if N is None else size_of(N)) == 0, 1, column)
    powers = np.cumprod(factors, 1)
    return powers if increasing else powers[:, ::-1]
