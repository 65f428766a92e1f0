"""Layers as functions without state. Each takes arrays or Tensors, and gives a Tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusery.array import Tensor
from fusery.array.masked import elementwise
from fusery.errors import ArgumentError, DTypeError, ShapeError
from fusery.graph import Node, composites, ops, random
from fusery.graph.composites import moments, normalize
from fusery.graph.node import current_origin
from fusery.graph.spec import DType
from fusery.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
)
from fusery.nn.operands import Value, as_type, by_channel, float_type, node_of, result, wide
from fusery.nn.spatial import adaptive_avg_pool, avg_pool, conv, conv_transpose, max_pool

__all__ = [
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "huber_loss",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool",
    "mse_loss",
    "nll_loss",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def _in_floats(function: Callable[..., Node], x: Value, *settings: Any) -> Tensor:
    dtype = float_type(x)
    return result(function(wide(x, dtype), *settings), dtype)


@elementwise
def relu(x: Value) -> Tensor:
    """max(x, 0), with gradient 0 at 0."""
    return Tensor(composites.relu(node_of(x)))


@elementwise
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Tensor:
    return _in_floats(composites.leaky_relu, x, negative_slope)


@elementwise
def elu(x: Value, alpha: float = 1.0) -> Tensor:
    return _in_floats(composites.elu, x, alpha)


@elementwise
def tanh(x: Value) -> Tensor:
    return _in_floats(partial(ops.unary, "tanh"), x)


@elementwise
def sigmoid(x: Value) -> Tensor:
    return _in_floats(composites.sigmoid, x)


@elementwise
def silu(x: Value) -> Tensor:
    return _in_floats(composites.silu, x)


@elementwise
def softplus(x: Value) -> Tensor:
    """log(1 + exp(x))."""
    return _in_floats(composites.softplus, x)


@elementwise
def gelu(x: Value, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return _in_floats(composites.gelu, x, approximate == "tanh")


def softmax(x: Value, dim: int = -1) -> Tensor:
    return _in_floats(composites.softmax, x, [dim])


def log_softmax(x: Value, dim: int = -1) -> Tensor:
    return _in_floats(composites.log_softmax, x, [dim])


def linear(x: Value, weight: Value, bias: Value = None) -> Tensor:
    """x @ weight.T + bias."""
    dtype = float_type(x, weight, bias)
    rows, w = as_type(x, dtype), as_type(weight, dtype)
    if w.ndim != 2 or rows.shape[-1:] != w.shape[1:]:
        raise ShapeError(
            f"a linear layer with weight {w.spec} cannot take {rows.spec}",
            hint="the input's last axis must be as long as the weight's",
            where=current_origin(),
        )
    y = ops.matmul(rows, ops.transpose(w, (1, 0)))
    return Tensor(y if bias is None else y + as_type(bias, dtype))


def embedding(ids: Value, weight: Value) -> Tensor:
    index = node_of(ids)
    if index.spec.kind not in "iu":
        raise DTypeError(f"ids must be integers, not {index.spec}", where=current_origin())
    return Tensor(ops.gather(node_of(weight), index))


def layer_norm(
    x: Value, shape: Sequence[int], weight: Value = None, bias: Value = None, eps: float = 1e-5
) -> Tensor:
    """Normalise over the trailing axes, which have the given shape."""
    dtype = float_type(x, weight, bias)
    y = wide(x, dtype)
    if y.shape[-len(shape) :] != tuple(shape):
        message = f"the shape of {y.spec} does not end in {tuple(shape)}"
        raise ShapeError(message, where=current_origin())
    gain, shift = (None if v is None else wide(v, dtype) for v in (weight, bias))
    return result(normalize(y, *moments(y, range(-len(shape), 0)), eps, gain, shift), dtype)


def batch_norm(
    x: Value, mean: Value, var: Value, weight: Value = None, bias: Value = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each channel, on axis 1, by the given statistics."""
    dtype = float_type(x, weight, bias)
    y, variance = wide(x, dtype), wide(var, dtype)
    if y.shape[1:2] != variance.shape:
        message = f"axis 1 of {y.spec} must hold {variance.spec.size} channels"
        raise ShapeError(message, where=current_origin())
    centre, spread = by_channel(wide(mean, dtype), y.ndim), by_channel(variance, y.ndim)
    gain, shift = (
        None if v is None else by_channel(wide(v, dtype), y.ndim) for v in (weight, bias)
    )
    return result(normalize(y, centre, spread, eps, gain, shift), dtype)


def dropout(x: Value, p: float, state: Value) -> Tensor:
    """Zero each element with probability p, and scale the rest up to keep the mean.

    `state` is two integers, a key and a counter. The same state gives the same mask.
    """
    if not 0 <= p <= 1:
        raise ArgumentError(f"p is a probability, not {p}", where=current_origin())
    dtype = float_type(x)
    y = wide(x, dtype)
    kept = random.survivors(node_of(state), y.shape, p)
    return result(ops.select(kept, y * random.survivor_scale(p), 0), dtype)


def attention_weights(
    query: Value, key: Value, mask: Value, is_causal: bool, dtype: DType
) -> Tensor:
    q, k, seen = wide(query, dtype), wide(key, dtype), None if mask is None else node_of(mask)
    return result(composites.attention_weights(q, k, seen, is_causal), dtype)


def scaled_dot_product_attention(
    query: Value, key: Value, value: Value, attn_mask: Value = None, is_causal: bool = False
) -> Tensor:
    """Over [..., length, features]. A float mask is added to the scores; any other is true where
    a query may see a key."""
    dtype = float_type(query, key, value)
    weights = attention_weights(query, key, attn_mask, is_causal, dtype)
    return Tensor(ops.matmul(weights.node, as_type(value, dtype)))
