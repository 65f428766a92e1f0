"""Medians and quantiles, which are read from sorted rows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusery.array import table
from fusery.array.convert import Axes, asarray, axes_of, operand, result_type, weak_type
from fusery.array.table import implements
from fusery.array.tensor import Tensor, traced
from fusery.errors import UnsupportedError
from fusery.graph import ops
from fusery.graph.spec import BOOL, INT64


def _sorted_rows(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Any, tuple[int, ...]]:
    """The elements to reduce, sorted along the last axis, and the shape of the reduction."""
    axes = axes_of(axis, x.ndim)
    rest = [i for i in range(x.ndim) if i not in axes]
    kept = [x.shape[i] for i in rest]
    rows = x.transpose([*rest, *axes]).reshape([*kept, math.prod(x.shape[i] for i in axes)])
    with_ones = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return np.sort(rows), tuple(with_ones if keepdims else kept)


@implements(np.median)
def median(
    a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    rows, shape = _sorted_rows(asarray(a), axis, keepdims)
    count = rows.shape[-1]
    middle = rows[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    spoilt = np.isnan(rows[..., -1:]).any(-1)
    return np.where(spoilt, asarray(np.nan, middle.dtype), middle).reshape(shape)


@implements(np.nanmedian)
def nanmedian(
    a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    x = asarray(a)
    if x.node.spec.kind == "f":  # only a select tells the gradient what is left out
        x = Tensor(ops.select((x != x).node, math.nan, x.node))
    rows, shape = _sorted_rows(x, axis, keepdims)
    if not rows.size:
        return rows.mean(-1).reshape(shape)
    count = (~np.isnan(rows)).sum(-1, keepdims=True)
    middle = np.concatenate([(count - 1) // 2, count // 2], -1)
    return np.take_along_axis(rows, middle, -1).mean(-1).reshape(shape)


def _continuous(alpha: float, beta: float, n: int, q: Any) -> Any:
    """Hyndman and Fan's family of positions."""
    return n * q + (alpha + q * (1 - alpha - beta)) - 1


# Where each method finds the quantile q among n sorted elements.
_ON_AN_ELEMENT: dict[str, Callable[[int, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
_POSITIONS: dict[str, Callable[[int, Any], Any]] = {
    **_ON_AN_ELEMENT,
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "interpolated_inverted_cdf": functools.partial(_continuous, 0, 1),
    "hazen": functools.partial(_continuous, 1 / 2, 1 / 2),
    "weibull": functools.partial(_continuous, 0, 0),
    "median_unbiased": functools.partial(_continuous, 1 / 3, 1 / 3),
    "normal_unbiased": functools.partial(_continuous, 3 / 8, 3 / 8),
}


@implements(np.quantile)
def quantile(
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    weights: Any = None,
) -> Any:
    if method not in _POSITIONS or weights is not None:
        what = f"method {method!r}" if weights is None else "weights"
        raise UnsupportedError(f"a quantile takes no {what} here", hint=table.CALL_OUTSIDE)
    x, q = asarray(a), operand(q)
    if not isinstance(q, Tensor) and not 0 <= q <= 1:
        raise ValueError("a quantile must be between 0 and 1")
    rows, shape = _sorted_rows(x, axis, keepdims)
    ranked = np.moveaxis(rows, -1, 0)
    count, last = traced(ranked.shape[0]), ranked[-1]
    position = _POSITIONS[method](count, asarray(q))
    index = np.floor(np.clip(position, 0, count - 1)).astype(INT64)
    index = np.where((q >= 0) & (q <= 1), index, count)  # or else out of range
    if method in _ON_AN_ELEMENT or (method == "linear" and position.dtype.kind != "f"):
        result = ranked[index]
    elif x.dtype == BOOL:
        raise TypeError("there is nothing between two booleans")
    else:
        dtype = result_type(x, 1.0 if weak_type(q) else position)
        if x.dtype.kind in "iu":  # whose differences might wrap around
            ranked = ranked.astype(dtype)
        low, high = ranked[index], ranked[np.minimum(index + (position >= 0), count - 1)]
        share = (position % 1).astype(dtype)
        share, gap = share.reshape(share.shape + (1,) * last.ndim), high - low
        result = np.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return np.where(np.isnan(last), last, result).reshape(position.shape + shape)


@implements(np.percentile)
def percentile(a: Any, q: Any, *args: Any, **kwargs: Any) -> Any:
    return quantile(a, operand(q) / 100, *args, **kwargs)
