"""Convolution and pooling. Most of their backward passes are the compiler's gradients of them."""

import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from fusery.array.rules.formulas import isnan
from fusery.graph import Node, composites, ops
from fusery.graph.axes import along
from fusery.graph.composites import Window
from fusery.graph.ops import widen
from fusery.graph.primitives import Windows, identity
from fusery.graph.spec import Shape
from fusery.sizes import is_open, largest
from fusery.torch.call import Call, pulled_back, rule

_MOST_SHIFTS = 16  # of the windows that may have chosen one element


def _each(sizes: int | Sequence[int], rank: int) -> Shape:
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return given * rank if len(given) == 1 else given


def _window(kernel: Shape, strides: Any, padding: Any, dilations: Any) -> Window:
    rank = len(kernel)
    pads = _each(padding, rank)
    return Window(kernel, _each(strides or kernel, rank), _each(dilations, rank), pads, pads)


def _convolved(
    x: Node,
    weight: Node,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Node:
    window = _window(weight.shape[2:], strides, padding, dilations)
    if transposed:
        return composites.conv_transpose(x, weight, window, groups, _each(extra, x.ndim - 2))
    return composites.conv(x, weight, window, groups)


@rule("convolution")
def convolution(op: Call, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    y = _convolved(op.typed(x), op.typed(weight), *settings)
    return y if bias is None else y + along(op.typed(bias), 1, y.ndim)


@rule("convolution_backward")
def convolution_backward(
    op: Call, grad: Node, x: Node, weight: Node, bias_shape: Any, *settings: Any
) -> list[Node | None]:
    found = pulled_back(lambda a, b: _convolved(a, b, *settings[:-1]), grad, x, weight)
    found.append(ops.reduce("add", widen(grad), [0, *range(2, grad.ndim)]))
    return [each if wanted else None for each, wanted in zip(found, settings[-1])]


def _rank(op: Call) -> int:
    return int(re.findall(r"(\d)d", op.name)[0])


@rule("avg_pool1d.default", "avg_pool2d", "avg_pool3d")
def average_pool(
    op: Call,
    x: Node,
    kernel: Any,
    strides: Any,
    padding: Any,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Node:
    stated = _window(_each(kernel, _rank(op)), strides, padding, 1)
    window = stated.rounded_up(x.shape[-_rank(op) :]) if rounds_up else stated
    if divisor:
        return composites.pool("add", widen(x), window) / divisor
    return composites.average_pool(widen(x), window, stated if counts_padding else None)


@rule("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(op: Call, grad: Node, x: Node, *settings: Any) -> Node:
    return pulled_back(lambda y: average_pool(op, y, *settings), grad, ops.full_like(x, 0))[0]


@rule("adaptive_avg_pool1d.default", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(op: Call, x: Node, counts: Any) -> Node:
    return composites.adaptive_average_pool(widen(x), _each(counts, _rank(op)))


@rule("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(op: Call, grad: Node, x: Node) -> Node:
    counts = grad.shape[-_rank(op) :]
    return pulled_back(lambda y: adaptive_average_pool(op, y, counts), grad, ops.full_like(x, 0))[0]


def _max_window(
    op: Call, x: Node, kernel: Any, strides: Any, padding: Any, dilations: Any, rounds_up: bool
) -> Window:
    window = _window(_each(kernel, _rank(op)), strides, padding, dilations)
    return window.rounded_up(x.shape[-_rank(op) :]) if rounds_up else window


def _plane(x: Node, rank: int) -> Node:
    """The place of each element among those of its channel."""
    area = math.prod(x.shape[-rank:])
    places = ops.reshape(ops.iota([area], 0), x.shape[-rank:])
    return ops.cast(places, "int32") if largest(area) < 2**31 - 1 else places  # twice the lanes


def _chosen(values: Node, peaks: Node, places: Node, axes: Sequence[int]) -> Node:
    """The place of each window's last NaN, or else of its first maximum. Padding has the largest
    integer for a place, and a NaN's is complemented, so that one minimum finds either."""
    others = ops.select(
        ops.compare("eq", values, peaks), places, identity("min", places.dtype).item()
    )
    least = ops.reduce("min", ops.select(isnan(values), ~places, others), axes)
    return ops.select(ops.compare("lt", least, 0), ~least, least)


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(op: Call, x: Node, *settings: Any) -> tuple[Node, Node]:
    window, rank = _max_window(op, x, *settings), _rank(op)
    slide = Windows(window.kernel, window.strides, window.dilations)
    values, places = (
        slide(ops.pad(source, window.before, window.after, identity(fn, source.dtype)))
        for source, fn in ((x, "max"), (_plane(x, rank), "min"))
    )
    peaks = composites.pool("max", x, window)
    spread = ops.reshape(peaks, peaks.shape + (1,) * rank)
    return peaks, _chosen(values, spread, places, range(-rank, 0))


@rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(op: Call, grad: Node, x: Node, *settings: Any) -> Node:
    """Each element takes from those of the windows around it that chose it, in one pass.

    An axis is cut into runs as long as the stride. Run r then meets the windows r + shift.
    """
    window, rank = _max_window(op, x, *settings[:-1]), _rank(op)
    lead, steps = x.shape[:-rank], window.strides
    shifts = [
        range((before - span) // step + 1, (before + step - 1) // step + 1)
        for before, span, step in zip(window.before, window.spans, steps)
    ]
    if math.prod(map(len, shifts)) > _MOST_SHIFTS or any(map(is_open, x.shape[-rank:] + steps)):
        return pulled_back(lambda y: composites.pool("max", y, window), grad, x)[0]
    runs = [-(-size // step) for size, step in zip(x.shape[-rank:], steps)]
    extra = [run * step - size for run, step, size in zip(runs, steps, x.shape[-rank:])]
    own = ops.pad(_plane(x, rank), [0] * rank, extra, -2)
    own = ops.reshape(own, [n for pair in zip(runs, steps) for n in pair])
    before = [-each[0] for each in shifts]
    after = [run + each[-1] - size for run, each, size in zip(runs, shifts, grad.shape[-rank:])]
    grad = ops.pad(op.wide(grad), before, after)
    chosen = ops.pad(ops.cast(settings[-1], own.dtype), before, after, -1)

    def share(starts: Shape) -> Node:
        box = [slice(None)] * len(lead) + [slice(i, i + run) for i, run in zip(starts, runs)]
        shape = [*lead, *(n for run in runs for n in (run, 1))]
        places, values = (ops.reshape(ops.sliced(y, box), shape) for y in (chosen, grad))
        return ops.select(ops.compare("eq", places, own), values, 0)

    first, *others = map(share, itertools.product(*(range(len(each)) for each in shifts)))
    total = ops.reshape(sum(others, first), [*lead, *map(operator.mul, runs, steps)])
    return ops.sliced(total, [slice(size) for size in x.shape])


def _at(x: Node, places: Node, rank: int) -> Node:
    lead = x.shape[:-rank]
    flat, wanted = (ops.reshape(y, (*lead, math.prod(y.shape[-rank:]))) for y in (x, places))
    return ops.reshape(ops.take_along(flat, wanted, -1), places.shape)


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(op: Call, x: Node, counts: Any) -> tuple[Node, Node]:
    """A window that is shorter than the longest repeats its last element."""
    rank = _rank(op)
    values, places = x, _plane(x, rank)
    for axis, count in enumerate(_each(counts, rank), -rank):
        size = x.shape[axis]
        grid = count, size // count + (0 if size % count == 0 else 2)
        window = ops.iota(grid, 0)
        last = ((window + 1) * size - 1) / count
        index = ops.binary("min", window * size / count + ops.iota(grid, 1), last)
        values, places = (ops.take(y, index, axis) for y in (values, places))
    within = range(1 - 2 * rank, 0, 2)
    chosen = _chosen(values, ops.reduce("max", values, within, keepdims=True), places, within)
    return _at(x, chosen, rank), chosen


@rule("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def adaptive_max_pool_backward(op: Call, grad: Node, x: Node, places: Node) -> Node:
    return pulled_back(lambda y: _at(y, places, _rank(op)), grad, ops.full_like(x, 0))[0]
