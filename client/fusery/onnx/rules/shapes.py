"""Operators that rearrange elements."""

import itertools
import math
from collections.abc import Sequence

from fusery.errors import OpenSizeError, ShapeError
from fusery.graph import Node, ops
from fusery.graph.axes import drop_axes, expand_axes, tile
from fusery.graph.spec import INT64
from fusery.onnx.call import Call, Term, Value, rule
from fusery.sizes import Condition, always, divide, is_open, largest, maximum, minimum


def may_be(size: int, other: int) -> bool:
    return not Condition(size, "==", other).never_holds


def as_node(term: Term) -> Node:
    return term if isinstance(term, Node) else ops.constant(term, INT64)


def cut(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    axis = ops.normalize_axis(axis, x.ndim)
    if not may_be(sum(sizes), x.shape[axis]) or any(largest(size) < 0 for size in sizes):
        raise ShapeError(f"cannot split axis {axis} of {x.spec} into {sizes}")
    x = ops.conform(x, (*x.shape[:axis], sum(sizes)))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [ops.slice_axis(x, axis, start, stop) for start, stop in bounds]


@rule("Identity")
def identity(op: Call, x: Value) -> Value:
    return x


@rule("Reshape")
def reshape(op: Call, x: Node, shape: Node) -> Node:
    terms, copies = op.terms(shape, "shape"), not op.get("allowzero")
    sizes = [n for n in terms if not isinstance(n, Node)]
    signed = any(is_open(n) and not op.statics.arithmetic.at_least_0(n) for n in sizes)
    if signed or len(sizes) < len(terms):
        sizes = _computed_shape(op, x, terms, copies)
    elif copies:
        sizes = [_copied(x, sizes, axis) for axis in range(len(sizes))]
    if sizes.count(-1) == 1:
        total, rest = x.spec.size, -math.prod(sizes)
        if is_open(total) or is_open(rest) or (rest > 0 and total % rest == 0):
            quotient, left = divide(total, rest)
            sizes[sizes.index(-1)] = quotient if left == 0 else total // maximum(rest, 1)
    if any(largest(size) < 0 for size in sizes):
        raise ShapeError(f"cannot reshape {x.spec} to {sizes}")
    return ops.reshape(x, sizes)


def _copied(x: Node, sizes: list[int], axis: int) -> int:
    """A size of 0 stands for the input's."""
    size, others = sizes[axis], sizes[:axis] + sizes[axis + 1 :]
    if not is_open(size):
        return size or x.shape[axis]
    # Where nothing else could empty the result, the model is invalid at 0, and meant the 0.
    if always(size - 1) or axis >= x.ndim or all(always(n - 1) for n in others):
        return size
    if divide(x.shape[axis], size)[1] == 0:
        return size
    return size + (1 - minimum(size, 1)) * x.shape[axis]


def _computed_shape(op: Call, x: Node, terms: list[Term], copies: bool) -> list[int]:
    """Any size that the program computes may turn out to be 0 or -1."""
    if copies:
        for axis, (term, own) in enumerate(zip(terms, x.shape)):
            if isinstance(term, Node) or may_be(term, 0):
                value = as_node(term)
                terms[axis] = (
                    own if term == 0 else ops.select(ops.compare("eq", value, 0), own, value)
                )
    product = math.prod(map(as_node, terms), start=as_node(1))
    rest = as_node(x.spec.size) / -product
    for axis, term in enumerate(terms):
        if isinstance(term, Node) or (may_be(term, -1) and not always(term)):
            terms[axis] = ops.select(ops.compare("eq", as_node(term), -1), rest, as_node(term))
    return [op.size(term, axis, largest(x.spec.size)) for axis, term in enumerate(terms)]


@rule("Flatten")
def flatten(op: Call, x: Node) -> Node:
    axis = x.ndim if op["axis"] == x.ndim else ops.normalize_axis(op["axis"], x.ndim)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(op: Call, x: Node, axes: Node | None = None) -> Node:
    if chosen := op.ints(axes, "axes"):
        return drop_axes(x, chosen)
    if unsure := [size for size in x.shape if is_open(size) and may_be(size, 1)]:
        raise OpenSizeError(f"without axes, its result's rank depends on whether {unsure[0]} is 1")
    return drop_axes(x, [axis for axis, size in enumerate(x.shape) if size == 1])


@rule("Unsqueeze")
def unsqueeze(op: Call, x: Node, axes: Node | None = None) -> Node:
    return expand_axes(x, op.ints(axes, "axes"))


@rule("Transpose")
def transpose(op: Call, x: Node) -> Node:
    return ops.transpose(x, op.get("perm", range(x.ndim)[::-1]))


@rule("Expand")
def expand(op: Call, x: Node, shape: Node) -> Node:
    terms = op.terms(shape, "shape")
    x = ops.reshape(x, (1,) * (len(terms) - x.ndim) + x.shape)
    sizes: list[int] = []
    for axis, term in enumerate(terms, -len(terms)):
        own = x.shape[axis]
        if not isinstance(term, Node) or own == 1:
            sizes.append(op.size(term, len(sizes)))
            continue
        either = ops.select(ops.compare("eq", term, 1), own, term)  # each may turn out to be 1
        sizes.append(op.size(either, len(sizes), None if may_be(own, 1) else largest(own)))
        if may_be(own, 1):
            x = _stretched(x, axis, sizes[-1])
    return ops.broadcast(x, ops.full(sizes, 0, x.dtype))[0]


def _stretched(x: Node, axis: int, size: int) -> Node:
    """x with another size for an open axis, which must be that size, or 1."""
    own = x.shape[axis]
    x = ops.require(x, abs(size - own) * minimum(abs(own - 1), 1), 0)
    return ops.take(x, ops.binary("min", ops.iota([size], 0), own - 1), axis)


@rule("Tile")
def tiled(op: Call, x: Node, repeats: Node) -> Node:
    if len(counts := op.sizes(repeats, "repeats")) != x.ndim:
        raise ShapeError(f"cannot tile {x.spec} by {len(counts)} counts: give one for each axis")
    return tile(x, counts)


@rule("Concat")
def concat(op: Call, *parts: Node) -> Node:
    # PyTorch lets an empty vector stand for an empty tensor of any shape, such as a new cache.
    return ops.concat([x for x in parts if x.shape != (0,)] or parts, op["axis"])


@rule("Split")
def split(op: Call, x: Node, sizes: Node | None = None) -> tuple[Node, ...]:
    length, count = x.shape[op["axis"]], op.get("num_outputs", len(op.node.output))
    each = -(-length // count)
    even = [maximum(minimum(each, length - i * each), 0) for i in range(count)]
    return tuple(cut(x, op["axis"], op.sizes(sizes, "split", largest(length)) or even))


@rule("DepthToSpace")
def depth_to_space(op: Call, x: Node) -> Node:
    (batch, depth, height, width), block = x.shape, op["blocksize"]
    channels = depth // block**2
    if op.choice("mode", "DCR", "CRD") == "DCR":
        parts, perm = (block, block, channels), (0, 3, 4, 1, 5, 2)
    else:
        parts, perm = (channels, block, block), (0, 1, 4, 2, 5, 3)
    moved = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), perm)
    return ops.reshape(moved, (batch, channels, height * block, width * block))


@rule("SpaceToDepth")
def space_to_depth(op: Call, x: Node) -> Node:
    (batch, channels, height, width), block = x.shape, op["blocksize"]
    rows, columns = height // block, width // block
    perm = (0, 3, 5, 1, 2, 4) if op.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = ops.transpose(ops.reshape(x, (batch, channels, rows, block, columns, block)), perm)
    return ops.reshape(moved, (batch, channels * block**2, rows, columns))


@rule("Trilu")
def triangle(op: Call, x: Node, k: Node | None = None) -> Node:
    diagonal = ops.iota(x.shape[-2:], 1) - ops.iota(x.shape[-2:], 0)
    offset = 0 if k is None else ops.reshape(k, ())
    return ops.select(ops.compare("ge" if op["upper"] else "le", diagonal, offset), x, 0)
