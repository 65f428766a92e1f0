"""Shorthand for stacks of matrices, which lie along the last two axes."""

from collections.abc import Sequence

from fusery.graph import complexes, ops
from fusery.graph.node import Node
from fusery.graph.spec import DType


def swapped(a: Node) -> Node:
    return ops.move_axis(a, -1, -2)


def where(relation: str, shape: Sequence[int]) -> Node:
    """Whether the row's number has this relation, such as "ge", to the column's."""
    return ops.compare(relation, ops.iota(shape[-2:], 0), ops.iota(shape[-2:], 1))


def eye(shape: Sequence[int], dtype: DType) -> Node:
    return ops.broadcast_to(ops.cast(where("eq", shape), dtype), shape)


def lower(a: Node) -> Node:
    return ops.select(where("ge", a.shape), a, 0)


def symmetric(a: Node) -> Node:
    """The matrix that its lower triangle stands for."""
    return ops.select(where("ge", a.shape), a, swapped(a))


def diagonal(a: Node) -> Node:
    """Of square matrices."""
    n = a.shape[-1]
    return ops.slice_axis(ops.reshape(a, (*a.shape[:-2], n * n)), -1, 0, None, n + 1)


def as_row(x: Node) -> Node:
    return ops.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Node) -> Node:
    return ops.reshape(x, (*x.shape, 1))


def as_scale(x: Node) -> Node:
    """One number for each matrix, in a shape that broadcasts against them."""
    return ops.reshape(x, (*x.shape, 1, 1))


def realified(z: Node) -> Node:
    """Each x + iy as the block [[x, -y], [y, x]], which adds and multiplies as it does."""
    (x, y), (*stack, rows, columns) = complexes.parts(z), z.shape
    blocks = complexes.paired(complexes.paired(x, -y), complexes.paired(y, x))
    return ops.reshape(ops.move_axis(blocks, -1, -3), (*stack, 2 * rows, 2 * columns))


def first_columns(a: Node) -> Node:
    """Of each block, which say all that there is to say of it."""
    return ops.slice_axis(a, -1, 0, None, 2)


def complexified(columns: Node) -> Node:
    """The inverse of `realified`, from its `first_columns`."""
    return complexes.from_parts(*(ops.slice_axis(columns, -2, i, None, 2) for i in (0, 1)))
