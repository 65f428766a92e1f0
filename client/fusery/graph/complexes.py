"""The parts of complex nodes. A real node counts as a number without an imaginary part."""

from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Pairs


def unpaired(pairs: Node) -> tuple[Node, Node]:
    """The two halves of a last axis of size 2."""
    first, second = (
        ops.reshape(ops.slice_axis(pairs, -1, i, i + 1), pairs.shape[:-1]) for i in (0, 1)
    )
    return first, second


def paired(first: Node, second: Node) -> Node:
    return ops.concat([ops.reshape(x, (*x.shape, 1)) for x in ops.broadcast(first, second)], -1)


def parts(z: Node) -> tuple[Node, Node]:
    return unpaired(Pairs()(z)) if z.spec.kind == "c" else (z, ops.full_like(z, 0))


def from_parts(real: Node, imaginary: Node) -> Node:
    return Pairs()(paired(real, imaginary))


def conjugate(z: Node) -> Node:
    if z.spec.kind != "c":
        return z
    real, imaginary = parts(z)
    return from_parts(real, -imaginary)


def squared_magnitude(z: Node) -> Node:
    if z.spec.kind != "c":
        return z * z
    real, imaginary = parts(z)
    return real * real + imaginary * imaginary
