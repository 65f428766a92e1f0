"""Means, spreads, quantiles and counts."""

import math
from typing import Any

import numpy as np

from fusery.array.convert import (
    Axes,
    asarray,
    axes_of,
    floating,
    operand,
    result_type,
    static,
    truth,
    weak_type,
)
from fusery.array.rules.creation import linspace
from fusery.array.rules.taking import no_negatives
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.spec import FLOAT64, INT64, accumulator, as_dtype, kind_of


def _count(x: Tensor, axis: Axes, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(x.shape[i] for i in axes_of(axis, x.ndim))
    mask = Tensor(ops.broadcast_to(truth(where), x.shape))
    return mask.sum(axis, keepdims=keepdims).astype(x.dtype)


def _widened(a: Any, dtype: Any) -> tuple[Any, Any]:
    if dtype is None:
        return floating(a)
    return asarray(a, accumulator(as_dtype(dtype))), dtype


@implements(np.mean)
def mean(
    a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    x, dtype = _widened(a, dtype)
    total = x.sum(axis, keepdims=keepdims, where=where)
    return (total / _count(x, axis, keepdims, where)).astype(dtype)


def _variance(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> tuple[Any, Any]:
    """The variance as it is computed, in two passes, and the dtype of the result."""
    x, dtype = _widened(a, dtype)
    centred = x - (x.mean(axis, keepdims=True, where=where) if mean is None else mean)
    freedom = _count(x, axis, keepdims, where) - (ddof if correction is None else correction)
    freedom = abs(freedom) * (freedom > 0)  # at least 0, and a Python number stays one
    return (centred * centred).sum(axis, keepdims=keepdims, where=where) / freedom, dtype


@implements(np.var)
def var(a: Any, *args: Any, **kwargs: Any) -> Any:
    variance, dtype = _variance(a, *args, **kwargs)
    return variance.astype(dtype)


@implements(np.std)
def std(a: Any, *args: Any, **kwargs: Any) -> Any:
    variance, dtype = _variance(a, *args, **kwargs)
    return np.sqrt(variance).astype(dtype)


def _skipping_nan(function: Any) -> Any:
    def apply(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
        present = ~np.isnan(asarray(a))
        return function(np.where(present, a, False), *args, where=present & where, **kwargs)

    return apply


implements(np.nanmean)(_skipping_nan(mean))
implements(np.nanvar)(_skipping_nan(var))
implements(np.nanstd)(_skipping_nan(std))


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
    w: Any = asarray(weights)
    axes = axes_of(axis, x.ndim)
    if w.shape != x.shape:
        if axis is None or w.shape != tuple(x.shape[i] for i in axes):
            raise ShapeError(f"weights of shape {w.shape} do not fit {x.node.spec} on axis {axis}")
        w = np.expand_dims(w.transpose(np.argsort(axes)), tuple(set(range(x.ndim)) - set(axes)))
    dtype = result_type(x, w) if kind_of(x.dtype) == "f" else FLOAT64
    scale = w.sum(axis, dtype, keepdims=keepdims)
    result = np.multiply(x, w, dtype=dtype).sum(axes, keepdims=keepdims) / scale
    return (result, np.broadcast_to(scale, result.shape)) if returned else result


def _sorted_rows(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Any, tuple[int, ...]]:
    """The elements to reduce, sorted along the last axis, and the shape of the reduction."""
    axes = axes_of(axis, x.ndim)
    rest = [i for i in range(x.ndim) if i not in axes]
    kept = [x.shape[i] for i in rest]
    rows = x.transpose([*rest, *axes]).reshape([*kept, math.prod(x.shape[i] for i in axes)])
    with_ones = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return np.sort(rows), tuple(with_ones if keepdims else kept)


@implements(np.median)
def median(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    rows, shape = _sorted_rows(asarray(a), axis, keepdims)
    count = rows.shape[-1]
    middle = rows[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    return np.where(np.isnan(rows[..., -1:]).any(-1), np.nan, middle).reshape(shape)


@implements(np.nanmedian)
def nanmedian(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    x = asarray(a)
    if x.node.spec.kind == "f":  # only a select tells the gradient what is left out
        x = Tensor(ops.select((x != x).node, math.nan, x.node))
    rows, shape = _sorted_rows(x, axis, keepdims)
    count = (~np.isnan(rows)).sum(-1, keepdims=True)
    middle = np.concatenate([(count - 1) // 2, count // 2], -1)
    return np.take_along_axis(rows, middle, -1).mean(-1).reshape(shape)


_POSITIONS = {"linear": np.positive, "lower": np.floor, "higher": np.ceil, "nearest": np.rint}


@implements(np.quantile)
def quantile(
    a: Any, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    if method not in _POSITIONS:
        raise UnsupportedError(f"no quantile method '{method}'", hint=f"use {list(_POSITIONS)}")
    x, q = asarray(a), operand(q)
    if not isinstance(q, Tensor) and not 0 <= q <= 1:
        raise ValueError("a quantile must be between 0 and 1")
    rows, shape = _sorted_rows(x, axis, keepdims)
    position = _POSITIONS[method](asarray(q, FLOAT64) * (rows.shape[-1] - 1))
    position = np.where((q >= 0) & (q <= 1), position, rows.shape[-1])  # or else out of range
    ranked = np.moveaxis(rows, -1, 0)
    result = low = ranked[np.floor(position).astype(INT64)]
    if method == "linear" and asarray(q).dtype.kind == "f":  # NumPy takes 0 and 1 as positions
        dtype = result_type(x, 1.0 if weak_type(q) else q, 1.0)
        ranked = asarray(ranked, result_type(x, 1.0))
        low, high = (ranked[side(position).astype(INT64)] for side in (np.floor, np.ceil))
        share = (position % 1).astype(dtype).reshape(position.shape + (1,) * (rows.ndim - 1))
        gap = high - low
        result = np.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return np.where(np.isnan(ranked[-1]), ranked[-1], result).reshape(position.shape + shape)


@implements(np.percentile)
def percentile(a: Any, q: Any, *args: Any, **kwargs: Any) -> Any:
    return quantile(a, operand(q) / 100, *args, **kwargs)


@implements(np.cov, row_major=True)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    parts = [asarray(part, dtype or FLOAT64) for part in (m, y) if part is not None]
    x = np.vstack([part if rowvar or part.ndim < 2 else part.T for part in parts])
    centred = x - x.mean(1, keepdims=True)
    freedom = max(x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return (centred @ centred.T / freedom).squeeze()


@implements(np.corrcoef, row_major=True)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(covariance.diagonal())
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """The length is `minlength`. A value that would make it longer is out of range."""
    length, bins = int(static(minlength, "minlength")), asarray(x)
    if not length:
        raise UnsupportedError(
            "np.bincount gives a shape that depends on the data", hint="pass minlength="
        )
    amounts = asarray(1) if weights is None else asarray(weights, FLOAT64)
    return _tally(length, no_negatives(bins, length), amounts)


def _tally(length: int, bins: Any, amounts: Any) -> Any:
    return Tensor(ops.scatter("add", ops.full([length], 0, amounts.dtype), amounts.node, bins.node))


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> Any:
    x = asarray(a).ravel()
    if isinstance(bins, str):
        raise UnsupportedError("a rule for bins gives a shape that depends on the data")
    edges = asarray(bins)
    if not edges.ndim:
        low, high = (x.min(), x.max()) if range is None else map(operand, range)
        margin = asarray(low == high, result_type(x, 1.0)) / 2 if range is None else 0.0
        dtype = result_type(x, low, high, 1.0)
        edges = linspace(low - margin, high + margin, bins + 1, dtype=dtype)
    count = len(edges) - 1
    # Slot 0 and the last slot collect what falls outside. The last edge belongs to the last bin.
    slots = np.where(x == edges[-1], count, np.searchsorted(edges, x, "right"))
    inside = _tally(count + 2, slots, asarray(1 if weights is None else weights).ravel())[1:-1]
    return (inside / np.diff(edges).astype(FLOAT64) / inside.sum() if density else inside), edges
