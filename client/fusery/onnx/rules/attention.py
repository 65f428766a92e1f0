"""ONNX Runtime's attention operators, as the products and the softmax that the compiler fuses.

Heads lie as [batch, heads, length, depth].
"""

import math

from fusery.errors import GraphError, ShapeError, UnsupportedError
from fusery.graph import Node, composites, ops
from fusery.graph.axes import along, expand_axes, pick, stack
from fusery.graph.ops import widen
from fusery.onnx.call import Call
from fusery.onnx.microsoft import PLAIN_EXPORT, rule
from fusery.onnx.rules.qoperators import matmul_to_float
from fusery.onnx.rules.shapes import cut

_COMMON = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_WITH_PAST = {"do_rotary": 0, "past_present_share_buffer": 0}


def split_heads(x: Node, count: int) -> Node:
    batch, length, width = x.shape
    return ops.transpose(ops.reshape(x, (batch, length, count, width // count)), (0, 2, 1, 3))


def join_heads(x: Node) -> Node:
    batch, heads, length, depth = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def _grouped_product(a: Node, b: Node) -> Node:
    """Each head of b serves a run of the heads of a."""
    (batch, heads, *matrix), shared = a.shape, b.shape[1]
    if heads == shared:
        return ops.matmul(a, b)
    groups = ops.reshape(a, (batch, shared, heads // shared, *matrix))
    y = ops.matmul(groups, expand_axes(b, [2]))
    return ops.reshape(y, (y.shape[0], heads, *y.shape[3:]))


def scores_of(op: Call, queries: Node, keys: Node, bias: Node | None = None) -> Node:
    scale = op["scale"] or 1 / math.sqrt(queries.shape[-1])
    scores: Node = _grouped_product(widen(queries), ops.move_axis(widen(keys), -1, -2)) * scale
    return scores if bias is None else scores + widen(bias)


def mixed(weights: Node, values: Node) -> Node:
    """The weighted sums of the values, with the heads side by side again."""
    return ops.cast(join_heads(_grouped_product(weights, widen(values))), values.dtype)


def _visible(mask: Node, keys: int) -> Node:
    """From each row's length, or its end and start, or a 0 for each key or pair that is hidden."""
    if mask.ndim in (2, 3):
        return ops.compare("gt", expand_axes(mask, range(1, 5 - mask.ndim)), 0)
    if mask.ndim != 1:
        raise UnsupportedError("its mask has four axes, as only CUDA's may", hint=PLAIN_EXPORT)
    return ops.compare("lt", ops.cast(ops.iota([keys], 0), mask.dtype), along(mask, 0, 4))


def _masked(op: Call, scores: Node, mask: Node | None, past: int) -> Node:
    batch, _, count, keys = scores.shape
    if mask is not None:
        if mask.shape == (2 * batch,):
            ends, starts = cut(mask, 0, [batch, batch])
            visible = _visible(ends, keys) & ~_visible(starts, keys)
        else:
            visible = _visible(mask, keys)
        scores += ops.select(visible, ops.constant(0, scores.dtype), op["mask_filter_value"])
    if not op["unidirectional"]:
        return scores
    query, key = (ops.iota((count, keys), axis) for axis in (0, 1))
    visible = ops.compare("le", key, query + past)
    if keys != past + count:  # the last query sees every key, as in ONNX Runtime
        visible |= ops.compare("eq", query, count - 1)
    return ops.select(visible, scores, -math.inf)


def _self_attention(
    op: Call, projected: Node, mask: Node | None, past: Node | None, bias: Node | None = None
) -> tuple[Node, Node]:
    if op["do_rotary"] or op["past_present_share_buffer"]:
        message = "it rotates its keys or shares its cache's memory, as only CUDA's may"
        raise UnsupportedError(message, hint=PLAIN_EXPORT)
    widths = op.get("qkv_hidden_sizes", [projected.shape[-1] // 3] * 3)
    queries, keys, values = (split_heads(x, op["num_heads"]) for x in cut(projected, -1, widths))
    if past is not None:
        keys, values = (ops.concat([pick(past, 0, i), x], 2) for i, x in enumerate((keys, values)))
    if mask is not None and mask.ndim == 2 and mask.shape[1] == 1:  # stands for no mask
        mask = None
    scores = _masked(op, scores_of(op, queries, keys, bias), mask, past.shape[3] if past else 0)
    present = stack([keys, values], 0) if any(op.node.output[1:]) else keys
    return mixed(composites.softmax(scores, [-1]), values), present


@rule("Attention", **_COMMON, **_WITH_PAST, qkv_hidden_sizes=list, rotary_embedding_dim=0)
def attention(
    op: Call,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,
) -> tuple[Node, Node]:
    projected = ops.matmul(x, weights)
    return _self_attention(op, projected + bias if bias else projected, mask, past, attention_bias)


@rule("QAttention", **_COMMON, **_WITH_PAST)
def quantized_attention(
    op: Call,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
) -> tuple[Node, Node]:
    projected = matmul_to_float(op, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(op, projected, mask, past)


def _unpacked(query: Node, key: Node | None, value: Node | None) -> list[Node]:
    """A packed operand is [batch, length, heads, parts, depth]."""

    def parts(x: Node) -> list[Node]:
        batch, length, heads, count, depth = x.shape
        return [ops.reshape(pick(x, 3, i), (batch, length, heads * depth)) for i in range(count)]

    found = [y for x in (query, key, value) if x for y in (parts(x) if x.ndim == 5 else [x])]
    if len(found) != 3:
        raise GraphError("MultiHeadAttention needs queries, keys and values")
    return found


@rule("MultiHeadAttention", **_COMMON)
def multi_head_attention(
    op: Call,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    past_length: Node | None = None,
    beams: Node | None = None,
) -> tuple[Node, ...]:
    if past_length or beams:
        raise UnsupportedError("it shares its cache's memory among beams", hint=PLAIN_EXPORT)
    heads, operands = op["num_heads"], _unpacked(query, key, value)
    if bias is not None:  # keys and values that come as heads have had theirs
        width = operands[0].shape[-1]
        biases = cut(bias, 0, [width, width, bias.shape[0] - 2 * width])
        operands = [x + b if x.ndim == 3 else x for x, b in zip(operands, biases)]
    queries, keys, values = (split_heads(x, heads) if x.ndim == 3 else x for x in operands)
    if past_keys and past_values:
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)
    if mask is not None and mask.shape == (3 * queries.shape[0] + 2,):
        raise UnsupportedError("its mask holds offsets, as only CUDA's may", hint=PLAIN_EXPORT)
    scores = scores_of(op, queries, keys, attention_bias)
    scores = _masked(op, scores, mask, past_keys.shape[2] if past_keys else 0)
    y = mixed(composites.softmax(scores, [-1]), values)
    return y, keys, values, ops.cast(scores, y.dtype)


def rotated(x: Node, cos: Node, sin: Node, positions: Node, interleaved: bool) -> Node:
    """Turn the first pairs of each head, by the tables' rows at [batch or 1, length] positions."""
    half, depth = cos.shape[1], x.shape[-1]
    if 2 * half > depth:
        raise ShapeError(f"tables of {cos.spec} cannot rotate heads of {depth}")
    turning, rest = cut(widen(x), -1, [2 * half, depth - 2 * half])
    axis, pair = (4, (half, 2)) if interleaved else (3, (2, half))
    pairs = ops.reshape(turning, (*x.shape[:-1], *pair))
    cos, sin = (expand_axes(widen(ops.gather(t, positions)), [1, axis]) for t in (cos, sin))
    signs = along(ops.constant([-1, 1], sin.dtype), axis, 5)
    y = ops.reshape(pairs * cos + ops.flip(pairs, [axis]) * (sin * signs), turning.shape)
    return ops.cast(y if 2 * half == depth else ops.concat([y, rest], -1), x.dtype)


@rule(
    "RotaryEmbedding",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    is_packed_batching=0,
    scale=1.0,
)
def rotary_embedding(op: Call, x: Node, positions: Node, cos: Node, sin: Node) -> Node:
    if op["scale"] != 1:
        raise UnsupportedError("it has a scale, which ONNX Runtime ignores", hint="set that to 1")
    heads = x
    if x.ndim == 3:
        whole = x.shape[-1] // (2 * cos.shape[1])
        heads = split_heads(x, op["num_heads"] if op["rotary_embedding_dim"] else whole)
    if positions.ndim < 2:  # the first one's
        positions = ops.reshape(positions, (1, 1)) + ops.iota((1, heads.shape[2]), 1)
    if half := op["rotary_embedding_dim"] // 2:
        cos, sin = (ops.slice_axis(table, 1, 0, half) for table in (cos, sin))
    y = rotated(heads, cos, sin, positions, op["interleaved"])
    return join_heads(y) if x.ndim == 3 else y
