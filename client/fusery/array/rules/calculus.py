"""Differences, sums under curves, polynomials and one-dimensional convolution."""

from typing import Any

import numpy as np

from fusery.array.convert import Axes, asarray, axes_of, integers, operand, promoted, result_type
from fusery.array.rules.shapes import moveaxis
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Conv
from fusery.graph.spec import BOOL, INT64


def _part(x: Any, axis: int, start: int | None, stop: int | None = None) -> Any:
    return Tensor(ops.slice_axis(x.node, axis, start, stop))


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x: Any = asarray(a)
    (axis,), (order,) = axes_of(axis, x.ndim), integers(n)
    if order < 0:
        raise ValueError(f"the order must not be negative, not {order}")
    if order and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [asarray(part) for part in (prepend, x, append) if part is not None]
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    difference = np.not_equal if x.dtype == BOOL else np.subtract
    for _ in range(order):
        x = difference(_part(x, axis, 1), _part(x, axis, 0, -1))
    return x


implements(np.ediff1d)(lambda ary: diff(asarray(ary).ravel()))


def _derivative(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    def part(start: int | None, stop: int | None = None) -> Any:
        return _part(f, axis, start, stop)

    if f.shape[axis] <= edge_order:
        raise ShapeError(f"axis {axis} of {f.node.spec} is too short for a numerical gradient")
    if np.ndim(spacing):
        if edge_order != 1:
            raise UnsupportedError("np.gradient takes edge_order=2 with even spacing only")
        gaps = diff(spacing).reshape([-1 if i == axis else 1 for i in range(f.ndim)])
        slopes = diff(f, axis=axis) / gaps
        back, ahead = _part(gaps, axis, 0, -1), _part(gaps, axis, 1)
        inner = (_part(slopes, axis, 0, -1) * ahead + _part(slopes, axis, 1) * back) / (
            back + ahead
        )
        return np.concatenate([_part(slopes, axis, 0, 1), inner, _part(slopes, axis, -1)], axis)
    inner = (part(2) - part(0, -2)) / (2.0 * spacing)
    if edge_order == 1:
        first, last = part(1, 2) - part(0, 1), part(-1) - part(-2, -1)
    else:
        first = -1.5 * part(0, 1) + 2.0 * part(1, 2) - 0.5 * part(2, 3)
        last = 0.5 * part(-3, -2) - 2.0 * part(-2, -1) + 1.5 * part(-1)
    return np.concatenate([first / spacing, inner, last / spacing], axis)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    x = asarray(f)
    x, axes = asarray(x, result_type(x, 1.0)), axes_of(axis, x.ndim)
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order is 1 or 2, not {edge_order}")
    spacings = [operand(spacing) for spacing in varargs or (1.0,)]
    spacings *= len(axes) if len(spacings) == 1 else 1
    pairs = zip(axes, spacings, strict=True)
    results = tuple(_derivative(x, i, step, edge_order).astype(x.dtype) for i, step in pairs)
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
    reach = kernel.shape[0] - 1
    paddings = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in paddings:
        raise ValueError(f"mode is one of {', '.join(paddings)}, not {mode!r}")
    before, after = paddings[mode]
    dtype = INT64 if signal.dtype == BOOL else signal.dtype
    x, w = (ops.reshape(ops.cast(a, dtype), (1, 1, *a.shape)) for a in (signal, kernel))
    result = Conv((1,), (1,), (before,), (after,), (1,))(x, w)
    return ops.cast(ops.reshape(result, result.shape[2:]), signal.dtype)


def _vectors(a: Any, v: Any) -> list[Node]:
    return promoted(*np.atleast_1d(asarray(a), asarray(v)))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Node:
    signal, kernel = sorted(_vectors(a, v), key=lambda x: -x.spec.size)
    return _correlate(signal, ops.flip(kernel, [0]), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Node:
    signal, kernel = _vectors(a, v)
    if kernel.spec.size > signal.spec.size:
        return ops.flip(_correlate(kernel, signal, mode), [0])
    return _correlate(signal, kernel, mode)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """The function is traced once for each line, so whole-array code compiles far sooner."""
    x = asarray(arr)
    (axis,) = axes_of(axis, x.ndim)
    lines = moveaxis(x, axis, -1)
    results = [asarray(func1d(lines[at], *args, **kwargs)) for at in np.ndindex(lines.shape[:-1])]
    rank = results[0].ndim
    stacked = asarray(results, results[0].dtype).reshape(lines.shape[:-1] + results[0].shape)
    return moveaxis(stacked, range(x.ndim - 1, stacked.ndim), range(axis, axis + rank))
