"""Normalisations. Their statistics, gains and biases must broadcast against x."""

from collections.abc import Sequence

from fusery.graph import ops
from fusery.graph.node import Node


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
