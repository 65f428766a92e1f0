"""Rules that put off a broadcast, so that work is done once and not for every copy."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.primitives import (
    Broadcast,
    Elementwise,
    Gather,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from fusery.graph.spec import Shape, accumulator
from fusery.sizes import always, is_open
from fusery_compiler.passes.rewriting import on


def _narrowed(operands: Sequence[Node]) -> list[Node] | None:
    """Operands of one shape, without the axes along which all of them only repeat."""
    if not all(isinstance(x.op, Broadcast) for x in operands):
        return None
    sources = ops.broadcast(*[x.operands[0] for x in operands])
    return sources if sources[0].shape != operands[0].shape else None


@on(Elementwise)
def map_before_broadcast(node: Node) -> Node | None:
    sources = _narrowed(node.operands)
    return Broadcast(node.shape)(node.op(*sources)) if sources else None


@on(Gather)
def gather_before_broadcast(node: Node) -> Node | None:
    x, *indices = node.operands
    sources = _narrowed(indices)
    return Broadcast(node.shape)(node.op(x, *sources)) if sources else None


@on(Broadcast, Transpose, Slice, Reshape)
def move_before_broadcast(node: Node) -> Node | None:
    if not isinstance(node.operands[0].op, Broadcast):
        return None
    repeated = node.operands[0]
    x = repeated.operands[0]
    match node.op:
        case Transpose():
            x = node.op(x)
        case Slice(starts, shape, steps):
            starts = tuple(start if n != 1 else 0 for n, start in zip(x.shape, starts))
            shape = tuple(size if n != 1 else 1 for n, size in zip(x.shape, shape))
            x = Slice(starts, shape, steps)(x)
        case Reshape() if node.spec.size != repeated.spec.size:  # it renames an open size
            if node.ndim != x.ndim or sum(map(operator.ne, node.shape, repeated.shape)) != 1:
                return None
        case Reshape(shape):
            if (narrow := _source_shape(x.shape, repeated.shape, shape)) is None:
                return None
            x = ops.reshape(x, narrow)
    return ops.broadcast_to(x, node.shape)


def _source_shape(source: Shape, repeated: Shape, reshaped: Shape) -> Shape | None:
    """What broadcasts to `reshaped`, unless one of its axes mixes real and repeated elements."""
    runs: list[tuple[bool, int]] = []  # neighbouring axes that are all real or all repeated
    for stored, size in zip(source, repeated):
        if size != 1:
            real = stored != 1
            merged = runs.pop()[1] if runs and runs[-1][0] == real else 1
            runs.append((real, merged * size))
    shape = []
    for size in reversed(reshaped):
        real, left = runs.pop() if size != 1 else (True, 1)
        if left % size:
            return None
        if left != size:
            runs.append((real, left // size))
        shape.append(size if real else 1)
    return tuple(reversed(shape))


@on(Reduce)
def reduce_before_broadcast(node: Node) -> Node | None:
    match node:
        case Node(Reduce(fn, axes), [Node(Broadcast(shape), [x])]):
            copies = math.prod(shape[axis] for axis in axes if x.shape[axis] == 1)
            if not always(copies - 1):
                return None
            if copies == 1 or fn in ("max", "min"):
                return ops.broadcast_to(node.op(x), node.shape)
            if fn == "add":
                wide = ops.cast(x, accumulator(x.dtype))
                count = copies if is_open(copies) else np.asarray(copies).astype(wide.dtype)
                total = node.op(wide) * ops.constant(count, wide.dtype)
                return ops.broadcast_to(ops.cast(total, x.dtype), node.shape)
    return None
