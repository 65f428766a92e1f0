"""Values that are known when compiling.

An array with one value throughout, a splat, is always a scalar Constant, reshaped and broadcast.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from fusery.errors import FuseryError
from fusery.graph import Node, Primitive, Spec, ops
from fusery.graph.control import Control
from fusery.graph.interpreter import evaluate
from fusery.graph.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Conv,
    Derivative,
    Iota,
    MatMul,
    Pool,
    Reduce,
    Reshape,
    Scatter,
    SetSlice,
    SizeValue,
    identity,
)
from fusery.graph.spec import INT32, Array
from fusery.sizes import is_open, largest
from fusery_compiler.passes.rewriting import on

SMALL = 64  # elements; a constant may always be this large
GROWTH = 2  # a larger one may be this many times the size of the constants that it is made from


def stored_constant(node: Node) -> Constant | None:
    """The constant whose elements `node` only rearranges or repeats."""
    if isinstance(node.op, Broadcast):
        node = node.operands[0]
    if isinstance(node.op, Reshape):
        node = node.operands[0]
    return node.op if isinstance(node.op, Constant) else None


def splat_value(node: Node) -> Any:
    """The NumPy scalar that every element of `node` is, or None."""
    constant = stored_constant(node)
    return constant.evaluate()[()] if constant and not constant.spec.shape else None


def is_splat(node: Node, value: Any) -> bool:
    """Whether every element has the bits of `value`, so that -0.0 is not 0."""
    constant = stored_constant(node)
    return constant is not None and constant.data == np.asarray(value, node.dtype).tobytes()


def is_place(index: Node, axis: int) -> bool:
    """Whether each element is its own index along an axis."""
    size = index.shape[axis]
    line = index.operands[0] if isinstance(index.op, Broadcast) else index
    if line.shape[axis] != size or line.spec.size != size:
        return size == 1 and is_splat(index, 0)
    while isinstance(line.op, Reshape) or (line.op == Cast(INT32) and largest(size) < 2**31):
        line = line.operands[0]
    return isinstance(line.op, Iota) or (size == 1 and is_splat(index, 0))


def known_value(node: Node, most_nodes: int = 24, most_elements: int = 1 << 20) -> Array | None:
    """The value of a short, small computation that reads no input."""
    stack = [node]
    for _ in range(most_nodes):
        x = stack.pop()
        if (
            x.op.distinct
            or x.op.raises
            or x.op.bodies
            or isinstance(x.op, Derivative)
            or _is_open(x)
            or x.spec.size > most_elements
        ):
            return None
        stack += x.operands
        if not stack:
            return evaluate([node], {})[0]
    return None


def _is_open(node: Node) -> bool:
    return node.spec.is_open or bool(node.op.sized and node.op.open_sizes())


@on(Primitive)
def fold_constants(node: Node) -> Node | None:
    if (
        not node.operands
        or node.op.distinct
        or isinstance(node.op, Broadcast | Derivative | Control)
    ):
        return None
    stored = 0
    for x in node.operands:
        if (constant := stored_constant(x)) is None:
            return None
        stored += constant.spec.size
    if isinstance(node.op, Reshape) and not node.operands[0].ndim:
        return None
    if any(map(_is_open, (node, *node.operands))):
        return None
    if max(x.spec.size for x in (node, *node.operands)) > max(SMALL, GROWTH * stored):
        return None
    if node.op.raises:  # which it may do only in a call that gets there
        with suppress(FuseryError):
            return ops.constant(evaluate([node], {})[0])
        return None
    return ops.constant(evaluate([node], {})[0])


@on(Constant, Iota, SizeValue)
def find_splats(node: Node) -> Node | None:
    match node.op:
        case Iota(1):
            return ops.full_like(node, 0)
        case SizeValue(size) if not is_open(size):
            return ops.full_like(node, size)
        case Constant(spec, data) if spec.shape and data:
            first = data[: spec.dtype.itemsize]
            if data.endswith(first) and data == first * spec.size:
                return ops.broadcast_to(Constant(Spec((), spec.dtype), first)(), spec.shape)
    return None


@on(Primitive)
def drop_empty_results(node: Node) -> Node | None:
    if 0 in node.shape and not (node.op.distinct or isinstance(node.op, Constant)):
        return Constant(node.spec, b"")()
    return None


@on(Reduce, Pool, MatMul, Conv, Concat, SetSlice, Scatter)
def drop_empty_operands(node: Node) -> Node | None:
    if not any(0 in x.shape for x in node.operands):
        return None
    match node.op:
        case Reduce(fn) | Pool(fn):
            return ops.full_like(node, identity(fn, node.dtype))
        case MatMul() | Conv():
            return ops.full_like(node, 0)
        case Concat(axis):
            return ops.concat([x for x in node.operands if x.spec.size], axis)
    return node.operands[0]
