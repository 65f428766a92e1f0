"""Rules for indices that are known when compiling: check them, and turn them into slices."""

from collections.abc import Sequence

import numpy as np

from fusery.errors import OutOfRangeError
from fusery.graph import Node, ops
from fusery.graph.primitives import Broadcast, Gather, Iota, Scatter, SetSlice, Slice
from fusery.graph.spec import Array
from fusery.sizes import bounds, is_open
from fusery_compiler.passes.constants import known_value
from fusery_compiler.passes.rewriting import on


def _positions(node: Node, indices: Sequence[Node]) -> list[Array | None]:
    """For each index that is known, its flat values, counted from the start and in range."""
    found: list[Array | None] = []
    for size, index in zip(node.operands[0].shape, indices):
        if size == 0:
            raise OutOfRangeError("cannot index an axis of size 0", where=node.origin)
        values = known_value(index)
        if is_open(size):  # only what is in range at every size is known
            size = bounds(size)[0]
            values = (
                values if values is not None and np.all((values >= 0) & (values < size)) else None
            )
        if values is not None and (outside := values[(values < -size) | (values >= size)]).size:
            message = f"index {outside[0]} is out of range for an axis of size {size}"
            raise OutOfRangeError(message, where=node.origin)
        found.append(None if values is None else values.reshape(-1) % size)
    return found


def _as_slice(node: Node, indices: Sequence[Node]) -> Slice | None:
    """The slice that the indices select, if all are fixed but one, which takes even steps."""
    if not indices[0].spec.size:
        return None
    x = node.operands[0]
    starts, shape, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    for axis, values in enumerate(_positions(node, indices)):
        if values is None or len(gaps := np.unique(np.diff(values))) > 1:
            return None
        starts[axis], shape[axis] = int(values[0]), 1
        if gaps.any():
            shape[axis], steps[axis] = len(values), int(gaps[0])
    if np.prod(shape[: len(indices)]) != indices[0].spec.size:
        return None
    return Slice(tuple(starts), tuple(shape), tuple(steps))


@on(Gather)
def gather_as_slice(node: Node) -> Node | None:
    x, *indices = node.operands
    region = _as_slice(node, indices)
    return ops.reshape(region(x), node.shape) if region else None


@on(Gather)
def gather_as_repeat(node: Node) -> Node | None:
    """Each row a few times over, as in `keys[np.arange(heads) // group]`, is a view."""
    x, index, *others = node.operands
    if others or is_open(x.shape[0]) or index.spec.is_open:
        return None
    (values,), rows, rest = _positions(node, [index]), x.shape[0], x.shape[1:]
    if values is None or (times := len(values) // rows) < 2:
        return None
    if not np.array_equal(values, np.arange(rows).repeat(times)):
        return None
    repeated = ops.broadcast_to(ops.reshape(x, (rows, 1, *rest)), (rows, times, *rest))
    return ops.reshape(repeated, node.shape)


@on(Scatter)
def scatter_as_slice(node: Node) -> Node | None:
    assert isinstance(node.op, Scatter)
    x, updates, *indices = node.operands
    if (region := _as_slice(node, indices)) is None:
        return None
    patch = ops.reshape(updates, region.shape)
    if node.op.fn != "set":
        patch = ops.binary(node.op.fn, region(x), patch)
    return SetSlice(region.starts, region.steps)(x, patch)


@on(Scatter)
def scatter_as_select(node: Node) -> Node | None:
    """One write to each line of a repeated background is a map, and so can fuse.

    One-hot vectors, and the gradient of `scores[np.arange(n), labels]`, are like this.
    """
    assert isinstance(node.op, Scatter)
    x, updates, *indices = node.operands
    if (
        not isinstance(x.op, Broadcast)
        or not updates.spec.size
        or x.spec.is_open
        or updates.spec.is_open
    ):
        return None
    known = _positions(node, indices)
    unknown = [axis for axis, values in enumerate(known) if values is None]
    if len(unknown) != 1:
        return None
    (axis,) = unknown
    lines = tuple(1 if i == axis else size for i, size in enumerate(x.shape[: len(indices)]))
    if np.prod(lines) != indices[0].spec.size:
        return None
    for values, every in zip(known, np.indices(lines).reshape(len(lines), -1)):
        if values is not None and not np.array_equal(values, every):
            return None
    checked = ops.gather(Iota(x.shape[axis])(), indices[axis])  # also counts from the start
    rest = x.shape[len(indices) :]
    hit = ops.compare("eq", ops.iota(x.shape, axis), ops.reshape(checked, lines + (1,) * len(rest)))
    patch = ops.reshape(updates, lines + rest)
    return ops.select(hit, patch if node.op.fn == "set" else ops.binary(node.op.fn, x, patch), x)
