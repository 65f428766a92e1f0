"""Gradients of the primitives that move elements: each moves the cotangent back."""

from fusery.graph import Node, ops
from fusery.graph.primitives import (
    Broadcast,
    Concat,
    Iota,
    Require,
    Reshape,
    SetSlice,
    Slice,
    Transpose,
    Windows,
)
from fusery.graph.spec import Shape
from fusery.sizes import is_open
from fusery_compiler.autodiff.rules import Cotangents, gradient_of

_MOST_SHIFTS = 16  # overlapping windows add up as this many shifted copies; more need a scatter


@gradient_of(Require)
@gradient_of(Reshape)
def reshape(op: Reshape | Require, grad: Node, out: Node, x: Node) -> Cotangents:
    return (ops.reshape(grad, x.shape),)


@gradient_of(Transpose)
def transpose(op: Transpose, grad: Node, out: Node, x: Node) -> Cotangents:
    return (ops.untranspose(grad, op.perm),)


@gradient_of(Broadcast)
def broadcast(op: Broadcast, grad: Node, out: Node, x: Node) -> Cotangents:
    repeated = [axis for axis, size in enumerate(x.shape) if size != op.shape[axis]]
    return (ops.reduce("add", grad, repeated, keepdims=True),)


@gradient_of(Slice)
def slice_(op: Slice, grad: Node, out: Node, x: Node) -> Cotangents:
    return (SetSlice(op.starts, op.steps)(ops.full_like(x, 0), grad),)


@gradient_of(SetSlice)
def set_slice(op: SetSlice, grad: Node, out: Node, x: Node, patch: Node) -> Cotangents:
    return op(grad, ops.full_like(patch, 0)), Slice(op.starts, patch.shape, op.steps)(grad)


@gradient_of(Concat)
def concat(op: Concat, grad: Node, out: Node, *parts: Node) -> Cotangents:
    shares, start = [], 0
    for part in parts:
        shares.append(ops.slice_axis(grad, op.axis, start, start + part.shape[op.axis]))
        start += part.shape[op.axis]
    return shares


@gradient_of(Windows)
def windows(op: Windows, grad: Node, out: Node, x: Node) -> Cotangents:
    return (overlap_add(op, paired(grad, len(op.window)), x.shape),)


def paired(windows: Node, rank: int) -> Node:
    """[..., *positions, *window] as [..., position, window, position, window, ...]."""
    lead = windows.ndim - 2 * rank
    pairs = [axis + offset for axis in range(lead, lead + rank) for offset in (0, rank)]
    return ops.transpose(windows, [*range(lead), *pairs])


def overlap_add(op: Windows, x: Node, shape: Shape) -> Node:
    """Add up `paired` windows, each in its place in an array of `shape`."""
    lead = len(shape) - len(op.window)
    for axis, steps in enumerate(zip(op.strides, op.dilations), lead):
        x = _merge_axes(x, axis, *steps)
    return ops.pad(x, [0] * x.ndim, [size - have for size, have in zip(shape, x.shape)])


def _pad_axis(x: Node, axis: int, before: int, after: int, spacing: int = 1) -> Node:
    rest = x.ndim - axis - 1
    return ops.pad(x, [before] + [0] * rest, [after] + [0] * rest, 0, [spacing] + [1] * rest)


def _merge_axes(x: Node, axis: int, stride: int, dilation: int) -> Node:
    """Two neighbouring axes as one, with element (i, j) added at i * stride + j * dilation."""
    lead, (positions, window), rest = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    span = (window - 1) * dilation + 1
    if span <= stride:
        tiles = _pad_axis(x, axis + 1, 0, stride - span, dilation)
        return ops.reshape(tiles, (*lead, positions * stride, *rest))
    if not is_open(positions) and positions < window:
        return _merge_axes(ops.move_axis(x, axis, axis + 1), axis, dilation, stride)
    if window > _MOST_SHIFTS:
        places = ops.reshape(Iota(positions)(), (positions, 1)) * stride + Iota(window)() * dilation
        updates = ops.move_axis(ops.move_axis(x, axis, 0), axis + 1, 1)
        zeros = ops.full(((positions - 1) * stride + span, *lead, *rest), 0, x.dtype)
        return ops.move_axis(ops.scatter("add", zeros, updates, places), 0, axis)
    shifted = []
    for j in range(window):
        taps = ops.reshape(ops.slice_axis(x, axis + 1, j, j + 1), (*lead, positions, *rest))
        shifted.append(_pad_axis(taps, axis, j * dilation, span - 1 - j * dilation, stride))
    return sum(shifted[1:], shifted[0])
