"""The losses whose decompositions have other gradients at their kinks."""

from typing import Any

from fusery.graph import Node, composites, ops
from fusery.graph.axes import expand_axes
from fusery.graph.primitives import Scan, StopGradient
from fusery.torch.call import Call, Scalar, differentiated_as, pulled_back, rule, with_an_axis
from fusery.torch.rules.indexing import from_the_start

_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's


def _reduced(losses: Node, reduction: int) -> Node:
    if reduction == 0:
        return losses
    return ops.mean(losses) if reduction == 1 else ops.reduce("add", losses)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    op: Call, x: Node, target: Node, weight: Node | None, reduction: int
) -> Node:
    p, t = op.wide(x), op.wide(target)
    op.check(ops.compare("ge", p, 0) & ops.compare("le", p, 1), "a probability is outside [0, 1]")

    def entropy(q: Node) -> Node:
        logs = ops.unary("log", q), ops.unary("log1p", -q)
        yes, no = (ops.binary("max", each, _LEAST_LOGARITHM) for each in logs)
        return (t - 1) * no - t * yes

    is_sure, fixed = ops.compare("lt", p * (1 - p), _LEAST_VARIANCE), StopGradient()(p)
    at_edge = entropy(fixed) + (p - fixed) * StopGradient()(p - t) / _LEAST_VARIANCE
    inside = entropy(ops.select(is_sure, 0.5, p))
    losses = differentiated_as(ops.select(is_sure, at_edge, inside), entropy(p))
    return _reduced(losses if weight is None else losses * op.wide(weight), reduction)


@rule("multi_margin_loss.default")
def margin(
    op: Call, x: Node, target: Node, p: int, gap: Scalar, weight: Node | None, reduction: int
) -> Node:
    x = with_an_axis(op.wide(x))
    labels = ops.reshape(from_the_start(target), (*x.shape[:-1], 1))
    shortfalls = composites.relu(op.wide(gap) - ops.take_along(x, labels, -1) + x)
    losses = shortfalls * shortfalls if p == 2 else shortfalls
    losses = losses if weight is None else losses * ops.gather(op.wide(weight), labels)
    others = ops.compare("ne", ops.iota(x.shape, x.ndim - 1), labels)
    return _reduced(ops.mean(ops.select(others, losses, 0), [-1]), reduction)


@rule("multi_margin_loss_backward")
def margin_backward(op: Call, grad: Node, x: Node, *settings: Any) -> Node:
    return pulled_back(lambda y: margin(op, y, *settings), grad, x)[0]


@rule("multilabel_margin_loss_forward.default")
def multilabel_margin(op: Call, x: Node, target: Node, reduction: int) -> tuple[Node, Node]:
    """A row's labels end at its first negative one."""
    x, target = with_an_axis(op.wide(x)), with_an_axis(target)
    counts = Scan("min", x.ndim - 1)(ops.compare("ge", target, 0))
    labels, classes = ops.select(counts, target, 0), ops.iota(x.shape[-1:], 0)
    named = expand_axes(counts, [-1]) & ops.compare("eq", expand_axes(labels, [-1]), classes)
    is_label = ops.reduce("max", named, [-2])
    gaps = expand_axes(ops.take_along(x, labels, -1), [-1]) - expand_axes(x, [-2])
    pairs = expand_axes(counts, [-1]) & ~expand_axes(is_label, [-2])
    losses = ops.reduce("add", ops.select(pairs, composites.relu(1 - gaps), 0), [-2, -1])
    return _reduced(losses / x.shape[-1], reduction), is_label


@rule("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    op: Call, grad: Node, x: Node, target: Node, reduction: int, is_label: Node
) -> Node:
    return pulled_back(lambda y: multilabel_margin(op, y, target, reduction)[0], grad, x)[0]
