"""ONNX Runtime's normalisations, most of which have a sum or an embedding fused in."""

from collections.abc import Sequence

from fusery.graph import Node, composites, ops
from fusery.graph.axes import along
from fusery.graph.composites import inverse_deviation, moments, normalize
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT32, INT32
from fusery.onnx.call import Call
from fusery.onnx.microsoft import rule
from fusery.onnx.rules import normalization
from fusery.onnx.rules.quantization import dequantized
from fusery.onnx.tensors import dtype_of

_ALONG_ROWS = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_GROUPED = {"groups": int, "activation": int, "channels_last": 1, "epsilon": 1e-5}

rule("LayerNormalization", **_ALONG_ROWS)(normalization.layer_norm)


def rms_norm(x: Node, axes: Sequence[int], epsilon: float, gain: Node) -> tuple[Node, Node]:
    """With the factor of each row."""
    inverse = inverse_deviation(ops.mean(x * x, axes, keepdims=True), epsilon)
    return x * inverse * gain, inverse


@rule("SimplifiedLayerNormalization", **_ALONG_ROWS)
def simplified(op: Call, x: Node, gain: Node) -> tuple[Node, Node]:
    axes = range(ops.normalize_axis(op["axis"], x.ndim), x.ndim)
    y, inverse = rms_norm(widen(x), axes, op["epsilon"], widen(gain))
    return ops.cast(y, gain.dtype), ops.cast(inverse, dtype_of(op["stash_type"]))


def _total(first: Node, *others: Node | None) -> Node:
    return sum((widen(x) for x in others if x), widen(first))


@rule("SkipLayerNormalization", epsilon=1e-12)
def skip(
    op: Call,
    x: Node,
    skipped: Node,
    gain: Node,
    shift: Node | None = None,
    bias: Node | None = None,
) -> tuple[Node, ...]:
    total, epsilon = _total(x, bias, skipped), op["epsilon"]
    mean, variance = moments(total, [-1])
    y = normalize(total, mean, variance, epsilon, widen(gain), shift and widen(shift))
    statistics = (ops.cast(z, FLOAT32) for z in (mean, inverse_deviation(variance, epsilon)))
    return ops.cast(y, x.dtype), *statistics, ops.cast(total, x.dtype)


@rule("SkipSimplifiedLayerNormalization", epsilon=1e-12)
def skip_simplified(
    op: Call, x: Node, skipped: Node, gain: Node, bias: Node | None = None
) -> tuple[Node, ...]:
    total = _total(x, bias, skipped)
    y, inverse = rms_norm(total, [-1], op["epsilon"], widen(gain))
    inverse = ops.cast(inverse, FLOAT32)
    return ops.cast(y, x.dtype), ops.full_like(inverse, 0), inverse, ops.cast(total, x.dtype)


@rule("EmbedLayerNormalization", epsilon=1e-12, mask_index_type=int)
def embed(
    op: Call,
    ids: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    gain: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
) -> tuple[Node, ...]:
    """Also gives each row's number of tokens, and the sum of the embeddings."""
    batch, length = ids.shape
    if positions is None:
        table = ops.require(position_table, length, position_table.shape[0])
        placed = ops.conform(ops.slice_axis(table, 0, 0, length), [length])
    else:
        placed = ops.gather(position_table, positions)
    typed = segments and segment_table and ops.gather(segment_table, segments)
    total = _total(ops.gather(word_table, ids), placed, typed)
    y = normalize(total, *moments(total, [-1]), op["epsilon"], widen(gain), widen(shift))
    counts = ops.full([batch], 0, INT32)
    if mask is not None:
        counts = ops.reduce("add", ops.cast(ops.compare("eq", mask, 1), INT32), [1])
    return ops.cast(y, gain.dtype), counts, ops.cast(total, gain.dtype)


@rule("QEmbedLayerNormalization", epsilon=1e-12)
def quantized_embed(op: Call, ids: Node, *rest: Node | None) -> tuple[Node, ...]:
    """Its three tables, gain and shift come as codes, then as scales, and then as zero points."""
    segments, mask = rest[0], rest[6]
    parts = zip(rest[1:6], rest[7:12], rest[12:], strict=True)
    words, positions, types, gain, shift = (
        codes and scale and dequantized(op, codes, scale, zero, FLOAT32)
        for codes, scale, zero in parts
    )
    if not (words and positions and gain and shift):
        raise ValueError("a table, its gain, its shift or one of their scales is missing")
    return embed(op, ids, segments, words, positions, types, gain, shift, mask)[:2]


@rule("GroupNorm", **_GROUPED)
def group_norm(op: Call, x: Node, gain: Node, shift: Node) -> Node:
    axis = -1 if op["channels_last"] else 1
    images = ops.move_axis(widen(x), axis, 1)
    batch, channels, *sizes = images.shape
    groups = ops.reshape(images, (batch, op["groups"], channels // op["groups"], *sizes))
    y = normalize(groups, *moments(groups, range(2, groups.ndim)), op["epsilon"])
    y = ops.move_axis(ops.reshape(y, images.shape), 1, axis)
    y = y * along(widen(gain), axis, x.ndim) + along(widen(shift), axis, x.ndim)
    return ops.cast(composites.silu(y) if op["activation"] else y, x.dtype)


@rule("SkipGroupNorm", **_GROUPED)
def skip_group_norm(
    op: Call, x: Node, gain: Node, shift: Node, skipped: Node, bias: Node | None = None
) -> tuple[Node, Node]:
    axis = -1 if op["channels_last"] else 1
    if skipped.ndim == 2:  # one number for each image and channel
        skipped = ops.move_axis(ops.reshape(skipped, (*skipped.shape, 1, 1)), 1, axis)
    total = _total(x, bias and along(bias, axis, x.ndim), skipped)
    return ops.cast(group_norm(op, total, gain, shift), x.dtype), ops.cast(total, x.dtype)
