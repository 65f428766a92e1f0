"""Reductions and scans, as functions and as the methods of ufuncs."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from fusery.array import table
from fusery.array.convert import Axes, asarray, axes_of, node_as, operand, static, truth
from fusery.array.rules.formulas import FORMULAS, isnan
from fusery.array.sizing import at_least
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ArgumentError, ShapeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Scan, identity
from fusery.graph.spec import BOOL, DType, accumulator, as_dtype, kind_of

_COMBINERS: dict[np.ufunc, str] = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}
_WITH_NAN: dict[np.ufunc, np.ufunc] = {np.fmax: np.maximum, np.fmin: np.minimum}
_LONGEST_UNROLLED = 512  # elements that any other ufunc combines, one node at a time


def combiner(ufunc: np.ufunc, dtype: DType) -> str | None:
    """The name under which the primitives know a ufunc as a way to combine many elements."""
    if dtype == BOOL and ufunc in (np.add, np.bitwise_or, np.multiply, np.bitwise_and):
        return "max" if ufunc in (np.add, np.bitwise_or) else "min"
    return _COMBINERS.get(ufunc if kind_of(dtype) == "f" else _WITH_NAN.get(ufunc, ufunc))


def _in_result_type(ufunc: np.ufunc, a: Any, dtype: Any, out: Any = None) -> Node:
    x = asarray(a).node
    if dtype is None and out is not None:  # NumPy works in a dtype that holds both
        given = out.dtype, x.dtype, None
        dtype = ufunc.resolve_dtypes(given, reduction=True, casting="unsafe")[0]
    return ops.cast(x, as_dtype(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype))


def _unrolled(ufunc: np.ufunc, x: Node, axis: int) -> list[Node]:
    """The running results along an axis, each with that axis at size 1."""
    if not 0 < x.shape[axis] <= _LONGEST_UNROLLED:
        raise UnsupportedError(
            f"np.{ufunc.__name__} combines 1 to {_LONGEST_UNROLLED} elements, not {x.shape[axis]}",
            hint=table.CALL_OUTSIDE,
        )
    parts = [Tensor(ops.slice_axis(x, axis, i, i + 1)) for i in range(x.shape[axis])]
    return [part.node for part in itertools.accumulate(parts, ufunc)]


def _neutral(ufunc: np.ufunc, dtype: DType) -> Any:
    """The element that changes nothing, or None."""
    if fn := combiner(ufunc, dtype):
        return identity(fn, dtype)
    if ufunc in _WITH_NAN:
        return math.nan
    return None if ufunc.identity is None else np.array(ufunc.identity).astype(dtype)


def _combined(ufunc: np.ufunc, x: Node, axes: tuple[int, ...]) -> Node | None:
    """The reduction with its axes kept, if it can be done in any order."""
    if fn := combiner(ufunc, x.dtype):
        return ops.reduce(fn, x, axes, keepdims=True)
    if ufunc in _WITH_NAN:
        fn, missing = _COMBINERS[_WITH_NAN[ufunc]], isnan(x)
        best = ops.reduce(fn, ops.select(missing, identity(fn, x.dtype), x), axes, keepdims=True)
        return ops.select(ops.reduce("min", missing, axes, keepdims=True), math.nan, best)
    if ufunc is np.logaddexp:
        wide = asarray(x, accumulator(x.dtype))
        peak = wide.max(axes, keepdims=True, initial=-np.inf)
        peak = np.where(np.isfinite(peak), peak, 0)
        return asarray(np.log(np.exp(wide - peak).sum(axes, keepdims=True)) + peak, x.dtype).node
    return None


def _one_by_one(ufunc: np.ufunc, x: Node, axes: tuple[int, ...], start: Node | None) -> Node:
    """The same for any ufunc, from `start` or else from its identity, if it has one."""
    ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axes, x.dtype)  # which may take only one axis
    shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
    rest = [i for i in range(x.ndim) if i not in axes]
    rows = ops.reshape(
        ops.transpose(x, [*axes, *rest]), [math.prod(x.shape[i] for i in axes), *shape]
    )
    if start is None and ufunc.identity is not None and rows.shape[0] < 2:  # else it shows nowhere
        start = ops.constant(_neutral(ufunc, x.dtype))
    if start is not None:
        rows = ops.concat([ops.broadcast_to(start, [1, *shape]), rows], 0)
    return ops.reshape(_unrolled(ufunc, rows, 0)[-1], shape)


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Axes = 0,
    dtype: Any = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Node:
    x = _in_result_type(ufunc, array, dtype, out)
    axes = axes_of(None if not x.ndim and axis in (0, -1) else axis, x.ndim)
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    if initial is None and ufunc.identity is None:
        if any(x.shape[i] == 0 for i in axes):
            name = ufunc.__name__
            raise ShapeError(
                f"the {name} of no elements is undefined", hint="np.max and np.min take initial="
            )
        x = at_least(1, x, axes)
        if where is not True:
            raise ArgumentError(f"a {ufunc.__name__} with where= needs initial= too")
    if where is not True:
        if (neutral := _neutral(ufunc, x.dtype)) is None:
            raise UnsupportedError(f"np.{ufunc.__name__}.reduce takes no where= here")
        x = ops.select(ops.broadcast_to(truth(where), x.shape), x, neutral)
    start = None if initial is None else node_as(operand(initial), x.dtype)
    if (result := _combined(ufunc, x, axes)) is None:
        result = _one_by_one(ufunc, x, axes, start)
    elif start is not None:
        result = FORMULAS[ufunc](result, start)
    return result if keepdims else ops.reshape(result, kept)


@implements(np.ufunc.accumulate)
def accumulate(
    ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, *, out: Any = None
) -> Node:
    x = _in_result_type(ufunc, array, dtype, out)
    (axis,) = axes_of(axis, x.ndim)
    if fn := combiner(ufunc, x.dtype):
        return Scan(fn, axis)(x)
    return ops.concat(_unrolled(ufunc, x, axis), axis) if x.shape[axis] else x


@implements(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Node:
    x, starts = asarray(array).node, static(indices, "the segments of reduceat").tolist()
    if not all(0 <= start < x.shape[axis] for start in starts):
        raise IndexError(f"the segments {starts} do not all start inside {x.spec}")
    stops = [max(start + 1, stop) for start, stop in zip(starts, [*starts[1:], x.shape[axis]])]
    segments = [ops.slice_axis(x, axis, start, stop) for start, stop in zip(starts, stops)]
    if not segments:
        return _in_result_type(ufunc, ops.slice_axis(x, axis, 0, 0), dtype)
    # Unlike reduce, this starts from a segment's first element, not from the identity.
    segments = [_in_result_type(ufunc, segment, dtype) for segment in segments]
    axis = ops.normalize_axis(axis, x.ndim)
    parts = [_combined(ufunc, x, (axis,)) or _unrolled(ufunc, x, axis)[-1] for x in segments]
    return ops.concat(parts, axis)


def _total(
    ufunc: np.ufunc,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    out: Any = None,
    **options: Any,
) -> Node:
    return reduce(ufunc, a, axis, dtype, out=out, **options)


def _running(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, *, out: Any = None
) -> Node:
    x = asarray(a)
    return accumulate(
        ufunc, x.ravel() if axis is None or not x.ndim else x, axis or 0, dtype, out=out
    )


def _cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Node:
    if axis is None and asarray(x).ndim > 1:
        raise ValueError("an array of several axes needs axis=")
    result = _running(ufunc, x, axis, dtype)
    before = [int(include_initial and i == (axis or 0) % result.ndim) for i in range(result.ndim)]
    return ops.pad(result, before, [0] * result.ndim, ufunc.identity)


def _position(fn: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    x = asarray(a).node
    flat = ops.ravel(x) if axis is None or not x.ndim else x
    (along,) = axes_of(axis or 0, flat.ndim)
    if flat.shape[along] == 0:
        raise ShapeError(f"the arg{fn} of no elements is undefined")
    found = ops.arg_reduce(fn, at_least(1, flat, [along]), along, keepdims)
    return found if flat is x else ops.reshape(found, (1,) * x.ndim if keepdims else ())


def _without_nan(function: Any, neutral: float) -> Any:
    def apply(a: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        x = asarray(a)
        if x.node.spec.kind in "fc":
            x = asarray(np.where(np.isnan(x), neutral, x))
        return function(x, *args, out=out, **kwargs)

    return apply


_PARTIALS: dict[tuple[Any, ...], tuple[Any, Any]] = {
    (np.sum,): (_total, np.add),
    (np.prod,): (_total, np.multiply),
    (np.max, np.amax): (_total, np.maximum),
    (np.min, np.amin): (_total, np.minimum),
    (np.nanmax,): (_total, np.fmax),
    (np.nanmin,): (_total, np.fmin),
    (np.any,): (_total, np.logical_or),
    (np.all,): (_total, np.logical_and),
    (np.cumsum,): (_running, np.add),
    (np.cumprod,): (_running, np.multiply),
    (np.cumulative_sum,): (_cumulative, np.add),
    (np.cumulative_prod,): (_cumulative, np.multiply),
    (np.argmax,): (_position, "max"),
    (np.argmin,): (_position, "min"),
}
for _functions, (_rule, _first) in _PARTIALS.items():
    implements(*_functions)(functools.partial(_rule, _first))

implements(np.nansum)(_without_nan(np.sum, 0))
implements(np.nanprod)(_without_nan(np.prod, 1))
implements(np.nancumsum)(_without_nan(np.cumsum, 0))
implements(np.nancumprod)(_without_nan(np.cumprod, 1))
implements(np.nanargmax)(_without_nan(np.argmax, -np.inf))
implements(np.nanargmin)(_without_nan(np.argmin, np.inf))


@implements(np.ptp)
def ptp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    x = asarray(a)
    return x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return reduce(np.add, truth(a), axis, keepdims=keepdims)
