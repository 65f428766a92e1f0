"""Scaled dot-product attention, as the user calls it and as PyTorch's CPU kernel spells it."""

import math

from fusery.errors import UnsupportedError
from fusery.graph import Node, attention, composites, ops, random
from fusery.graph.matrices import as_column, swapped
from fusery.graph.primitives import StopGradient
from fusery.sizes import is_open
from fusery.torch.call import Call, Scalar, rule


def _operands(op: Call, query: Node, key: Node, value: Node, grouped: bool) -> list[Node]:
    shared = [attention.with_heads(x, query.shape[-3]) if grouped else x for x in (key, value)]
    return [op.wide(x) for x in (query, *shared)]


def _scale(op: Call, query: Node, scale: Scalar | None) -> Node:
    if scale is None and is_open(query.shape[-1]):
        return 1 / ops.unary("sqrt", op.wide(query.shape[-1]))
    return op.wide(1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale)


@rule("scaled_dot_product_attention.default")
def attend(
    op: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    rate: float,
    causal: bool,
    scale: Scalar | None,
    enable_gqa: bool,
) -> Node:
    q, k, v = _operands(op, query, key, value, enable_gqa)
    if not rate:
        return attention.attention(q, k, v, mask, causal, _scale(op, q, scale))
    scores, blind = attention.scores(q, k, mask, causal, _scale(op, q, scale))
    kept = random.survivors(op.state(), scores.shape, rate)
    weights = composites.softmax(scores, [-1]) * random.survivor_scale(rate)
    return ops.matmul(ops.select(kept if blind is None else kept & ~blind, weights, 0), v)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash(
    op: Call,
    query: Node,
    key: Node,
    value: Node,
    rate: float,
    causal: bool,
    attn_mask: Node | None,
    scale: Scalar | None,
) -> tuple[Node, Node]:
    """Also gives the logarithm of each row's total, which only the backward pass reads."""
    if rate:
        raise UnsupportedError("PyTorch's kernel has no dropout")
    q, k, v = _operands(op, query, key, value, grouped=True)
    scores, blind = attention.scores(q, k, attn_mask, causal, _scale(op, q, scale))
    peaks = StopGradient()(ops.reduce("max", scores, [-1], keepdims=True))
    totals = ops.reduce("add", ops.unary("exp", scores - peaks), [-1], keepdims=True)
    logs = peaks + ops.unary("log", totals)
    logs = logs if blind is None else ops.select(blind, 0, logs)
    result = attention.attention(q, k, v, attn_mask, causal, _scale(op, q, scale))
    return result, ops.reshape(logs, logs.shape[:-1])


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_backward(
    op: Call,
    grad: Node,
    query: Node,
    key: Node,
    value: Node,
    result: Node,
    logs: Node,
    rate: float,
    causal: bool,
    attn_mask: Node | None,
    scale: Scalar | None,
) -> tuple[Node, Node, Node]:
    q, k, v = _operands(op, query, key, value, grouped=True)
    grad, factor = op.wide(grad), _scale(op, q, scale)
    scores, blind = attention.scores(q, k, attn_mask, causal, factor)
    weights = ops.unary("exp", scores - as_column(ops.cast(logs, scores.dtype)))
    weights = weights if blind is None else ops.select(blind, 0, weights)
    means = ops.reduce("add", grad * op.wide(result), [-1], keepdims=True)
    of_scores = weights * (ops.matmul(grad, swapped(v)) - means) * factor
    return (
        ops.matmul(of_scores, k),
        _by_head(ops.matmul(swapped(of_scores), q), key.shape[1]),
        _by_head(ops.matmul(swapped(weights), grad), value.shape[1]),
    )


def _by_head(grad: Node, heads: int) -> Node:
    """Summed over the queries' heads that share each one."""
    batch, count, *rest = grad.shape
    if count == heads:
        return grad
    return ops.reduce("add", ops.reshape(grad, (batch, heads, count // heads, *rest)), [2])
