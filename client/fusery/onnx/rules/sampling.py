"""Sampling at places that are known only at run time."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from fusery.graph import Node, ops
from fusery.graph.composites import clip
from fusery.graph.spec import INT64
from fusery.onnx.call import Call, rule, widen, widened
from fusery.onnx.rules.shapes import expand_axes, pick, stack
from fusery.sizes import is_open, maximum

_CUBIC_A = -0.75


class Tap(NamedTuple):
    """Along one axis, one of the elements that each sample mixes."""

    at: Node
    weight: Node
    inside: Node


def _reflect(x: Node, size: int, aligned: bool) -> Node:
    low, span = (0.0, size - 1) if aligned else (-0.5, size)
    if span == 0:
        return ops.full_like(x, 0)
    if is_open(span):
        turned = ops.binary("mod", x - low, maximum(2 * span, 1)) - span
        return clip(span - ops.unary("abs", turned), 0, span) + low
    return low + span - ops.unary("abs", ops.binary("mod", x - low, 2 * span) - span)


def _cubic_weights(t: Node) -> list[Node]:
    def near(d: Node) -> Node:
        return ((_CUBIC_A + 2) * d - (_CUBIC_A + 3)) * d * d + 1

    def far(d: Node) -> Node:
        return _CUBIC_A * (((d - 5) * d + 8) * d - 4)

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _taps(op: Call, coordinate: Node, size: int) -> list[Tap]:
    mode = op.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = op.choice("padding_mode", "zeros", "border", "reflection")
    aligned = bool(op["align_corners"])
    place = (coordinate + 1) / 2 * (size - 1) if aligned else ((coordinate + 1) * size - 1) / 2
    if mode == "nearest" and padding == "reflection":
        place = _reflect(place, size, aligned)
    base = ops.unary("rint" if mode == "nearest" else "floor", place)
    t = place - base
    if mode == "cubic":
        weights = dict(enumerate(_cubic_weights(t), -1))
    else:
        weights = {0: 1 - t, 1: t} if mode == "linear" else {0: ops.full_like(t, 1)}
    taps = []
    for offset, weight in weights.items():
        at = _reflect(base + offset, size, aligned) if padding == "reflection" else base + offset
        taps.append(tap_at(at, weight, size))
    return taps


def tap_at(at: Node, weight: Node, size: int) -> Tap:
    inside = ops.compare("ge", at, 0) & ops.compare("le", at, size - 1)
    return Tap(clip(ops.cast(at, INT64), 0, size - 1), weight, inside)


def corners(
    source: Node, leading: Sequence[Node], taps: Iterable[list[Tap]], zeros: bool = True
) -> Iterator[Node]:
    """The weighted elements around each place of a source whose channels are last."""
    for corner in itertools.product(*taps):
        values = ops.gather(source, *leading, *(tap.at for tap in corner))
        if zeros:
            inside = reduce(operator.and_, (tap.inside for tap in corner))
            values = ops.select(expand_axes(inside, [-1]), values, 0)
        weight = reduce(operator.mul, (tap.weight for tap in corner))
        yield values * ops.cast(expand_axes(weight, [-1]), values.dtype)


@rule("GridSample")
def grid_sample(op: Call, x: Node, grid: Node) -> Node:
    sizes = x.shape[2:]
    coordinates = [pick(widen(grid), -1, i) for i in reversed(range(len(sizes)))]
    source = ops.move_axis(widen(x) if x.spec.kind == "f" else ops.cast(x, "float64"), 1, -1)
    batch = ops.iota(grid.shape[:-1], 0)
    taps = (_taps(op, c, n) for c, n in zip(coordinates, sizes))
    terms = corners(source, [batch], taps, zeros=op["padding_mode"] == "zeros")
    return ops.cast(ops.move_axis(reduce(operator.add, terms), -1, 1), x.dtype)


@rule("AffineGrid")
@widened
def affine_grid(op: Call, theta: Node, size: Node) -> Node:
    """ONNX's own function fails on a batch of one."""
    sizes = op.sizes(size, "size")[2:]
    coordinates = []
    for axis, count in reversed(list(enumerate(sizes))):
        offsets = ops.cast(ops.iota(sizes, axis) * 2 - (count - 1), theta.dtype)  # from the centre
        coordinates.append(offsets / (maximum(count - 1, 1) if op["align_corners"] else count))
    points = stack([*coordinates, ops.full(sizes, 1, theta.dtype)], -1)
    rows = ops.reshape(points, (math.prod(sizes), len(sizes) + 1))
    moved = ops.matmul(rows, ops.move_axis(theta, -1, -2))
    return ops.reshape(moved, (theta.shape[0], *sizes, len(sizes)))
