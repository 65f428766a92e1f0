"""Operators that see how a tensor lies in memory, which its example says."""

from collections.abc import Sequence

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusery.errors import UnsupportedError
from fusery.graph import Node, ops
from fusery.graph.axes import along
from fusery.graph.spec import INT64
from fusery.sizes import Condition
from fusery.torch.call import Call, rule
from fusery.torch.tensors import size_of


@rule("sym_stride.int")
def stride(op: Call, x: Node, dim: int) -> int:
    return size_of(op.example(0).stride(dim), op.dims)


@rule("sym_storage_offset.default")
def storage_offset(op: Call, x: Node) -> int:
    return size_of(op.example(0).storage_offset(), op.dims)


@rule("sym_is_contiguous.default")
def is_contiguous(op: Call, x: Node, form: torch.memory_format) -> bool:
    return statically_known_true(op.result)


def _places(shape: Sequence[int], strides: Sequence[int], offset: int) -> Node:
    steps = [along(ops.iota([n], 0) * strides[i], i, len(shape)) for i, n in enumerate(shape)]
    return sum(steps, ops.constant(offset, INT64))


def _memory(op: Call, x: Node) -> tuple[Node, Node]:
    """x in the order in which it lies, and each element's place in that."""
    if not is_non_overlapping_and_dense_or_false(op.example(0)):
        raise UnsupportedError("its operand has gaps or overlaps", hint="call .contiguous() first")
    places = _places(x.shape, [stride(op, x, axis) for axis in range(x.ndim)], 0)
    order = op.example(0).dim_order()
    return ops.ravel(ops.transpose(x, order)), places


def _wanted(
    op: Call, x: Node, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Node:
    first = 0 if offset is None else offset - storage_offset(op, x)
    last = first + sum((n - 1) * step for n, step in zip(shape, strides))
    if Condition(0, "<=", first).never_holds or Condition(last + 1, "<=", x.spec.size).never_holds:
        raise UnsupportedError("it reaches beyond its operand", hint="pass the whole tensor")
    return ops.require(_places(shape, strides, first), 0, first)


@rule("as_strided")
def as_strided(
    op: Call, x: Node, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Node:
    return ops.gather(_memory(op, x)[0], _wanted(op, x, shape, strides, offset))


@rule("as_strided_scatter")
def as_strided_scatter(
    op: Call, x: Node, patch: Node, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Node:
    memory, places = _memory(op, x)
    wanted = _wanted(op, x, shape, strides, offset)
    return ops.gather(ops.scatter("set", memory, op.typed(patch), wanted), places)
