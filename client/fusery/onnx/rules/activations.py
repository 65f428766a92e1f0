"""Activations, softmax and dropout."""

import math
from collections.abc import Sequence

from fusery.errors import UnsupportedError
from fusery.graph import Node, ops
from fusery.graph.node import Operand
from fusery.graph.primitives import StopGradient
from fusery.graph.spec import BOOL
from fusery.onnx.call import Call, rule, widened


def rectify(x: Node) -> Node:
    """Not `max`, whose gradient at 0 would be a half where PyTorch's is 0."""
    return ops.select(ops.compare("le", x, 0), 0, x)


def leak(x: Node, slope: Operand) -> Node:
    return ops.select(ops.compare("gt", x, 0), x, x * slope)


def logistic(x: Node) -> Node:
    """In the form whose value and gradient overflow for no x."""
    negative = ops.compare("lt", x, 0)
    small = ops.unary("exp", ops.select(negative, x, -x))
    return ops.select(negative, small, 1) / (small + 1)


def soft_plus(x: Node) -> Node:
    """log(1 + exp(x)), without the overflow."""
    negative = ops.compare("lt", x, 0)
    small = ops.unary("exp", ops.select(negative, x, -x))
    return ops.select(negative, 0, x) + ops.unary("log1p", small)


@rule("Relu")
def relu(op: Call, x: Node) -> Node:
    return rectify(x)


@rule("LeakyRelu")
@widened
def leaky_relu(op: Call, x: Node) -> Node:
    return leak(x, op["alpha"])


@rule("PRelu")
def parametric_relu(op: Call, x: Node, slope: Node) -> Node:
    return leak(x, slope)


@rule("Sigmoid")
@widened
def sigmoid(op: Call, x: Node) -> Node:
    return logistic(x)


@rule("Softplus")
@widened
def softplus(op: Call, x: Node) -> Node:
    return soft_plus(x)


def _row_axes(op: Call, x: Node) -> Sequence[int]:
    """Before opset 13, a row is everything from `axis` on."""
    axis = ops.normalize_axis(op["axis"], x.ndim)
    return [axis] if op.version >= 13 else range(axis, x.ndim)


def _below_maximum(x: Node, axes: Sequence[int]) -> Node:
    return x - StopGradient()(ops.reduce("max", x, axes, keepdims=True))


@rule("Softmax")
@widened
def softmax(op: Call, x: Node) -> Node:
    axes = _row_axes(op, x)
    powers = ops.unary("exp", _below_maximum(x, axes))
    return powers / ops.reduce("add", powers, axes, keepdims=True)


@rule("LogSoftmax")
@widened
def log_softmax(op: Call, x: Node) -> Node:
    """The maxima's ones are summed apart, so that a log-probability near 0 keeps its digits."""
    axes = _row_axes(op, x)
    shifted = _below_maximum(x, axes)
    ones = ops.cast(ops.compare("eq", shifted, 0), x.dtype)
    maxima = ops.reduce("add", ones, axes, keepdims=True)
    others = ops.reduce("add", ops.unary("exp", shifted) - ones, axes, keepdims=True)
    return shifted - ops.unary("log1p", others + (maxima - 1))


@rule("Hardmax")
def hardmax(op: Call, x: Node) -> Node:
    axis = _row_axes(op, x)[0]
    rows = x if op.version >= 13 else ops.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    first = ops.arg_reduce("max", rows, axis, keepdims=True)
    chosen = ops.compare("eq", ops.iota(rows.shape, axis), first)
    return ops.reshape(ops.cast(chosen, x.dtype), x.shape)


@rule("Dropout")
def dropout(
    op: Call, x: Node, ratio: Node | None = None, training: Node | None = None
) -> tuple[Node, Node]:
    trains = training is not None and op.scalar(training, "training_mode")
    if trains and (ratio is None or op.scalar(ratio, "ratio") != 0):
        raise UnsupportedError("in training mode it draws random numbers; export in eval mode")
    return x, ops.full(x.shape, 1, BOOL if op.version >= 10 else x.dtype)
