"""Means, spreads and counts."""

import functools
import math
from typing import Any

import numpy as np

from fusery.array import table
from fusery.array.convert import (
    Axes,
    asarray,
    axes_of,
    floating,
    integers,
    operand,
    provided,
    result_type,
    truth,
    weak_type,
)
from fusery.array.rules.creation import linspace
from fusery.array.rules.taking import no_negatives
from fusery.array.sizing import at_least, conformed, measure, size_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor, traced
from fusery.errors import ShapeError, UnsupportedError
from fusery.graph import complexes, ops
from fusery.graph.spec import FLOAT64, FLOAT_OF, accumulator, as_dtype, kind_of
from fusery.sizes import is_open


def _count(x: Tensor, axis: Axes, keepdims: bool, where: Any) -> Any:
    if where is True:
        return traced(math.prod(x.shape[i] for i in axes_of(axis, x.ndim)))
    mask = Tensor(ops.broadcast_to(truth(where), x.shape))
    return mask.sum(axis, keepdims=keepdims).astype(result_type(x, 1.0))


def _widened(a: Any, dtype: Any) -> tuple[Any, Any]:
    if dtype is None:
        return floating(a)
    return asarray(a, accumulator(as_dtype(dtype))), dtype


@implements(np.mean)
def mean(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    x, dtype = _widened(a, dtype)
    total = x.sum(axis, x.dtype, keepdims=keepdims, where=where)
    if out is not None and kind_of(out.dtype) in ("c" if x.dtype.kind == "c" else "fc"):
        dtype = out.dtype
    elif out is not None and kind_of(x.dtype) not in "fc":
        # NumPy stores the sum there, and divides it.
        total, dtype = total.astype(out.dtype), out.dtype
    return (total / _count(x, axis, keepdims, where)).astype(dtype)


def _skipping_nan(a: Any, dtype: Any, where: Any) -> tuple[Tensor, Any]:
    """An array, and where it counts."""
    x = asarray(a)
    if kind_of(x.dtype) not in "fc":
        return x, where
    if dtype is not None and kind_of(as_dtype(dtype)) not in "fc":
        raise TypeError(f"floats need a float dtype, not {dtype}")
    present = ~np.isnan(x)
    return asarray(np.where(present, x, False)), present & np.broadcast_to(asarray(where), x.shape)


@implements(np.nanmean)
def nanmean(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    out: Any = None,
    where: Any = True,
    **options: Any,
) -> Any:
    x, where = _skipping_nan(a, dtype, where)
    return mean(x, axis, dtype, out=out, where=where, **options)


def _at_least_zero(number: Any) -> Any:
    return abs(number) * (number > 0)  # a Python number stays one


def _spread(
    root: bool,
    skips_nan: bool,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    """The variance, in two passes, or its square root."""
    if correction is not None:
        ddof = provided(operand(ddof) == 0, correction, "give ddof or correction, not both")
    if dtype is not None and kind_of(as_dtype(dtype)) != "f":
        raise UnsupportedError(f"a variance in {dtype} is not supported", hint=table.CALL_OUTSIDE)
    a, where = _skipping_nan(a, dtype, where) if skips_nan else (asarray(a), where)
    if mean is not None and dtype is None and kind_of(a.dtype) in "fc" and not skips_nan:
        dtype = result_type(a, operand(mean))
    x, dtype = _widened(a, dtype)
    centred = x - (x.mean(axis, keepdims=True, where=where) if mean is None else mean)
    squares = Tensor(complexes.squared_magnitude(centred.node))
    ddof = ddof if weak_type(ddof) else asarray(ddof, x.real.dtype)  # an unsigned one would wrap
    freedom = _at_least_zero(_count(x.real, axis, keepdims, where) - ddof)
    variance = squares.sum(axis, keepdims=keepdims, where=where) / freedom
    if skips_nan and kind_of(a.dtype) in "fc":
        variance = np.where(freedom > 0, variance, np.nan)
    return (np.sqrt(variance) if root else variance).astype(FLOAT_OF.get(dtype, dtype))


implements(np.var)(functools.partial(_spread, False, False))
implements(np.std)(functools.partial(_spread, True, False))
implements(np.nanvar)(functools.partial(_spread, False, True))
implements(np.nanstd)(functools.partial(_spread, True, True))


@implements(np.average)
def average(
    a: Any,
    axis: Axes = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x = asarray(a)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        return (result, np.full_like(result, _count(x, axis, False, True))) if returned else result
    w: Any = conformed(asarray(weights), x.shape)
    axes = axes_of(axis, x.ndim)
    if w.shape != x.shape:
        w = conformed(asarray(weights), along := tuple(x.shape[i] for i in axes))
        if axis is None or w.shape != along:
            raise ShapeError(f"weights of shape {w.shape} do not fit {x.node.spec} on axis {axis}")
        w = np.expand_dims(w.transpose(np.argsort(axes)), tuple(set(range(x.ndim)) - set(axes)))
    dtype = result_type(x, w, *[] if kind_of(x.dtype) in "fc" else [asarray(0.0)])
    scale = w.sum(axis, dtype, keepdims=keepdims)
    result = np.multiply(x, w, dtype=dtype).sum(axes, keepdims=keepdims) / scale
    return (result, np.broadcast_to(scale, result.shape)) if returned else result


@implements(np.cov, row_major=True, no_axes="array")
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    parts: Any = [asarray(part, dtype or FLOAT64) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in parts):
        raise ValueError("it takes vectors and matrices")
    first = np.atleast_2d(parts[0] if rowvar else parts[0].T)
    if not first.shape[0]:
        return Tensor(ops.full((0, 0), 0, FLOAT64))
    others: Any = [np.atleast_2d(part) for part in parts[1:]]
    for part in () if rowvar else others:  # one row would be taken for a variable
        at_least(2, part.node, [0])
    rest = [part if rowvar or part.shape[0] == 1 else part.T for part in others]
    x, ddof = np.vstack([first, *rest]), int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        weighted = centred = x - x.mean(1, keepdims=True)
        freedom = traced(x.shape[1]) - ddof
    else:
        counts, trust = (_observation_weights(w, x.shape[1]) for w in (fweights, aweights))
        w = provided(counts == np.rint(counts), counts, "fweights must be integers") * trust
        centred = (x - average(x, 1, w, keepdims=True)).astype(x.dtype)
        weighted, freedom = centred * w, w.sum() - ddof * (w * trust).sum() / w.sum()
    return (centred @ weighted.T / _at_least_zero(freedom)).squeeze()


def _observation_weights(weights: Any, count: int) -> Any:
    w = Tensor(ops.full([count], 1, FLOAT64)) if weights is None else asarray(weights, FLOAT64)
    if (w := conformed(w, (count,))).shape != (count,):
        raise ShapeError(f"weights of shape {w.shape} do not fit {count} observations")
    return provided(~(w < 0), w, "weights cannot be negative")


@implements(np.corrcoef, row_major=True)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(covariance.diagonal())
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """Given a `minlength`, that is the length, and a value that needs more is out of range."""
    length, bins = size_of(minlength), asarray(x)
    weights = None if weights is None else conformed(asarray(weights), bins.shape)
    if bins.ndim != 1 or (weights is not None and weights.shape != bins.shape):
        raise ShapeError(f"np.bincount takes a vector and as many weights, not {bins.node.spec}")
    if not length:
        length = measure((no_negatives(bins, 0).max(initial=-1) + 1).node)
    amounts = asarray(1) if weights is None or not bins.size else asarray(weights, FLOAT64)
    return _tally(length, no_negatives(bins, length), amounts)


def _tally(length: int, bins: Any, amounts: Any) -> Any:
    """Floats add up in float64, as in NumPy: one by one, float32 would stop growing at 2**24."""
    wide = asarray(amounts, FLOAT64 if kind_of(amounts.dtype) == "f" else None).node
    totals = ops.scatter("add", ops.full([length], 0, wide.dtype), wide, bins.node)
    return Tensor(ops.cast(totals, amounts.dtype))


@implements(np.histogram, as_is=True)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> Any:
    x = asarray(a)
    if weights is not None and conformed(asarray(weights), x.shape).shape != x.shape:
        raise ShapeError(f"weights of shape {np.shape(weights)} do not fit {x.node.spec}")
    if isinstance(bins, str):
        raise UnsupportedError(
            "a rule for bins gives a shape that depends on the data",
            hint="give the number of bins, or their edges",
        )
    x, edges = x.ravel(), asarray(bins)
    if edges.ndim:
        edges = provided(~(edges[:-1] > edges[1:]), edges, "the edges of the bins must rise")
    else:
        edges = _even_edges(x, integers(bins)[0], range)
    count = len(edges) - 1
    # Slot 0 and the last slot collect what falls outside. The last edge belongs to the last bin.
    slots = np.where(x == edges[-1], count, np.searchsorted(edges, x, "right"))
    inside = _tally(count + 2, slots, asarray(1 if weights is None else weights).ravel())[1:-1]
    heights = inside / np.diff(edges).astype(FLOAT64) / inside.sum() if density else inside
    return heights.copy(), asarray(bins) if np.ndim(bins) else edges.copy()


def _even_edges(x: Any, count: int, limits: Any) -> Any:
    if count < 1:
        raise ValueError(f"there must be a bin or more, not {count}")
    if limits is None and is_open(x.size):
        ends = (ops.reduce(fn, x.node) for fn in ("min", "max"))
        is_empty = ops.compare("eq", ops.constant(x.size), 0)
        limits = [Tensor(ops.select(is_empty, usual, end)) for usual, end in enumerate(ends)]
    elif limits is None:
        limits = (x.min(), x.max()) if x.size else (0, 1)
    low, high = map(operand, limits)
    margin = asarray(low == high, result_type(low, high, 1.0)) / 2
    edges = linspace(low - margin, high + margin, count + 1, dtype=result_type(x, low, high, 1.0))
    return provided(edges[:-1] < edges[1:], edges, "the range must be finite, and rise")
