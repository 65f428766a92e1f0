"""Activation functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fusery.array import Tensor
from fusery.errors import ArgumentError
from fusery.graph import Node, ops
from fusery.graph.composites import activations
from fusery.nn.operands import Value, float_type, node_of, result, wide


def _in_floats(function: Callable[..., Node], x: Value, *settings: Any) -> Tensor:
    dtype = float_type(x)
    return result(function(wide(x, dtype), *settings), dtype)


def relu(x: Value) -> Tensor:
    """max(x, 0), with gradient 0 at 0."""
    return Tensor(activations.relu(node_of(x)))


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Tensor:
    return _in_floats(activations.leaky_relu, x, negative_slope)


def elu(x: Value, alpha: float = 1.0) -> Tensor:
    return _in_floats(activations.elu, x, alpha)


def tanh(x: Value) -> Tensor:
    return _in_floats(partial(ops.unary, "tanh"), x)


def sigmoid(x: Value) -> Tensor:
    return _in_floats(activations.sigmoid, x)


def silu(x: Value) -> Tensor:
    return _in_floats(activations.silu, x)


def softplus(x: Value) -> Tensor:
    """log(1 + exp(x))."""
    return _in_floats(activations.softplus, x)


def gelu(x: Value, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return _in_floats(activations.gelu, x, approximate == "tanh")


def softmax(x: Value, dim: int = -1) -> Tensor:
    return _in_floats(activations.softmax, x, [dim])


def log_softmax(x: Value, dim: int = -1) -> Tensor:
    return _in_floats(activations.log_softmax, x, [dim])
