"""Reductions and scans, as functions and as the methods of ufuncs."""

import functools
import itertools
from typing import Any

import numpy as np

from fusery.array.convert import Axes, asarray, axes_of, node_as, operand, static, truth
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Scan, identity
from fusery.graph.spec import BOOL, DType, as_dtype

_COMBINERS: dict[np.ufunc, str] = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}
_LONGEST_UNROLLED = 512  # elements that any other ufunc combines, one node at a time


def combiner(ufunc: np.ufunc, dtype: DType) -> str | None:
    """The name under which the primitives know a ufunc as a way to combine many elements."""
    if dtype == BOOL and ufunc in (np.add, np.bitwise_or, np.multiply, np.bitwise_and):
        return "max" if ufunc in (np.add, np.bitwise_or) else "min"
    return _COMBINERS.get(ufunc)


def _in_result_type(ufunc: np.ufunc, a: Any, dtype: Any) -> Node:
    x = asarray(a).node
    return ops.cast(x, as_dtype(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype))


def _unrolled(ufunc: np.ufunc, x: Node, axis: int) -> list[Node]:
    """The running results along an axis, each with that axis at size 1."""
    if not 0 < x.shape[axis] <= _LONGEST_UNROLLED:
        raise UnsupportedError(
            f"np.{ufunc.__name__} combines 1 to {_LONGEST_UNROLLED} elements, not {x.shape[axis]}",
            hint="write it with np.sum, np.prod, np.max, np.min or their running forms",
        )
    parts = [Tensor(ops.slice_axis(x, axis, i, i + 1)) for i in range(x.shape[axis])]
    return [part.node for part in itertools.accumulate(parts, ufunc)]


def _combined(ufunc: np.ufunc, x: Node, axes: tuple[int, ...]) -> Node:
    if fn := combiner(ufunc, x.dtype):
        return ops.reduce(fn, x, axes, keepdims=True)
    tensor = Tensor(x)
    if ufunc in (np.fmax, np.fmin):
        fn, missing = "max" if ufunc is np.fmax else "min", np.isnan(tensor)
        best = reduce(getattr(np, f"{fn}imum"), x, axes, keepdims=True, where=~missing)
        return asarray(
            np.where(missing.all(axes, keepdims=True), np.nan, Tensor(best)), x.dtype
        ).node
    if ufunc is np.logaddexp:
        peak = tensor.max(axes, keepdims=True, initial=-np.inf)
        peak = np.where(np.isfinite(peak), peak, 0)
        return asarray(np.log(np.exp(tensor - peak).sum(axes, keepdims=True)) + peak).node
    for axis in axes:
        x = _unrolled(ufunc, x, axis)[-1]
    return x


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Axes = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Node:
    x = _in_result_type(ufunc, array, dtype)
    axes = axes_of(None if not x.ndim and axis in (0, -1) else axis, x.ndim)
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    if initial is None and ufunc.identity is None and any(x.shape[i] == 0 for i in axes):
        raise ShapeError(f"the {ufunc.__name__} of no elements is undefined", hint="pass initial=")
    fn = combiner(ufunc, x.dtype)
    if fn is None and (where is not True or initial is not None):
        raise UnsupportedError(f"np.{ufunc.__name__}.reduce takes no where= or initial= here")
    if fn and where is not True:
        x = ops.select(ops.broadcast_to(truth(where), x.shape), x, identity(fn, x.dtype))
    result = _combined(ufunc, x, axes)
    if fn and initial is not None:
        result = ops.binary(fn, result, node_as(operand(initial), x.dtype))
    return result if keepdims else ops.reshape(result, kept)


@implements(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Node:
    x = _in_result_type(ufunc, array, dtype)
    (axis,) = axes_of(axis, x.ndim)
    if fn := combiner(ufunc, x.dtype):
        return Scan(fn, axis)(x)
    return ops.concat(_unrolled(ufunc, x, axis), axis)


@implements(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Node:
    x, starts = asarray(array).node, static(indices, "the segments of reduceat").tolist()
    if not all(0 <= start < x.shape[axis] for start in starts):
        raise IndexError(f"the segments {starts} do not all start inside {x.spec}")
    stops = [max(start + 1, stop) for start, stop in zip(starts, [*starts[1:], x.shape[axis]])]
    segments = [ops.slice_axis(x, axis, start, stop) for start, stop in zip(starts, stops)]
    return ops.concat([reduce(ufunc, x, axis, dtype, keepdims=True) for x in segments], axis)


def _total(
    ufunc: np.ufunc,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Node:
    return reduce(ufunc, a, axis, dtype, keepdims=keepdims, initial=initial, where=where)


def _running(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, *, include_initial: bool = False
) -> Node:
    x = asarray(a)
    x, axis = (x.ravel(), 0) if axis is None or not x.ndim else (x, axis)
    result = accumulate(ufunc, x, axis, dtype)
    before = [int(include_initial and i == axis % x.ndim) for i in range(x.ndim)]
    return ops.pad(result, before, [0] * x.ndim, ufunc.identity)


def _position(fn: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    x = asarray(a).node
    flat = ops.reshape(x, (x.spec.size,)) if axis is None or not x.ndim else x
    (along,) = axes_of(axis or 0, flat.ndim)
    if flat.shape[along] == 0:
        raise ShapeError(f"the arg{fn} of no elements is undefined")
    found = ops.arg_reduce(fn, flat, along, keepdims)
    return found if flat is x else ops.reshape(found, (1,) * x.ndim if keepdims else ())


def _without_nan(function: Any, neutral: float) -> Any:
    def apply(a: Any, *args: Any, **kwargs: Any) -> Any:
        x = asarray(a)
        if x.node.spec.kind == "f":
            x = asarray(np.where(np.isnan(x), neutral, x))
        return function(x, *args, **kwargs)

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
    (np.cumsum, np.cumulative_sum): (_running, np.add),
    (np.cumprod, np.cumulative_prod): (_running, np.multiply),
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
