"""Operators that draw random numbers."""

from fusery.graph import Node, composites, ops, random
from fusery.graph.axes import expand_axes
from fusery.graph.ops import widen
from fusery.graph.primitives import Scan
from fusery.graph.spec import BOOL, FLOAT32, DType, Shape, accumulator
from fusery.onnx.call import Call, rule
from fusery.onnx.tensors import dtype_of


def _state(op: Call) -> Node:
    return op.draws.next_state(op.get("seed"))


def _type(op: Call, like: Node | None) -> tuple[Shape, DType]:
    if like is None:
        return tuple(op["shape"]), dtype_of(op["dtype"])
    return like.shape, dtype_of(op["dtype"]) if "dtype" in op.attributes else like.dtype


@rule("RandomNormal", "RandomNormalLike")
def normal(op: Call, like: Node | None = None) -> Node:
    shape, dtype = _type(op, like)
    draws = random.normal(_state(op), shape, accumulator(dtype))
    return ops.cast(draws * op["scale"] + op["mean"], dtype)


@rule("RandomUniform", "RandomUniformLike")
def uniform(op: Call, like: Node | None = None) -> Node:
    shape, dtype = _type(op, like)
    draws = widen(random.uniform(_state(op), shape, dtype))
    return ops.cast(draws * (op["high"] - op["low"]) + op["low"], dtype)


@rule("Bernoulli")
def bernoulli(op: Call, chances: Node) -> Node:
    shape, dtype = _type(op, chances)
    draws = random.uniform(_state(op), shape, accumulator(chances.dtype))
    return ops.cast(ops.compare("lt", draws, widen(chances)), dtype)


@rule("Multinomial")
def multinomial(op: Call, logits: Node) -> Node:
    """Each sample counts the classes whose running total its draw has passed."""
    totals = Scan("add", 1)(composites.softmax(widen(logits), [1]))
    draws = random.uniform(_state(op), (logits.shape[0], op["sample_size"]), totals.dtype)
    reach = draws * ops.slice_axis(totals, 1, -1, None)
    passed = ops.compare("le", expand_axes(totals, [1]), expand_axes(reach, [2]))
    return ops.reduce("add", ops.cast(passed, dtype_of(op["dtype"])), [2])


@rule("Dropout")
def dropout(
    op: Call, x: Node, ratio: Node | None = None, training: Node | None = None
) -> tuple[Node, Node]:
    if training is None or not op.scalar(training, "training_mode"):
        return x, ops.full(x.shape, 1, BOOL if op.version >= 10 else x.dtype)
    share = ops.cast(ops.reshape(ratio, ()), FLOAT32) if ratio else ops.constant(0.5, FLOAT32)
    if op.statics.is_fixed(share) and op.scalar(share, "ratio") == 0:
        return x, ops.full(x.shape, 1, BOOL)
    kept = ops.compare("ge", random.uniform(_state(op), x.shape), share)
    scaled = widen(x) / ops.cast(1 - share, accumulator(x.dtype))
    return ops.cast(ops.select(kept, scaled, 0), x.dtype), kept
