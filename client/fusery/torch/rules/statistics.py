"""Histograms, running sums of exponentials, and the windows that weight a signal."""

import math

from fusery.graph import Node, ops
from fusery.graph.primitives import StopGradient
from fusery.graph.spec import FLOAT64, INT64
from fusery.sizes import largest
from fusery.torch.call import Call, rule, with_an_axis


@rule("histc")
def histogram(op: Call, operand: Node, bins: int, low: float, high: float) -> Node:
    """Without a range it takes the data's, and widens one that is a single number."""
    x = StopGradient()(ops.ravel(op.wide(operand)))
    start, end = op.wide(low), op.wide(high)
    if low == high:
        start, end = ops.reduce("min", x), ops.reduce("max", x)
        op.check(ops.compare("lt", end - start, math.inf), "torch.histc: the range is not finite")
        margin = op.wide(ops.compare("eq", start, end))
        start, end = start - margin, end + margin
    inside = ops.compare("ge", x, start) & ops.compare("le", x, end)
    places = ops.cast(ops.select(inside, (x - start) * bins / (end - start), 0), INT64)
    counts = ops.full([bins], 0, INT64)
    return ops.scatter("add", counts, ops.cast(inside, INT64), ops.binary("min", places, bins - 1))


def _log_add_exp(a: Node, b: Node) -> Node:
    equal = ops.compare("eq", a, b)  # as two infinities may be
    gap = ops.unary("abs", ops.select(equal, 1, a - b))
    apart = ops.binary("max", a, b) + ops.unary("log1p", ops.unary("exp", -gap))
    return ops.select(equal, a / 2 + b / 2 + math.log(2), apart)


@rule("logcumsumexp")
def running_log_sum(op: Call, operand: Node, dim: int) -> Node:
    """By doubling, since no one shift keeps the exponentials of all the partial sums in range."""
    x = with_an_axis(op.wide(operand))
    axis = ops.normalize_axis(dim, x.ndim)
    places = ops.iota([x.shape[axis]], 0)
    for step in range((largest(x.shape[axis]) - 1).bit_length()):
        earlier = ops.take(x, ops.binary("max", places - 2**step, 0), axis)
        has_earlier = ops.compare("ge", ops.iota(x.shape, axis), 2**step)
        x = ops.select(has_earlier, _log_add_exp(x, earlier), x)
    return x


def _cosines(length: int, periodic: bool, *weights: float) -> Node:
    period = ops.constant(length - (not periodic), FLOAT64)
    angles = ops.cast(ops.iota([length], 0), FLOAT64) * (2 * math.pi) / period
    waves = [weight * ops.unary("cos", angles * k) for k, weight in enumerate(weights)]
    is_single = ops.compare("eq", ops.constant(length, INT64), 1)
    return ops.select(is_single, 1, sum(waves[1:], waves[0]))


@rule("hamming_window")
def hamming(
    op: Call, length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Node:
    return _cosines(length, periodic, alpha, -beta)


@rule("blackman_window")
def blackman(op: Call, length: int, periodic: bool = True) -> Node:
    return _cosines(length, periodic, 0.42, -0.5, 0.08)
