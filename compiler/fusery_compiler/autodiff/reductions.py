"""Gradients of reductions, scans and pooling. Products never divide, so zeros are safe."""

import math

from fusery.graph import Node, ops
from fusery.graph.primitives import Iota, Pool, Reduce, Scan, identity
from fusery.graph.spec import accumulator
from fusery.sizes import largest, minimum
from fusery_compiler.autodiff.elementwise import share_of_extreme
from fusery_compiler.autodiff.movement import overlap_add, paired
from fusery_compiler.autodiff.rules import Cotangents, gradient_of


@gradient_of(Reduce)
def reduce(op: Reduce, grad: Node, out: Node, x: Node) -> Cotangents:
    if op.fn == "add":
        return (ops.broadcast_to(grad, x.shape),)
    if op.fn == "mul":
        return (grad * _product_of_others(x, op),)
    wide = accumulator(x.dtype)
    hits = ops.cast(ops.compare("eq", x, out), wide)
    share = ops.cast(grad, wide) / Reduce("add", op.axes)(hits)  # ties share equally
    return (ops.cast(hits * share, x.dtype),)


def _product_of_others(x: Node, op: Reduce) -> Node:
    """Along one axis after another: the product of all before, times that of all after."""
    others = ops.full_like(x, 1)
    for axis in op.axes:
        before = _shifted(Scan("mul", axis)(x), axis, 1, 1)
        after = _shifted(_scan_from_end("mul", x, axis), axis, -1, 1)
        others = others * (before * after)
        x = Reduce("mul", (axis,))(x)
    return others


def _scan_from_end(fn: str, x: Node, axis: int) -> Node:
    return ops.flip(Scan(fn, axis)(ops.flip(x, [axis])), [axis])


def _shifted(x: Node, axis: int, by: int, fill: float) -> Node:
    """Each element moved `by` places towards the end of an axis."""
    rest = [0] * (x.ndim - axis - 1)
    front, back = (minimum(max(n, 0), x.shape[axis]) for n in (by, -by))
    kept = ops.pad(x, [-back, *rest], [-front, *rest])
    return ops.conform(ops.pad(kept, [front, *rest], [back, *rest], fill), x.shape)


@gradient_of(Scan)
def scan(op: Scan, grad: Node, out: Node, x: Node) -> Cotangents:
    """Each result is fn(previous, x), so its cotangent also flows into the one before."""
    if op.fn == "add":
        return (_scan_from_end("add", grad, op.axis),)
    previous = _shifted(out, op.axis, 1, identity(op.fn, x.dtype))
    if op.fn == "mul":
        return (previous * _flow_back(grad, x, op.axis),)
    total = _flow_back(grad, share_of_extreme(op.fn, ops.full_like(x, 1), previous, x), op.axis)
    first = ops.compare("eq", ops.iota(x.shape, op.axis), 0)
    return (ops.select(first, total, share_of_extreme(op.fn, total, x, previous)),)


def _flow_back(grad: Node, factor: Node, axis: int) -> Node:
    """Solve total[i] = grad[i] + factor[i + 1] * total[i + 1], doubling the reach each step."""
    total, factor, reach = grad, _shifted(factor, axis, -1, 0), 1
    while reach < largest(grad.shape[axis]):
        total = total + _times(factor, _shifted(total, axis, -reach, 0))
        factor = _times(factor, _shifted(factor, axis, -reach, 0))
        reach *= 2
    return total


def _times(a: Node, b: Node) -> Node:
    """a * b, but 0 for 0 times a partial product that has overflowed."""
    product = a * b
    has_zero = ops.compare("eq", a, 0) | ops.compare("eq", b, 0)
    overflowed = ops.compare("eq", ops.unary("abs", a + b), math.inf)
    return ops.select(has_zero & overflowed, 0, product)


@gradient_of(Pool)
def pool(op: Pool, grad: Node, out: Node, x: Node) -> Cotangents:
    rank = len(op.window)
    padded = ops.pad(x, op.before, op.after, identity(op.fn, x.dtype))
    windows = paired(op.windows(padded), rank)
    grad, out = (paired(ops.reshape(y, y.shape + (1,) * rank), rank) for y in (grad, out))
    if op.fn == "add":
        shares = ops.broadcast_to(grad, windows.shape)
    else:  # all goes to the first of equal extremes, as in JAX and PyTorch
        count = math.prod(op.window)
        places = paired(
            ops.reshape(ops.cast(Iota(count)(), "int32"), (1,) * rank + op.window), rank
        )
        hits = ops.compare("eq", windows, out) | ops.compare("ne", windows, windows)
        within = range(x.ndim - rank + 1, windows.ndim, 2)
        first = ops.reduce("min", ops.select(hits, places, count), within, keepdims=True)
        shares = ops.select(ops.compare("eq", places, first), grad, 0)
    total = overlap_add(op.windows, shares, padded.shape)
    return (ops.pad(total, [-n for n in op.before], [-n for n in op.after]),)
