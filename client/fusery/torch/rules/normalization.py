"""Normalisations and their backward passes."""

import math
from collections.abc import Sequence
from typing import Any

from fusery.errors import UnsupportedError
from fusery.graph import Node, ops
from fusery.graph.axes import along
from fusery.graph.composites import inverse_deviation, moments, normalize, normalize_folded
from fusery.graph.ops import widen
from fusery.graph.primitives import StopGradient
from fusery.torch.call import Call, rule


def _like(x: Node, parameter: Node | None) -> Node | None:
    return parameter and ops.cast(parameter, x.dtype)


def _by_channel(x: Node, vector: Node | None, absent: float) -> Node:
    if vector is None:
        return ops.constant(absent, x.dtype)
    return along(ops.cast(vector, x.dtype), 1, x.ndim)


def _of_input(grad: Node, standard: Node, inverse: Node, axes: Sequence[int]) -> Node:
    """From the gradient of the standardised values, whose moments were taken over these axes."""
    slope = ops.mean(grad * standard, axes, keepdims=True)
    return (grad - ops.mean(grad, axes, keepdims=True) - standard * slope) * inverse


def _of_parameters(grad: Node, standard: Node, axes: Sequence[int]) -> list[Node]:
    return [ops.reduce("add", x, axes) for x in (grad * standard, grad)]


def _masked(results: Sequence[Node], mask: Sequence[bool]) -> list[Node | None]:
    return [x if wanted else None for x, wanted in zip(results, mask)]


@rule("native_layer_norm")
def layer_norm(
    op: Call, x: Node, shape: Sequence[int], gain: Node | None, bias: Node | None, epsilon: float
) -> tuple[Node, Node, Node]:
    x = widen(x)
    mean, variance = moments(x, range(x.ndim - len(shape), x.ndim))
    y = normalize(x, mean, variance, epsilon, _like(x, gain), _like(x, bias))
    return y, mean, inverse_deviation(variance, epsilon)


@rule("native_layer_norm_backward")
def layer_norm_backward(
    op: Call,
    grad: Node,
    x: Node,
    shape: Sequence[int],
    mean: Node,
    inverse: Node,
    gain: Node | None,
    bias: Node | None,
    mask: Sequence[bool],
) -> list[Node | None]:
    grad, x, mean, inverse = map(widen, (grad, x, mean, inverse))
    standard, lead = (x - mean) * inverse, x.ndim - len(shape)
    gained = grad if gain is None else grad * widen(gain)
    of_x = _of_input(gained, standard, inverse, range(lead, x.ndim))
    return _masked([of_x, *_of_parameters(grad, standard, range(lead))], mask)


@rule("native_group_norm")
def group_norm(
    op: Call,
    x: Node,
    gain: Node | None,
    bias: Node | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> tuple[Node, Node, Node]:
    grouped = ops.reshape(widen(x), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    mean, variance = moments(grouped, range(2, grouped.ndim))
    y = ops.reshape(normalize(grouped, mean, variance, epsilon), x.shape)
    saved = (ops.reshape(z, z.shape[:2]) for z in (mean, inverse_deviation(variance, epsilon)))
    return y * _by_channel(y, gain, 1) + _by_channel(y, bias, 0), next(saved), next(saved)


@rule("_weight_norm_interface_backward")
def weight_norm_backward(
    op: Call, grad: Node, v: Node, gain: Node, lengths: Node, dim: int
) -> tuple[Node, Node]:
    grad, v, gain, lengths = map(widen, (grad, v, gain, lengths))
    axes = [axis for axis in range(v.ndim) if axis != dim]
    of_gain = ops.reduce("add", grad * v, axes, keepdims=True) / lengths
    return (grad - v * (of_gain / lengths)) * (gain / lengths), of_gain


def _across_batch(x: Node) -> list[int]:
    return [0, *range(2, x.ndim)]


def _batch_norm(
    x: Node,
    gain: Node | None,
    bias: Node | None,
    running: Sequence[Node],
    training: bool,
    eps: float,
) -> list[Any]:
    """The result, its mean and its inverse deviation, and in training its variance too."""
    x = widen(x)
    scale, shift = _by_channel(x, gain, 1), _by_channel(x, bias, 0)
    if training:
        mean, variance = moments(x, _across_batch(x))
        y = normalize(x, mean, variance, eps, scale, shift)
    else:
        mean, variance = (StopGradient()(_by_channel(x, each, 0)) for each in running)
        y = normalize_folded(x, mean, variance, eps, scale, shift)
    saved = mean, inverse_deviation(variance, eps), variance
    return [y, *(ops.reshape(each, x.shape[1:2]) for each in saved)]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    op: Call, x: Node, gain: Any, bias: Any, training: bool, momentum: float, epsilon: float
) -> list[Node]:
    return _batch_norm(x, gain, bias, (), True, epsilon)[:3]


@rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def fixed_batch_norm(
    op: Call, x: Node, gain: Any, bias: Any, mean: Node, var: Node, momentum: float, epsilon: float
) -> list[Node]:
    return _batch_norm(x, gain, bias, (mean, var), False, epsilon)[:3]


@rule("_native_batch_norm_legit_functional", "_native_batch_norm_legit.default")
def batch_norm(
    op: Call,
    x: Node,
    gain: Node | None,
    bias: Node | None,
    old_mean: Node,
    old_variance: Node,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    """The functional form also gives the new running statistics."""
    y, mean, inverse, variance = _batch_norm(
        x, gain, bias, (old_mean, old_variance), training, epsilon
    )
    if not training:
        return [y, mean, inverse, old_mean, old_variance]
    if not op.name.endswith("functional"):
        raise UnsupportedError("it writes in place")
    count = ops.constant(math.prod(x.shape[axis] for axis in _across_batch(x)), variance.dtype)
    pairs = (old_mean, mean), (old_variance, variance * (count / (count - 1)))
    running = [ops.cast(old, new.dtype) * (1 - momentum) + new * momentum for old, new in pairs]
    return [y, mean, inverse, *map(StopGradient(), running)]


@rule("native_batch_norm_backward")
def batch_norm_backward(
    op: Call,
    grad: Node,
    x: Node,
    gain: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    saved_mean: Node | None,
    saved_inverse: Node | None,
    training: bool,
    epsilon: float,
    mask: Sequence[bool],
) -> list[Node | None]:
    grad, x, axes = widen(grad), widen(x), _across_batch(x)
    mean = _by_channel(x, saved_mean if training else running_mean, 0)
    if training:
        inverse = _by_channel(x, saved_inverse, 1)
    else:
        inverse = inverse_deviation(_by_channel(x, running_variance, 1), epsilon)
    standard, scale = (x - mean) * inverse, inverse * _by_channel(x, gain, 1)
    of_x = _of_input(grad, standard, scale, axes) if training else grad * scale
    return _masked([of_x, *_of_parameters(grad, standard, axes)], mask)
