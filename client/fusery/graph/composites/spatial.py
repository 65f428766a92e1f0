"""Convolution and pooling over the trailing axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Conv, Pool
from fusery.graph.spec import Shape


@dataclass(frozen=True)
class Window:
    """How a kernel slides, with the padding before and after each axis."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations))

    def sharing(self, totals: Sequence[int], more_after: bool = True) -> "Window":
        """With each axis's total padding shared between its ends."""
        less, more = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        before, after = (less, more) if more_after else (more, less)
        return replace(self, before=before, after=after)

    def rounded_up(self, sizes: Shape) -> "Window":
        """With room for a last, partial window, unless that would start in the padding."""
        after = []
        for size, stride, span, a, b in zip(
            sizes, self.strides, self.spans, self.before, self.after
        ):
            last_start = -(-(size + a + b - span) // stride) * stride
            if last_start >= size + a:
                last_start -= stride
            after.append(last_start + span - size - a)
        return replace(self, after=tuple(after))


def conv(x: Node, w: Node, window: Window, groups: int) -> Node:
    dense = (1,) * len(window.kernel)
    return Conv(window.strides, window.dilations, window.before, window.after, dense, groups)(x, w)


def conv_transpose(x: Node, w: Node, window: Window, groups: int, extra: Sequence[int]) -> Node:
    """A convolution of the spread-out input with the flipped kernel, `extra` longer at its ends."""
    channels, filters, *kernel = w.shape
    before = tuple(span - 1 - a for span, a in zip(window.spans, window.before))
    after = tuple(span - 1 - b + more for span, b, more in zip(window.spans, window.after, extra))
    grouped = ops.move_axis(ops.reshape(w, (groups, channels // groups, filters, *kernel)), 1, 2)
    swapped = ops.reshape(grouped, (groups * filters, channels // groups, *kernel))
    slide = Conv((1,) * len(kernel), window.dilations, before, after, window.strides, groups)
    return slide(x, ops.flip(swapped, range(2, w.ndim)))


def pool(fn: str, x: Node, window: Window) -> Node:
    return Pool(fn, window.kernel, window.strides, window.dilations, window.before, window.after)(x)


def average_pool(x: Node, window: Window, counted: Window | None = None) -> Node:
    """The mean of each window, in which only the padding that `counted` has stands for zeros."""
    total, rank = pool("add", x, window), len(window.kernel)
    before, sizes, after = window.before, x.shape[-rank:], window.after
    if counted is not None:
        sizes = tuple(map(sum, zip(counted.before, sizes, counted.after)))
        before = tuple(a - b for a, b in zip(before, counted.before))
        after = tuple(a - b for a, b in zip(after, counted.after))
    if max(before + after) <= 0:
        return total / math.prod(window.kernel)
    ones = ops.full((1,) * (x.ndim - rank) + sizes, 1, x.dtype)
    return total / pool("add", ones, replace(window, before=before, after=after))


def adaptive_average_pool(x: Node, counts: Shape) -> Node:
    """Means over so many windows along each axis, as even as they can be."""
    for axis, count in enumerate(counts, -len(counts)):
        axis = ops.normalize_axis(axis, x.ndim)
        size = x.shape[axis]
        if size % count == 0:
            split = (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])
            x = ops.mean(ops.reshape(x, split), [axis + 1])
        else:
            bounds = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            windows = [ops.slice_axis(x, axis, start, stop) for start, stop in bounds]
            x = ops.concat([ops.mean(part, [axis], keepdims=True) for part in windows], axis)
    return x
