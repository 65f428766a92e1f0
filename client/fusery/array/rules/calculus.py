"""Differences, sums under curves, polynomials and one-dimensional convolution."""

import operator
from typing import Any

import numpy as np

from fusery.array import dispatch, recording
from fusery.array.convert import Axes, asarray, axes_of, integers, operand, promoted, result_type
from fusery.array.rules.shapes import moveaxis
from fusery.array.sizing import at_least, conformed
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Conv, Windows
from fusery.graph.spec import BOOL, INT64, accumulator
from fusery.sizes import largest


def _part(x: Any, axis: int, start: int | None, stop: int | None = None) -> Any:
    return Tensor(ops.slice_axis(x.node, axis, start, stop))


@implements(np.diff, as_is=True, no_axes="as given")
def diff(a: Any, n: Any = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x: Any = asarray(a)
    (order,) = integers(n)
    if not order:
        return x
    (axis,) = axes_of(axis, x.ndim)
    if order < 0:
        raise ValueError(f"the order must not be negative, not {order}")
    if prepend is not None or append is not None:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [asarray(part) for part in (prepend, x, append) if part is not None]
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    difference = np.not_equal if x.dtype == BOOL else np.subtract
    for _ in range(order):
        x = difference(_part(x, axis, 1), _part(x, axis, 0, -1))
    return dispatch.fresh(x, dispatch.copy_by_rows([a, prepend, append]))


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = asarray(ary).ravel()
    parts = [asarray(p).ravel() for p in (to_begin, x[1:] - x[:-1], to_end) if p is not None]
    return np.concatenate(parts, dtype=x.dtype)


def _rows(f: Any, start: int, count: int) -> Any:
    """Some that an open axis is known to have."""
    return conformed(f[start : start + count or None], (count, *f.shape[1:]))


def _evenly(f: Any, step: Any, edge_order: int) -> list[Any]:
    """The derivative along the first axis: at its start, inside, and at its end."""
    inner = (f[2:] - f[:-2]) / (2.0 * step)
    if edge_order == 1:
        return [
            (_rows(f, 1, 1) - _rows(f, 0, 1)) / step,
            inner,
            (_rows(f, -1, 1) - _rows(f, -2, 1)) / step,
        ]
    first = _weighted(_rows(f, 0, 3), -1.5 / step, 2.0 / step, -0.5 / step)
    return [first, inner, _weighted(_rows(f, -3, 3), 0.5 / step, -2.0 / step, 1.5 / step)]


def _unevenly(f: Any, gaps: Any, edge_order: int) -> list[Any]:
    """The same, from the parabola through each three points."""
    back, ahead = gaps[:-1], gaps[1:]
    span = back + ahead
    a, b, c = back * span, back * ahead, ahead * span
    inner = _weighted(f, -ahead / a, (ahead - back) / b, back / c)
    if edge_order == 1:
        return [(f[1:2] - f[:1]) / gaps[:1], inner, (f[-1:] - f[-2:-1]) / gaps[-1:]]
    first = _weighted(f, -(back + span) / a, span / b, -back / c)
    return [first[:1], inner, _weighted(f, ahead / a, -span / b, (ahead + span) / c)[-1:]]


def _weighted(f: Any, before: Any, at: Any, after: Any) -> Any:
    return before * f[:-2] + at * f[1:-1] + after * f[2:]


def _derivative(x: Tensor, axis: int, spacing: Any, edge_order: int) -> Any:
    if largest(x.shape[axis]) <= edge_order:
        raise ShapeError(f"axis {axis} of {x.node.spec} is too short for a numerical gradient")
    f = moveaxis(at_least(edge_order + 1, x.node, [axis]), axis, 0)
    if not np.ndim(spacing):
        parts = _evenly(f, spacing, edge_order)
    elif (spacing := conformed(spacing, f.shape[:1])).shape != f.shape[:1]:
        raise ShapeError(f"coordinates {spacing.node.spec} do not fit axis {axis} of {x.node.spec}")
    elif spacing.dtype == BOOL:
        raise TypeError("coordinates must be numbers, not booleans")
    else:
        # As floats, since differences of integers may wrap around.
        gaps = diff(asarray(spacing, result_type(spacing, 1.0))).reshape(-1, *[1] * (f.ndim - 1))
        # NumPy takes even gaps for one step, and then a NaN does not reach its own derivative.
        pairs = zip(_evenly(f, gaps[:1], edge_order), _unevenly(f, gaps, edge_order))
        even = (gaps == gaps[:1]).all()
        parts = [np.where(even, *pair) for pair in pairs]
    whole = np.concatenate([moveaxis(part, 0, axis) for part in parts], axis, dtype=x.dtype)
    return conformed(asarray(whole), x.shape)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    x = asarray(f)
    axes = axes_of(axis, x.ndim)
    if x.dtype == BOOL and axes:
        raise TypeError("booleans cannot be subtracted")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order is 1 or 2, not {edge_order}")
    x, spacings = asarray(x, result_type(x, 1.0)), [operand(step) for step in varargs or (1.0,)]
    spacings *= len(axes) if len(spacings) == 1 and not np.ndim(spacings[0]) else 1
    if len(spacings) != len(axes):
        raise ValueError(f"{len(spacings)} spacings do not fit {len(axes)} axes")
    results = tuple(_derivative(x, i, step, edge_order) for i, step in zip(axes, spacings))
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = asarray(y)
    (axis,) = axes_of(axis, heights.ndim)
    if x is not None and np.ndim(x) == 1:
        dx = diff(x).reshape([-1 if i == axis else 1 for i in range(heights.ndim)])
    elif x is not None:
        dx = diff(x, axis=axis)
    return (dx * (_part(heights, axis, 1) + _part(heights, axis, 0, -1)) / 2.0).sum(axis)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    at = asarray(x)
    result = np.zeros_like(at)
    for coefficient in asarray(p):
        result = result * at + coefficient
    return result


def _correlate(signal: Node, kernel: Node, mode: str) -> Node:
    """Slide the shorter `kernel` along `signal`."""
    if signal.ndim != 1 or kernel.ndim != 1 or not kernel.spec.size:
        raise ShapeError(f"cannot convolve {signal.spec} with {kernel.spec}: use two vectors")
    reach = operator.index(kernel.shape[0]) - 1
    signal = at_least(reach + 1, signal, [0])
    paddings = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in paddings:
        raise ValueError(f"mode is one of {', '.join(paddings)}, not {mode!r}")
    before, after = paddings[mode]
    dtype = INT64 if signal.dtype == BOOL else signal.dtype
    x, w = (ops.reshape(ops.cast(a, dtype), (1, 1, *a.shape)) for a in (signal, kernel))
    result = Conv((1,), (1,), (before,), (after,), (1,))(x, w)
    result = ops.cast(ops.reshape(result, result.shape[2:]), signal.dtype)
    known = recording.obvious_value(kernel)
    if (
        kernel.spec.kind not in "fc"
        or not before
        or (known is not None and np.isfinite(known).all())
    ):
        return result
    # The padding's zeros would make NaN of an infinity in the kernel, where NumPy has no term.
    parts = [_overhang(signal, kernel, before), ops.slice_axis(result, 0, before, -after or None)]
    if after:
        parts.append(ops.flip(_overhang(ops.flip(signal, [0]), ops.flip(kernel, [0]), after), [0]))
    return ops.conform(ops.concat(parts, 0), result.shape)


def _overhang(signal: Node, kernel: Node, count: int) -> Node:
    """The first results, for which the kernel starts from `count` to 1 places before the signal."""
    (size,), wide = kernel.shape, accumulator(kernel.dtype)
    start = ops.pad(ops.conform(ops.slice_axis(signal, 0, 0, size - 1), [size - 1]), [count], [0])
    terms = ops.cast(Windows((size,), (1,), (1,))(start), wide) * ops.cast(kernel, wide)
    inside = ops.compare("ge", ops.iota(terms.shape, 0) + ops.iota(terms.shape, 1), count)
    return ops.cast(ops.reduce("add", ops.select(inside, terms, 0), [1]), kernel.dtype)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Node:
    signal, kernel = sorted(
        promoted(*np.atleast_1d(asarray(a), asarray(v))), key=lambda x: -largest(x.spec.size)
    )
    return _correlate(signal, ops.flip(kernel, [0]), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Node:
    signal, kernel = promoted(asarray(a), asarray(v).conj())
    if largest(kernel.spec.size) > largest(signal.spec.size):
        return ops.flip(_correlate(kernel, signal, mode), [0])
    return _correlate(signal, kernel, mode)


@implements(np.apply_along_axis, no_axes="array")
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """The function is traced once for each line, so whole-array code compiles far sooner."""
    x = asarray(arr)
    (axis,) = axes_of(axis, x.ndim)
    lines = moveaxis(x, axis, -1)
    results = [
        asarray(func1d(lines[at], *args, **kwargs)) for at in np.ndindex(integers(lines.shape[:-1]))
    ]
    rank = results[0].ndim
    stacked = asarray(results, results[0].dtype).reshape(lines.shape[:-1] + results[0].shape)
    return moveaxis(stacked, range(x.ndim - 1, stacked.ndim), range(axis, axis + rank))
