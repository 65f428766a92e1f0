"""ONNX Runtime's GroupQueryAttention, in whose cache each row of the batch has its own length."""

import math

from fusery.errors import GraphError, UnsupportedError
from fusery.graph import Node, composites, ops
from fusery.graph.axes import along, expand_axes
from fusery.graph.ops import widen
from fusery.graph.spec import INT64
from fusery.onnx.call import Call
from fusery.onnx.microsoft import rule
from fusery.onnx.rules.attention import mixed, rotated, scores_of, split_heads
from fusery.onnx.rules.layer_norms import rms_norm
from fusery.onnx.rules.shapes import cut
from fusery.sizes import maximum


@rule(
    "GroupQueryAttention",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=float,
    k_norm_epsilon=float,
    sliding_window_cache=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=int,
)
def group_query_attention(
    op: Call,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_keys: Node | None,
    past_values: Node | None,
    last_places: Node,
    total_length: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sinks: Node | None = None,
    key_scale: Node | None = None,
    value_scale: Node | None = None,
    query_gain: Node | None = None,
    key_gain: Node | None = None,
    query_lengths: Node | None = None,
) -> tuple[Node, ...]:
    if op["sliding_window_cache"] or {op["k_quant_type"], op["v_quant_type"]} != {"NONE"}:
        hint = "export the model with a cache of floats, and of the full length"
        raise UnsupportedError("its cache is quantised, or holds only a window", hint=hint)
    queries, keys, values = _heads(op, query, key, value)
    if query_gain and key_gain:
        queries, keys = _normed(op, queries, query_gain, "q"), _normed(op, keys, key_gain, "k")
    batch, _, count, _ = queries.shape
    lengths = ops.reshape(ops.cast(last_places, INT64), (batch, 1)) + 1
    new = ops.reshape(ops.cast(query_lengths, INT64), (batch, 1)) if query_lengths else count
    places = ops.binary("max", lengths - new, 0) + ops.iota((1, count), 1)
    if op["do_rotary"]:
        if not (cos and sin):
            raise GraphError("do_rotary needs 'cos_cache' and 'sin_cache'")
        turns = places if positions is None else positions
        queries, keys = (
            rotated(x, cos, sin, turns, op["rotary_interleaved"]) for x in (queries, keys)
        )
    [total] = op.sizes(total_length, "total_sequence_length")
    keys, values = (
        _cached(past_keys, keys, places, total),
        _cached(past_values, values, places, total),
    )
    scores = scores_of(op, queries, ops.slice_axis(keys, 2, 0, total))
    if cap := op["softcap"]:
        scores = cap * ops.unary("tanh", scores / cap)
    if bias is not None:
        scores += widen(ops.slice_axis(bias, -1, 0, total))
    weights = _softmax(
        op, ops.select(_visible(op, places, lengths, total), scores, -math.inf), sinks
    )
    y = mixed(weights, ops.slice_axis(values, 2, 0, total))
    return y, keys, values, ops.cast(weights if op["qk_output"] == 2 else scores, y.dtype)


def _heads(op: Call, query: Node, key: Node | None, value: Node | None) -> list[Node]:
    counts = [op["num_heads"], op["kv_num_heads"], op["kv_num_heads"]]
    if key and value:
        return list(map(split_heads, (query, key, value), counts))
    return cut(split_heads(query, sum(counts)), 1, counts)


def _normed(op: Call, x: Node, gain: Node, letter: str) -> Node:
    epsilon = op.get(f"{letter}_norm_epsilon", op["qk_norm_epsilon"])
    return ops.cast(rms_norm(widen(x), [-1], epsilon, widen(gain))[0], x.dtype)


def _cached(past: Node | None, new: Node, places: Node, total: int) -> Node:
    """The cache with the new rows at their places, and zeros after them.

    It grows only if it has no room for `total`.
    """
    batch, heads, _, depth = new.shape
    if past is None:
        room = ops.full((batch, heads, total, depth), 0, new.dtype)
    else:
        firsts = along(ops.slice_axis(places, 1, 0, 1), 0, 4)
        kept = ops.select(ops.compare("lt", ops.iota((past.shape[2], 1), 0), firsts), past, 0)
        room = ops.pad(kept, [0, 0], [maximum(total - past.shape[2], 0), 0])
    rows, head = (ops.iota((batch, heads, 1), axis) for axis in (0, 1))
    return ops.scatter("set", room, new, rows, head, expand_axes(places, [1]))


def _visible(op: Call, places: Node, lengths: Node, total: int) -> Node:
    key, place = ops.iota([total], 0), expand_axes(places, [1, 3])
    if not op["causal"]:
        return ops.compare("lt", key, along(lengths, 0, 4))
    visible, window = ops.compare("le", key, place), op["local_window_size"]
    return visible & ops.compare("gt", key, place - window) if window >= 0 else visible


def _softmax(op: Call, scores: Node, sinks: Node | None) -> Node:
    """A sink is one more score for each head, whose weight goes to no value."""
    if sinks is None and op["smooth_softmax"] != 1:
        return composites.softmax(scores, [-1])
    sink = along(widen(sinks), 1, 4) if sinks else ops.constant(0, scores.dtype)
    peak = ops.binary("max", ops.reduce("max", scores, [-1], keepdims=True), sink)
    powers = ops.unary("exp", scores - peak)
    return powers / (ops.reduce("add", powers, [-1], keepdims=True) + ops.unary("exp", sink - peak))
