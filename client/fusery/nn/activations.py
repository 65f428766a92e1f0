"""Activation functions."""

import math

from fusery.array import Tensor
from fusery.errors import ArgumentError
from fusery.graph import Node, ops
from fusery.graph.primitives import StopGradient
from fusery.nn.operands import Value, float_type, node_of, result, wide


def relu(x: Value) -> Tensor:
    """max(x, 0), with gradient 0 at 0."""
    node = node_of(x)
    return Tensor(ops.select(ops.compare("le", node, 0), 0, node))


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Tensor:
    dtype = float_type(x)
    node = wide(x, dtype)
    return result(ops.select(ops.compare("gt", node, 0), node, node * negative_slope), dtype)


def elu(x: Value, alpha: float = 1.0) -> Tensor:
    dtype = float_type(x)
    node = wide(x, dtype)
    positive = ops.compare("gt", node, 0)
    below = alpha * ops.unary("expm1", ops.select(positive, 0, node))
    return result(ops.select(positive, node, below), dtype)


def tanh(x: Value) -> Tensor:
    dtype = float_type(x)
    return result(ops.unary("tanh", wide(x, dtype)), dtype)


def _decay(x: Node) -> tuple[Node, Node]:
    """Where x >= 0, and exp(-|x|), which overflows neither itself nor in its gradient."""
    positive = ops.compare("ge", x, 0)
    return positive, ops.unary("exp", ops.select(positive, -x, x))


def _sigmoid(x: Node) -> Node:
    positive, decay = _decay(x)
    return ops.select(positive, 1, decay) / (1 + decay)


def sigmoid(x: Value) -> Tensor:
    dtype = float_type(x)
    return result(_sigmoid(wide(x, dtype)), dtype)


def silu(x: Value) -> Tensor:
    dtype = float_type(x)
    node = wide(x, dtype)
    return result(node * _sigmoid(node), dtype)


def softplus(x: Value) -> Tensor:
    """log(1 + exp(x))."""
    dtype = float_type(x)
    node = wide(x, dtype)
    positive, decay = _decay(node)
    return result(ops.select(positive, node, 0) + ops.unary("log1p", decay), dtype)


def gelu(x: Value, approximate: str = "none") -> Tensor:
    dtype = float_type(x)
    node = wide(x, dtype)
    if approximate == "none":
        step = ops.unary("erf", node * math.sqrt(0.5))
    elif approximate == "tanh":
        step = ops.unary("tanh", math.sqrt(2 / math.pi) * (node + 0.044715 * node * node * node))
    else:
        raise ArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return result(0.5 * node * (1 + step), dtype)


def _below_peak(x: Node, dim: int) -> Node:
    return x - StopGradient()(ops.reduce("max", x, [dim], keepdims=True))


def softmax(x: Value, dim: int = -1) -> Tensor:
    dtype = float_type(x)
    powers = ops.unary("exp", _below_peak(wide(x, dtype), dim))
    return result(powers / ops.reduce("add", powers, [dim], keepdims=True), dtype)


def log_softmax(x: Value, dim: int = -1) -> Tensor:
    dtype = float_type(x)
    shifted = _below_peak(wide(x, dtype), dim)
    total = ops.reduce("add", ops.unary("exp", shifted), [dim], keepdims=True)
    return result(shifted - ops.unary("log", total), dtype)
