"""Activations, softmax and attention."""

import math
from collections.abc import Sequence

from fusery.graph import ops
from fusery.graph.node import Node, Operand
from fusery.graph.primitives import StopGradient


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
