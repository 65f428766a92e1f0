"""Random operators. They follow PyTorch's distributions, but draw other numbers."""

import math
from collections.abc import Sequence
from typing import Any

from fusery.errors import UnsupportedError
from fusery.graph import Node, ops, random
from fusery.graph.axes import expand_axes
from fusery.graph.ops import widen
from fusery.graph.primitives import ArgSort, StopGradient
from fusery.graph.spec import BOOL, FLOAT32, INT64, Shape, accumulator
from fusery.torch.call import Call, Scalar, converted, rule


def _shape(like: Node | Sequence[int]) -> Shape:
    return like.shape if isinstance(like, Node) else tuple(like)


@rule("rand", "rand_like")
def rand(op: Call, like: Node | Sequence[int]) -> Node:
    return random.uniform(op.state(), _shape(like), _floats(op))


@rule("randn", "randn_like")
def randn(op: Call, like: Node | Sequence[int]) -> Node:
    return random.normal(op.state(), _shape(like), _floats(op))


def _floats(op: Call) -> Any:
    if op.dtype.kind == "c":
        raise UnsupportedError("it draws real numbers only", hint="draw the two parts apart")
    return op.dtype


@rule("uniform")
def uniform(op: Call, x: Node, low: Scalar, high: Scalar) -> Node:
    return op.wide(low) + op.wide(rand(op, x)) * (op.wide(high) - op.wide(low))


@rule("normal_functional")
def normal_like(op: Call, x: Node, mean: Scalar, deviation: Scalar) -> Node:
    return normal(op, mean, deviation, x.shape)


@rule("normal")
def normal(op: Call, mean: Scalar, deviation: Scalar, shape: Sequence[int] | None = None) -> Node:
    """In PyTorch its gradients are 0."""
    mean, deviation = ops.broadcast(op.wide(mean), op.wide(deviation))
    draws = op.wide(randn(op, mean.shape if shape is None else shape))
    return StopGradient()(mean + deviation * draws)


def _exponential(op: Call, shape: Shape, dtype: Any) -> Node:
    """Never 0, since its logarithm is often taken."""
    draws = random.uniform(op.state(), shape, accumulator(dtype))
    return -ops.unary("log", ops.binary("max", draws, 2.0**-64))


@rule("exponential")
def exponential(op: Call, x: Node, rate: Scalar) -> Node:
    return _exponential(op, x.shape, op.dtype) / op.wide(rate)


def _integers(op: Call, shape: Shape, low: Scalar, high: Scalar) -> Node:
    span = ops.cast(converted(high, INT64) - converted(low, INT64), "uint64")
    offsets = ops.binary("mod", random.random_words(op.state(), shape), span)
    return ops.cast(offsets, INT64) + converted(low, INT64)


@rule("randint")
def randint(op: Call, *arguments: Any) -> Node:
    return _integers(op, tuple(arguments[-1]), *[0, *arguments[:-1]][-2:])


@rule("randint_like")
def randint_like(op: Call, x: Node, *bounds: Scalar) -> Node:
    return _integers(op, x.shape, *[0, *bounds][-2:])


@rule("randperm")
def permutation(op: Call, count: int) -> Node:
    return ArgSort(0)(random.random_words(op.state(), (count,)))


@rule("bernoulli")
def bernoulli(op: Call, x: Node, p: Scalar | None = None) -> Node:
    chance = converted(x if p is None else p, FLOAT32)
    return ops.compare("lt", random.uniform(op.state(), x.shape), chance)


@rule("multinomial")
def multinomial(op: Call, weights: Node, count: int, replacement: bool) -> Node:
    """Each category arrives after a random time that its weight shortens. The first are drawn."""
    weights = widen(weights)
    is_valid = ops.compare("ge", weights, 0) & ops.compare("lt", weights, math.inf)
    has_any = ops.compare("gt", ops.reduce("max", weights, [-1], keepdims=True), 0)
    op.check(is_valid & has_any, "probabilities must be finite, not negative and not all 0")
    if replacement or count == 1:
        weights = ops.broadcast_to(
            expand_axes(weights, [-2]), (*weights.shape[:-1], count, weights.shape[-1])
        )
    times = _exponential(op, weights.shape, weights.dtype) / weights
    if replacement or count == 1:
        return ops.arg_reduce("min", times, -1)
    return ops.slice_axis(ArgSort(times.ndim - 1)(times), -1, 0, count)


@rule("native_dropout")
def dropout(op: Call, x: Node, p: float, training: bool | None) -> tuple[Node, Node]:
    if training is False or p == 0:
        return x, ops.full(x.shape, True, BOOL)
    kept = random.survivors(op.state(), x.shape, p)
    return dropout_backward(op, x, kept, random.survivor_scale(p)), kept


@rule("native_dropout_backward")
def dropout_backward(op: Call, grad: Node, kept: Node, scale: Scalar) -> Node:
    """A product, so that a NaN stays one, as in PyTorch."""
    return op.wide(grad) * ops.select(kept, op.wide(scale), 0)
