"""Loss functions. `reduction` is "mean", "sum" or "none"."""

from fusery.array import Tensor
from fusery.array.convert import node_as
from fusery.array.tensor import traced
from fusery.errors import ArgumentError, DTypeError, ShapeError
from fusery.graph import Node, ops
from fusery.graph.composites import log_softmax, softplus
from fusery.graph.node import current_origin
from fusery.graph.primitives import Iota
from fusery.graph.spec import DType
from fusery.nn.operands import Value, float_type, node_of, result, wide


def _reduced(losses: Node, reduction: str, dtype: DType, count: Node | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction != "none":
        total = ops.reduce("add", losses)
        losses = total / (count or losses.spec.size) if reduction == "mean" else total
    return result(losses, dtype)


def _pair(x: Value, target: Value) -> tuple[Node, Node, DType]:
    """Shapes must be equal: broadcasting [n, 1] against [n] is a classic silent mistake."""
    dtype = float_type(x, target)
    a, b = wide(x, dtype), wide(target, dtype)
    b = ops.conform(b, a.shape)
    if a.shape != b.shape:
        message = f"the prediction has shape {a.shape}, but the target {b.shape}"
        raise ShapeError(message, hint="reshape one of them", where=current_origin())
    return a, b, dtype


def mse_loss(x: Value, target: Value, reduction: str = "mean") -> Tensor:
    a, b, dtype = _pair(x, target)
    return _reduced((a - b) * (a - b), reduction, dtype)


def l1_loss(x: Value, target: Value, reduction: str = "mean") -> Tensor:
    a, b, dtype = _pair(x, target)
    return _reduced(ops.binary("max", a - b, b - a), reduction, dtype)  # with gradient 0 at 0


def huber_loss(x: Value, target: Value, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    a, b, dtype = _pair(x, target)
    error = ops.unary("abs", a - b)
    near = ops.binary("min", error, delta)
    return _reduced(near * (error - 0.5 * near), reduction, dtype)


def binary_cross_entropy_with_logits(x: Value, target: Value, reduction: str = "mean") -> Tensor:
    logits, truth, dtype = _pair(x, target)
    return _reduced(softplus(logits) - logits * truth, reduction, dtype)


def _labels(target: Value, scores: Node, dim: int, ignore_index: int) -> tuple[Node, Node]:
    """The labels, shaped to broadcast against the scores, and which of them count."""
    labels, classes = node_of(target), scores.shape[dim]
    if labels.spec.kind not in "iu":
        raise DTypeError(f"labels must be integers, not {labels.spec}", where=current_origin())
    shape = scores.shape[:dim] + scores.shape[dim + 1 :]
    if (labels := ops.conform(labels, shape)).shape != shape:
        raise ShapeError(
            f"labels {labels.spec} do not fit scores {scores.spec} with classes on axis {dim}",
            hint="pass the axis of the classes as dim",
            where=current_origin(),
        )
    (labels,) = ops.as_indices(ops.reshape(labels, (*labels.shape[:dim], 1, *labels.shape[dim:])))
    counted = ops.compare("ne", labels, ignore_index)
    unwrapped = ops.select(ops.compare("lt", labels, 0), classes, labels)
    # Looking each label up makes one that is out of range an error.
    return ops.gather(Iota(classes)(), ops.select(counted, unwrapped, 0)), counted


def nll_loss(
    x: Value,
    target: Value,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    dim: int | None = None,
) -> Tensor:
    """From log-probabilities, with the classes on axis `dim`, which is 1 by default.

    `target` holds integer labels, or probabilities in the shape of x.
    """
    dtype = float_type(x)
    scores, count = wide(x, dtype), None
    dim = ops.normalize_axis(min(1, scores.ndim - 1) if dim is None else dim, scores.ndim)
    shares = (
        ops.conform(wide(target, dtype), scores.shape) if node_of(target).spec.kind == "f" else None
    )
    if shares is not None and shares.shape == scores.shape:
        picked, counted = scores * shares, ops.constant(True)
    else:
        labels, counted = _labels(target, scores, dim, ignore_index)
        picked = ops.select(ops.compare("eq", ops.iota(scores.shape, dim), labels), scores, 0)
        count = ops.reduce("add", ops.cast(counted, scores.dtype))
    if label_smoothing:
        share = node_as(label_smoothing / traced(scores.shape[dim]), scores.dtype)
        picked = picked * (1 - label_smoothing) + scores * share
    return _reduced(
        -ops.reduce("add", ops.select(counted, picked, 0), [dim]), reduction, dtype, count
    )


def cross_entropy(
    x: Value,
    target: Value,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    dim: int | None = None,
) -> Tensor:
    """As `nll_loss`, but from logits."""
    dtype = float_type(x)
    logits = wide(x, dtype)
    dim = ops.normalize_axis(min(1, logits.ndim - 1) if dim is None else dim, logits.ndim)
    if node_of(target).spec.kind != "f":  # an ignored row has gradient 0, whatever it holds
        logits = ops.select(_labels(target, logits, dim, ignore_index)[1], logits, 0)
    scores = Tensor(log_softmax(logits, [dim]))
    return result(
        nll_loss(scores, target, reduction, ignore_index, label_smoothing, dim).node, dtype
    )
