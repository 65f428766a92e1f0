"""Shorthand for adding, dropping and lengthening axes."""

from collections.abc import Sequence

from fusery.errors import ShapeError
from fusery.graph import ops
from fusery.graph.composites import clip
from fusery.graph.node import Node
from fusery.sizes import maximum


def expand_axes(x: Node, axes: Sequence[int]) -> Node:
    rank = x.ndim + len(axes)
    new = {ops.normalize_axis(axis, rank) for axis in axes}
    if len(new) != len(axes):
        raise ShapeError(f"axes {axes} name one axis twice")
    sizes = iter(x.shape)
    return ops.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def drop_axes(x: Node, axes: Sequence[int]) -> Node:
    dropped = {ops.normalize_axis(axis, x.ndim) for axis in axes}
    x = ops.conform(x, [1 if axis in dropped else size for axis, size in enumerate(x.shape)])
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


def tile(x: Node, counts: Sequence[int]) -> Node:
    """Copies of x side by side. There is a count for each axis, and more make new leading ones."""
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = ops.reshape(x, [n for _, size in pairs for n in (1, size)])
    spread = ops.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return ops.reshape(spread, [count * size for count, size in pairs])


def extend(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    """Padded with its own elements. The mode is edge, wrap or reflect."""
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
        turned = ops.binary("mod", position, maximum(2 * size - 2, 1)) - (size - 1)
        index = size - 1 - ops.unary("abs", turned)
    return ops.take(x, index, axis)
