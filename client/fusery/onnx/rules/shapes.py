"""Operators that rearrange elements in a way that is known at import."""

import itertools
import math
from collections.abc import Sequence

from fusery.errors import ShapeError
from fusery.graph import Node, ops
from fusery.graph.composites import clip
from fusery.onnx.call import Call, Value, rule


def expand_axes(x: Node, axes: Sequence[int]) -> Node:
    rank = x.ndim + len(axes)
    new = {ops.normalize_axis(axis, rank) for axis in axes}
    if len(new) != len(axes):
        raise ShapeError(f"axes {axes} name one axis twice")
    sizes = iter(x.shape)
    return ops.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def drop_axes(x: Node, axes: Sequence[int]) -> Node:
    dropped = {ops.normalize_axis(axis, x.ndim) for axis in axes}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"cannot drop axes {axes} of {x.spec}, whose sizes are not 1")
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def pick(x: Node, axis: int, index: int) -> Node:
    """One position of an axis, without that axis."""
    return drop_axes(ops.slice_axis(x, axis, index, index + 1), [axis])


def stack(parts: Sequence[Node], axis: int) -> Node:
    return ops.concat([expand_axes(part, [axis]) for part in parts], axis)


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one axis of `rank` axes."""
    axis = ops.normalize_axis(axis, rank)
    return ops.reshape(x, [x.spec.size if i == axis else 1 for i in range(rank)])


def repeat(x: Node, axis: int, count: int) -> Node:
    """Each element `count` times in a row, along an axis that is counted from the front."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = ops.broadcast_to(expand_axes(x, [axis + 1]), (*before, size, count, *after))
    return ops.reshape(spread, (*before, size * count, *after))


def cut(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    axis = ops.normalize_axis(axis, x.ndim)
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot split axis {axis} of {x.spec} into {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [ops.slice_axis(x, axis, start, stop) for start, stop in bounds]


@rule("Identity")
def identity(op: Call, x: Value) -> Value:
    return x


@rule("Reshape")
def reshape(op: Call, x: Node, shape: Node) -> Node:
    sizes = op.ints(shape, "shape")
    if not op.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0 and x.spec.size % rest == 0:
        sizes[sizes.index(-1)] = x.spec.size // rest
    if min(sizes, default=0) < 0:
        raise ShapeError(f"cannot reshape {x.spec} to {sizes}")
    return ops.reshape(x, sizes)


@rule("Flatten")
def flatten(op: Call, x: Node) -> Node:
    axis = x.ndim if op["axis"] == x.ndim else ops.normalize_axis(op["axis"], x.ndim)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(op: Call, x: Node, axes: Node | None = None) -> Node:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return drop_axes(x, op.ints(axes, "axes") or ones)


@rule("Unsqueeze")
def unsqueeze(op: Call, x: Node, axes: Node | None = None) -> Node:
    return expand_axes(x, op.ints(axes, "axes"))


@rule("Transpose")
def transpose(op: Call, x: Node) -> Node:
    return ops.transpose(x, op.get("perm", range(x.ndim)[::-1]))


@rule("Expand")
def expand(op: Call, x: Node, shape: Node) -> Node:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, tuple(op.ints(shape, "shape"))))


@rule("Tile")
def tile(op: Call, x: Node, repeats: Node) -> Node:
    pairs = list(zip(op.ints(repeats, "repeats"), x.shape, strict=True))
    spaced = expand_axes(x, range(0, 2 * x.ndim, 2))
    repeated = ops.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return ops.reshape(repeated, [count * size for count, size in pairs])


@rule("Concat")
def concat(op: Call, *parts: Node) -> Node:
    # PyTorch lets an empty vector stand for an empty tensor of any shape, such as a new cache.
    return ops.concat([x for x in parts if x.shape != (0,)] or parts, op["axis"])


@rule("Split")
def split(op: Call, x: Node, sizes: Node | None = None) -> tuple[Node, ...]:
    length, count = x.shape[op["axis"]], op.get("num_outputs", len(op.node.output))
    each = -(-length // count)
    even = [max(min(each, length - i * each), 0) for i in range(count)]
    return tuple(cut(x, op["axis"], op.ints(sizes, "split") or even))


@rule("Slice")
def sliced(
    op: Call,
    x: Node,
    starts: Node | None = None,
    ends: Node | None = None,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    first, last = op.ints(starts, "starts"), op.ints(ends, "ends")
    chosen = op.ints(axes, "axes") or range(len(first))
    strides = op.ints(steps, "steps") or [1] * len(first)
    slices = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(chosen, first, last, strides, strict=True):
        # Going backwards from before the beginning, ONNX takes one element and Python none.
        start = max(start, -x.shape[axis])
        slices[ops.normalize_axis(axis, x.ndim)] = slice(start, stop, step)
    return ops.sliced(x, slices)


@rule("Pad")
def pad(
    op: Call,
    x: Node,
    pads: Node | None = None,
    value: Node | None = None,
    axes: Node | None = None,
) -> Node:
    widths, chosen = op.ints(pads, "pads"), op.ints(axes, "axes") if axes else range(x.ndim)
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, a, b in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        before[axis], after[axis] = a, b
    mode = op.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        fill = ops.reshape(value, ()) if value and value.spec.size else op.get("value", 0)
        return ops.pad(x, before, after, fill)
    x = ops.pad(x, [min(a, 0) for a in before], [min(b, 0) for b in after])
    for axis, (a, b) in enumerate(zip(before, after)):
        x = _extend(x, axis, max(a, 0), max(b, 0), mode)
    return x


def _extend(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    size = x.shape[axis]
    if not (before or after):
        return x
    if size == 0:
        raise ShapeError(f"cannot pad the empty axis {axis} of {x.spec} in {mode} mode")
    position = ops.iota([before + size + after], 0) - before
    if mode == "edge" or size == 1:
        index = clip(position, 0, size - 1)
    elif mode == "wrap":
        index = ops.binary("mod", position, size)
    else:
        index = size - 1 - ops.unary("abs", ops.binary("mod", position, 2 * size - 2) - (size - 1))
    return ops.take(x, index, axis)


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
