"""Normalisations."""

from fusery.errors import UnsupportedError
from fusery.graph import Node, ops
from fusery.graph.axes import along, expand_axes
from fusery.graph.composites import inverse_deviation, moments, normalize, normalize_folded
from fusery.graph.ops import widen
from fusery.graph.primitives import Pool
from fusery.onnx.call import Call, rule, widened
from fusery.onnx.rules.reductions import norm
from fusery.onnx.tensors import dtype_of


def _per_channel(vector: Node, x: Node) -> Node:
    return along(ops.cast(vector, x.dtype), min(1, x.ndim - 1), x.ndim)


@rule("LayerNormalization")
def layer_norm(op: Call, x: Node, scale: Node, bias: Node | None = None) -> tuple[Node, ...]:
    axes = range(ops.normalize_axis(op["axis"], x.ndim), x.ndim)
    wide, epsilon = widen(x), op["epsilon"]
    mean, variance = moments(wide, axes)
    y = normalize(wide, mean, variance, epsilon, widen(scale), bias and widen(bias))
    inverse = inverse_deviation(variance, epsilon)
    stash = dtype_of(op["stash_type"])
    return ops.cast(y, x.dtype), ops.cast(mean, stash), ops.cast(inverse, stash)


@rule("InstanceNormalization")
@widened
def instance_norm(op: Call, x: Node, scale: Node, bias: Node) -> Node:
    gain, shift = _per_channel(scale, x), _per_channel(bias, x)
    return normalize(x, *moments(x, range(2, x.ndim)), op["epsilon"], gain, shift)


@rule("GroupNormalization")
@widened
def group_norm(op: Call, x: Node, scale: Node, bias: Node) -> Node:
    batch, channels, *sizes = x.shape
    grouped = ops.reshape(x, (batch, op["num_groups"], channels // op["num_groups"], *sizes))
    y = normalize(grouped, *moments(grouped, range(2, grouped.ndim)), op["epsilon"])
    if op.version >= 21:  # before it, there was one scale and bias for each group
        y = ops.reshape(y, x.shape)
    return ops.reshape(y * _per_channel(scale, y) + _per_channel(bias, y), x.shape)


@rule("MeanVarianceNormalization")
@widened
def mean_variance_norm(op: Call, x: Node) -> Node:
    mean, variance = moments(x, op["axes"] or range(x.ndim))
    return (x - mean) / (ops.unary("sqrt", variance) + float(op.get("epsilon", 1e-9)))


@rule("BatchNormalization")
def batch_norm(op: Call, x: Node, *statistics: Node) -> tuple[Node, ...]:
    if op.version < 14 and any(op.node.output[1:]):
        hint = "export the model in eval mode, or for opset 14 or later"
        raise UnsupportedError("its training mode needs opset 14", hint=hint)
    wide = widen(x)
    if op.get("spatial", 1):
        gain, bias, mean, variance = (_per_channel(vector, wide) for vector in statistics)
    else:
        gain, bias, mean, variance = (expand_axes(widen(table), [0]) for table in statistics)
    if not op.get("training_mode"):
        y = normalize_folded(wide, mean, variance, op["epsilon"], gain, bias)
        return (ops.cast(y, x.dtype),)
    batch_mean, batch_variance = moments(wide, [0, *range(2, x.ndim)])
    y = normalize(wide, batch_mean, batch_variance, op["epsilon"], gain, bias)
    running = [
        ops.cast(ops.reshape(old * op["momentum"] + new * (1 - op["momentum"]), s.shape), s.dtype)
        for old, new, s in zip((mean, variance), (batch_mean, batch_variance), statistics[2:])
    ]
    return ops.cast(y, x.dtype), *running


@rule("LpNormalization")
@widened
def lp_norm(op: Call, x: Node) -> Node:
    length = norm(x, [op["axis"]], op["p"])
    return x / ops.select(ops.compare("eq", length, 0), 1, length)


@rule("LRN")
@widened
def local_response_norm(op: Call, x: Node) -> Node:
    size = op["size"]
    neighbours = Pool("add", (size,), (1,), (1,), ((size - 1) // 2,), (size // 2,))
    energy = ops.move_axis(neighbours(ops.move_axis(x * x, 1, -1)), -1, 1)
    return x / ops.binary("pow", energy * (op["alpha"] / size) + op["bias"], op["beta"])
