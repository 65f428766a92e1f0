"""The layers of neural networks as functions over nodes, which every front end calls.

They compute in the dtype that they are given, so callers widen half precision first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusery.graph import ops
from fusery.graph.node import Node, Operand
from fusery.graph.primitives import Conv, Pool, StopGradient
from fusery.graph.spec import Shape
from fusery.sizes import always, maximum, minimum


def clip(x: Node, low: Operand, high: Operand) -> Node:
    return ops.binary("min", ops.binary("max", x, low), high)


def relu(x: Node) -> Node:
    """Not `max`, whose gradient at 0 would be a half where PyTorch's is 0."""
    return ops.select(ops.compare("le", x, 0), 0, x)


def leaky_relu(x: Node, alpha: Operand) -> Node:
    return ops.select(ops.compare("gt", x, 0), x, x * alpha)


def elu(x: Node, alpha: float) -> Node:
    positive = ops.compare("gt", x, 0)
    return ops.select(positive, x, alpha * ops.unary("expm1", ops.select(positive, 0, x)))


def _decay(x: Node) -> tuple[Node, Node]:
    """Where x < 0, and exp(-|x|), which overflows neither itself nor in its gradient."""
    negative = ops.compare("lt", x, 0)
    return negative, ops.unary("exp", ops.select(negative, x, -x))


def sigmoid(x: Node) -> Node:
    negative, decay = _decay(x)
    return ops.select(negative, decay, 1) / (decay + 1)


def silu(x: Node) -> Node:
    return x * sigmoid(x)


def softplus(x: Node) -> Node:
    negative, decay = _decay(x)
    return ops.select(negative, 0, x) + ops.unary("log1p", decay)


def gelu(x: Node, approximate: bool = False) -> Node:
    if approximate:
        step = ops.unary("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        step = ops.unary("erf", x * math.sqrt(0.5))
    return 0.5 * x * (1 + step)


def _below_maximum(x: Node, axes: Sequence[int]) -> Node:
    return x - StopGradient()(ops.reduce("max", x, axes, keepdims=True))


def softmax(x: Node, axes: Sequence[int]) -> Node:
    powers = ops.unary("exp", _below_maximum(x, axes))
    return powers / ops.reduce("add", powers, axes, keepdims=True)


def log_softmax(x: Node, axes: Sequence[int]) -> Node:
    """The maxima's ones are summed apart, so that a log-probability near 0 keeps its digits."""
    shifted = _below_maximum(x, axes)
    ones = ops.cast(ops.compare("eq", shifted, 0), x.dtype)
    maxima = ops.reduce("add", ones, axes, keepdims=True)
    others = ops.reduce("add", ops.unary("exp", shifted) - ones, axes, keepdims=True)
    return shifted - ops.unary("log1p", others + (maxima - 1))


def attention_weights(query: Node, key: Node, mask: Node | None, causal: bool) -> Node:
    """A float mask is added to the scores; any other is true where a query may see a key."""
    scale = 1 / math.sqrt(max(query.shape[-1], 1))
    scores = ops.matmul(query, ops.move_axis(key, -1, -2)) * scale
    if mask is not None and mask.spec.kind == "f":
        scores += ops.cast(mask, scores.dtype)
    elif mask is not None:
        scores = ops.select(ops.cast(mask, bool), scores, -math.inf)
    if causal:
        queries, keys = (ops.iota(scores.shape[-2:], axis) for axis in (0, 1))
        scores = ops.select(ops.compare("le", keys, queries), scores, -math.inf)
    return softmax(scores, [-1])


def rounded_to_int8(x: Node, axes: Sequence[int]) -> Node:
    """x as int8 codes times a scale, which all elements along the axes share.

    A NaN or an infinity makes its scale one too. Among zeros, 0 / 0 is cast to 0.
    """
    scales = ops.reduce("max", ops.unary("abs", x), axes, keepdims=True) / 127
    return ops.cast(ops.cast(ops.unary("rint", x / scales), "int8"), x.dtype) * scales


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The mean and the variance, which is taken around it so that a large mean does no harm."""
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, ops.mean(centred * centred, axes, keepdims=True)


def inverse_deviation(variance: Node, epsilon: float) -> Node:
    return 1 / ops.unary("sqrt", variance + epsilon)


def normalize(
    x: Node,
    mean: Node,
    variance: Node,
    epsilon: float,
    gain: Node | None = None,
    bias: Node | None = None,
) -> Node:
    """Layer, batch, instance and group norm, which differ only in the axes of their `moments`."""
    y = (x - mean) * inverse_deviation(variance, epsilon)
    y = y if gain is None else y * gain
    return y if bias is None else y + bias


def normalize_folded(
    x: Node, mean: Node, variance: Node, epsilon: float, gain: Node, bias: Node
) -> Node:
    """For statistics that are weights: one scale and one shift, which are computed at load."""
    scale = gain / ops.unary("sqrt", variance + epsilon)
    return x * scale + (bias - mean * scale)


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
            last_start -= stride * minimum(maximum(last_start - size - a + 1, 0), 1)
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
    if all(always(-width) for width in before + after):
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
