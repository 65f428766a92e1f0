"""Activations, softmax and dropout."""

import math
from collections.abc import Sequence

from fusery.errors import UnsupportedError
from fusery.graph import Node, composites, ops
from fusery.graph.spec import BOOL
from fusery.onnx.call import Call, rule, widened


@rule("Relu")
def relu(op: Call, x: Node) -> Node:
    return composites.relu(x)


@rule("LeakyRelu")
@widened
def leaky_relu(op: Call, x: Node) -> Node:
    return composites.leaky_relu(x, op["alpha"])


@rule("PRelu")
def parametric_relu(op: Call, x: Node, slope: Node) -> Node:
    return composites.leaky_relu(x, slope)


@rule("Sigmoid", "Softplus")
@widened
def smooth(op: Call, x: Node) -> Node:
    return composites.sigmoid(x) if op.name == "Sigmoid" else composites.softplus(x)


def _row_axes(op: Call, x: Node) -> Sequence[int]:
    """Before opset 13, a row is everything from `axis` on."""
    axis = ops.normalize_axis(op["axis"], x.ndim)
    return [axis] if op.version >= 13 else range(axis, x.ndim)


@rule("Softmax")
@widened
def softmax(op: Call, x: Node) -> Node:
    return composites.softmax(x, _row_axes(op, x))


@rule("LogSoftmax")
@widened
def log_softmax(op: Call, x: Node) -> Node:
    return composites.log_softmax(x, _row_axes(op, x))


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
