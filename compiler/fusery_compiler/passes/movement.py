"""Rules that merge and cancel steps which only move elements."""

import bisect
import itertools
from functools import lru_cache

from fusery.graph import Node, ops
from fusery.graph.primitives import (
    ArgSort,
    Broadcast,
    Concat,
    Reduce,
    Require,
    Reshape,
    Scan,
    SetSlice,
    Slice,
    Transpose,
)
from fusery.sizes import always, is_open
from fusery_compiler.passes.constants import splat_value
from fusery_compiler.passes.rewriting import on

_WRITES_SEARCHED = 16  # a bound keeps many reads of a long chain of writes linear


@on(Reshape, Broadcast, Slice, Concat, Require)
def drop_identities(node: Node) -> Node | None:
    """The planner takes conditions from the graph as it came."""
    x = node.operands[0]
    if isinstance(node.op, Slice) and any(step != 1 for step in node.op.steps):
        return None
    return x if x.shape == node.shape else None


@on(Reshape)
def merge_reshapes(node: Node) -> Node | None:
    match node:
        # One that renames an open size stays apart, since that alone is free for any layout.
        case Node(Reshape(shape), [Node(Reshape(), [x])]) if x.spec.size == node.spec.size:
            return ops.reshape(x, shape)
    return None


@on(Transpose)
def merge_transposes(node: Node) -> Node | None:
    match node:
        case Node(Transpose(outer), [Node(Transpose(inner), [x])]):
            return ops.transpose(x, [inner[axis] for axis in outer])
        case Node(Transpose(perm), [x]):
            moved = [axis for axis in perm if x.shape[axis] != 1]
            return ops.reshape(x, node.shape) if moved == sorted(moved) else None
    return None


@on(Slice)
def merge_slices(node: Node) -> Node | None:
    match node:
        case Node(Slice(starts, shape, steps), [Node(Slice(bases, _, strides), [x])]):
            starts = tuple(base + i * stride for base, i, stride in zip(bases, starts, strides))
            return Slice(starts, shape, tuple(a * b for a, b in zip(steps, strides)))(x)
        case Node(Slice(starts, shape, steps), [x]):
            plain = tuple(step if size != 1 else 1 for size, step in zip(shape, steps))
            return Slice(starts, shape, plain)(x) if plain != steps else None
    return None


@lru_cache(maxsize=8)
def _offsets(concat: Node, axis: int) -> list[int]:
    return [0, *itertools.accumulate(part.shape[axis] for part in concat.operands)]


@on(Slice)
def slice_one_part(node: Node) -> Node | None:
    match node:
        case Node(Slice(starts, shape, steps), [Node(Concat(axis)) as whole]):
            offsets = _offsets(whole, axis)
            first, last = starts[axis], starts[axis] + (shape[axis] - 1) * steps[axis]
            index = bisect.bisect_right(offsets, False, key=lambda at: not always(first - at)) - 1
            ends = offsets[index : index + 2]
            if len(ends) == 2 and all(
                always(x - ends[0]) and always(ends[1] - 1 - x) for x in (first, last)
            ):
                starts = (*starts[:axis], first - offsets[index], *starts[axis + 1 :])
                return Slice(starts, shape, steps)(whole.operands[index])
    return None


@on(Concat)
def join_adjacent_slices(node: Node) -> Node | None:
    """As when an array is made of the list of a loop's rows."""
    assert isinstance(node.op, Concat)
    axis, parts = node.op.axis, list(node.operands[:1])
    for x in node.operands[1:]:
        match parts[-1], x:
            case Node(Slice(starts, shape, steps), [whole]), Node(Slice() as op, [other]) if (
                other is whole
                and {*steps, *op.steps} == {1}
                and not node.spec.is_open
                and op.starts == (*starts[:axis], starts[axis] + shape[axis], *starts[axis + 1 :])
            ):
                longer = (*shape[:axis], shape[axis] + x.shape[axis], *shape[axis + 1 :])
                parts[-1] = Slice(starts, longer, steps)(whole)
            case _:
                parts.append(x)
    return ops.concat(parts, axis) if len(parts) < len(node.operands) else None


def _ranges(op: Slice | SetSlice, part: Node) -> list[range]:
    """For each axis, the positions that `part` has in the whole."""
    axes = zip(op.starts, part.shape, op.steps)
    return [range(start, start + size * step, step) for start, size, step in axes]


def _within(inner: range, outer: range) -> bool:
    return inner[-1] in outer and all(position in outer for position in inner[:2])


def _apart(a: range, b: range) -> bool:
    return max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1])


@on(Slice)
def slice_what_was_written(node: Node) -> Node | None:
    """Read a patch, or a repeated background, directly.

    Reading any other earlier version would keep it alive, and so make the writes copy.
    """
    assert isinstance(node.op, Slice)
    x = node.operands[0]
    for _ in range(_WRITES_SEARCHED):
        if not isinstance(x.op, SetSlice):
            return None
        background, patch = x.operands
        if (x.op.starts, patch.shape, x.op.steps) == (node.op.starts, node.shape, node.op.steps):
            return patch
        if any(map(is_open, (*node.op.open_sizes(), *x.op.starts, *patch.shape))):
            return None
        pairs = list(zip(_ranges(node.op, node), _ranges(x.op, patch)))
        if all(_within(read, written) for read, written in pairs):
            starts = tuple(written.index(read[0]) for read, written in pairs)
            steps = tuple(read.step // written.step or 1 for read, written in pairs)
            return Slice(starts, node.shape, steps)(patch)
        if not any(_apart(read, written) for read, written in pairs):
            return None
        if isinstance(background.op, Broadcast):
            return node.op(background)
        x = background
    return None


@on(SetSlice)
def drop_needless_writes(node: Node) -> Node | None:
    assert isinstance(node.op, SetSlice)
    x, patch = node.operands
    if patch.shape == x.shape:
        return ops.flip(patch, [axis for axis, step in enumerate(node.op.steps) if step < 0])
    if patch.op == Slice(node.op.starts, patch.shape, node.op.steps) and patch.operands[0] is x:
        return x
    if x.op == node.op and x.operands[1].shape == patch.shape:
        return node.op(x.operands[0], patch)
    old, new = splat_value(x), splat_value(patch)
    if old is not None and new is not None and old.tobytes() == new.tobytes():
        return x
    return None


@on(Reduce, Scan, ArgSort)
def drop_unit_axes(node: Node) -> Node | None:
    x = node.operands[0]
    match node.op:
        case Reduce(fn, axes):
            longer = tuple(axis for axis in axes if x.shape[axis] != 1)
            if longer:
                return Reduce(fn, longer)(x) if longer != axes else None
            return x + 0 if fn == "add" else x  # a sum starts from 0, so that of -0 is 0
        case Scan(_, axis) if x.shape[axis] == 1:
            return x
        case ArgSort(axis) if x.shape[axis] == 1:
            return ops.full_like(node, 0)
    return None
