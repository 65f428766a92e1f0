"""Gradients of gather and scatter, which are right for repeated indices too."""

from collections.abc import Sequence

from fusery.graph import Node, ops
from fusery.graph.primitives import Gather, Iota, Scatter
from fusery.graph.spec import INT64
from fusery_compiler.autodiff.rules import Cotangents, gradient_of


@gradient_of(Gather)
def gather(op: Gather, grad: Node, out: Node, x: Node, *indices: Node) -> Cotangents:
    return (Scatter("add")(ops.full_like(x, 0), grad, *indices),)


@gradient_of(Scatter)
def scatter(
    op: Scatter, grad: Node, out: Node, x: Node, updates: Node, *indices: Node
) -> Cotangents:
    match op.fn:
        case "add":
            return grad, Gather()(grad, *indices)
        case "set":
            overwritten = op(grad, ops.full_like(updates, 0), *indices)
            share = Gather()(grad, *indices)
            if indices[0].spec.size != 1:
                share = ops.select(_is_last(x, indices), share, 0)
            return overwritten, share
        case "mul":
            others = _product_of_others(x, updates, indices)
            return op(grad, updates, *indices), Gather()(grad * x, *indices) * others
    # The candidates that equal the extreme share its cotangent equally.
    kept = ops.cast(ops.compare("eq", x, out), x.dtype)
    won = ops.cast(ops.compare("eq", updates, Gather()(out, *indices)), x.dtype)
    share = grad / Scatter("add")(kept, won, *indices)
    return kept * share, won * Gather()(share, *indices)


def _is_last(x: Node, indices: Sequence[Node]) -> Node:
    """For each update, whether no later one has the same place."""
    shape = indices[0].shape
    order = ops.reshape(Iota(indices[0].spec.size)(), shape)
    last = Scatter("set")(ops.full(x.shape[: len(indices)], 0, INT64), order, *indices)
    is_last = ops.compare("eq", Gather()(last, *indices), order)
    return ops.reshape(is_last, shape + (1,) * (x.ndim - len(indices)))


def _product_of_others(x: Node, updates: Node, indices: Sequence[Node]) -> Node:
    """For each update, the product of the others in its place. Zeros are counted apart."""

    def combined(fn: str, values: Node) -> Node:
        start = ops.full(x.shape, fn == "mul", values.dtype)
        return Gather()(Scatter(fn)(start, values, *indices), *indices)

    is_zero = ops.compare("eq", updates, 0)
    factors, zeros = ops.select(is_zero, 1, updates), ops.select(is_zero, updates, 0)
    count = combined("add", ops.cast(is_zero, INT64)) - ops.cast(is_zero, INT64)
    # A lone zero stays a factor, and not the constant 0, for the sake of second derivatives.
    lone = ops.select(ops.compare("eq", count, 1), combined("add", zeros) - zeros, 0)
    return combined("mul", factors) / factors * ops.select(ops.compare("eq", count, 0), 1, lone)
