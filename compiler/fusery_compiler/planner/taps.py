"""Convolutions with too few filters in a group to fill a vector, as sums over each window's taps.

A product would have its vectors along those filters. Here they run across the groups, or along the
rows of the image, and each filter has vectors of its own.
"""

import math

from fusery.graph import Node, ops
from fusery.graph.primitives import Broadcast, Conv, MatMul, Transpose, Windows
from fusery.graph.spec import Shape, accumulator
from fusery.sizes import is_open
from fusery_compiler.ir.decisions import decide
from fusery_compiler.ir.estimates import volume
from fusery_compiler.planner.internal import RowMajor

TURNING = 12  # the multiply-adds that transposing an element takes as long as


def best_direction(op: Conv, x: Node, w: Node, result: Shape, lanes: int) -> str:
    """Whether vectors should run along "filters", "groups" or "rows", if they have these lanes."""
    filters, channels, *window = w.shape
    is_depthwise = channels == 1 and filters == op.groups
    if not lanes or w.spec.kind != "f" or any(map(is_open, w.shape)):
        return "groups" if is_depthwise else "filters"
    lanes //= accumulator(w.dtype).itemsize // 4
    each, taps, is_planar = filters // op.groups, math.prod(window), _lies_in_planes(x)

    def time(useful: int, turns: bool) -> float:
        """For one element of x and one filter, in multiply-adds of single lanes."""
        return taps * -(-useful // lanes) * lanes / useful + turns * TURNING / each

    times: dict[str, float] = {}
    if not is_depthwise:
        times["filters"] = time(each, is_planar)
    if is_depthwise or op.groups > 1:
        times["groups"] = 1.1 * time(op.groups, is_planar or not is_depthwise)
    has_two_loops = len(window) == 1 or (len(window) == 2 and 1 in (op.dilations[0], channels))
    if has_two_loops and op.strides[-1] <= 2 and not is_open(result[-1]):
        times["rows"] = (0.9 + 0.2 * op.strides[-1] ** 2) * time(result[-1], not is_planar)
    if each > lanes or (taps == 1 and not is_depthwise):
        return "filters"
    best = min(times, key=times.__getitem__)
    return decide("vectors along", best, times, lambda: f"{w.spec} -> {list(result)}")


def _lies_in_planes(x: Node) -> bool:
    """Whether it is likely to be stored channel by channel, as an argument is."""
    while x.operands and not isinstance(x.op, MatMul):
        if isinstance(x.op, Transpose) and x.op.perm[-1] != x.ndim - 1:
            return False
        x = max(
            x.operands, key=lambda each: 0 if isinstance(each.op, Broadcast) else volume(each.shape)
        )
    return True


def across_groups(op: Conv, x: Node, w: Node, lanes: int) -> Node:
    rank, groups = x.ndim - 2, op.groups
    filters, channels, *window = w.shape
    extra = -groups % lanes if lanes and channels > 1 else 0  # long sums want whole vectors
    x = ops.reshape(x, (x.shape[0], groups, channels, *x.shape[2:]))
    x = ops.transpose(x, (0, *range(3, rank + 3), 2, 1))
    x = RowMajor()(ops.pad(x, (*op.before, 0, 0), (*op.after, 0, extra), 0, (*op.spacing, 1, 1)))
    x = ops.transpose(x, (0, rank + 2, rank + 1, *range(1, rank + 1)))
    # From [batch, groups, channels, *positions, *window], to have each of w's axes after positions.
    x = Windows(tuple(window), op.strides, op.dilations)(x)
    x = ops.transpose(x, (0, *range(3, x.ndim), 2, 1))
    positions = x.shape[: rank + 1]
    x = ops.reshape(x, (*positions, 1, *x.shape[rank + 1 :]))
    w = ops.reshape(w, (groups, filters // groups, channels, *window))
    w = RowMajor()(ops.pad(ops.transpose(w, (1, *range(3, rank + 3), 2, 0)), [0], [extra]))
    y = ops.slice_axis(_summed(x, w, range(rank + 2, x.ndim - 1)), rank + 2, 0, groups)
    return ops.move_axis(ops.reshape(ops.move_axis(y, -1, -2), (*positions, filters)), -1, 1)


def along_rows(op: Conv, x: Node, w: Node, result: Shape, lanes: int) -> Node:
    """The channels of a group lie between the rows, so that a window is a box of two sides."""
    rank, groups = x.ndim - 2, op.groups
    filters, channels, *window = w.shape
    extra = lanes - result[-1] if lanes // 2 < result[-1] < lanes else 0  # to fill one vector
    before, after, spacing = (
        (*sizes[:-1], fill, sizes[-1] + more)
        for sizes, fill, more in (
            (op.before, 0, 0),
            (op.after, 0, extra * op.strides[-1]),
            (op.spacing, 1, 0),
        )
    )
    x = ops.move_axis(ops.reshape(x, (x.shape[0], groups, channels, *x.shape[2:])), 2, -2)
    x = ops.move_axis(RowMajor()(ops.pad(x, before, after, 0, spacing)), -2, 2)
    x = ops.move_axis(Windows(tuple(window), op.strides, op.dilations)(x), 2, -2)
    x = ops.reshape(x, (*x.shape[:2], 1, *x.shape[2:]))
    w = ops.move_axis(ops.reshape(w, (groups, filters // groups, channels, *window)), 2, -2)
    w = ops.reshape(RowMajor()(w), (*w.shape[:2], *[1] * rank, *w.shape[2:]))
    y = _summed(x, w, range(rank + 3, x.ndim))
    return ops.slice_axis(
        ops.reshape(y, (y.shape[0], filters, *y.shape[3:])), rank + 1, 0, result[-1]
    )


def _summed(windows: Node, w: Node, axes: range) -> Node:
    return ops.cast(ops.reduce("add", ops.widen(windows) * ops.widen(w), axes), w.dtype)
