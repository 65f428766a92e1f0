"""Parsing an index, and the view that its integers, slices and new axes give."""

from typing import Any

import numpy as np

from fusery.array import recording
from fusery.array.convert import asarray
from fusery.array.tensor import Tensor
from fusery.errors import OutOfRangeError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import SetSlice
from fusery.graph.spec import BOOL, INT64

ALL = slice(None)


def _item(item: Any) -> Any:
    """One index as None, Ellipsis, a slice, an int or a tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if not isinstance(item, Tensor):
        empty = isinstance(item, list | tuple) and not item
        item = asarray(item, INT64 if empty else None)
    if item.dtype.kind not in "biu":
        raise OutOfRangeError(f"an index must be an integer or a mask, not {item.node.spec}")
    if item.scalar and item.dtype != BOOL:
        known = recording.obvious_value(item.node)
        return item if known is None else int(known)
    return item


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == BOOL


def width(item: Any) -> int:
    """How many axes an index takes."""
    return item.ndim if is_mask(item) else int(item is not None and item is not Ellipsis)


def parsed(x: Tensor, key: Any) -> list[Any]:
    """The indices with every axis named. An ellipsis stays, taking no axes: it parts arrays."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    missing = x.ndim - sum(map(width, items))
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if missing < 0 or len(dots) > 1:
        raise OutOfRangeError(f"too many indices for {x.node.spec}")
    at = dots[0] if dots else len(items)
    items[at:at] = [ALL] * missing
    axis = 0
    for item in items:
        sizes = x.shape[axis : axis + width(item)]
        if isinstance(item, int) and not -sizes[0] <= item < sizes[0]:
            raise OutOfRangeError(f"index {item} is out of range for axis {axis} of {x.node.spec}")
        if is_mask(item) and item.shape != sizes:
            raise OutOfRangeError(f"a mask of shape {item.shape} does not fit axes of {sizes}")
        axis += len(sizes)
    return items


def basic_view(x: Tensor, items: list[Any]) -> Tensor:
    """The view for integers, slices and new axes."""
    old_strides = x.storage.strides
    slices: list[slice] = []
    shape, strides = [], []
    for item in items:
        if item is None:
            shape.append(1)
            strides.append(0)
        elif isinstance(item, int):
            slices.append(slice(item, item + 1 or None))
        elif item is not Ellipsis:
            chosen = range(x.shape[len(slices)])[item]
            shape.append(len(chosen))
            strides.append(old_strides[len(slices)] * chosen.step if old_strides else 0)
            slices.append(
                slice(chosen.start, None if chosen.stop < 0 else chosen.stop, chosen.step)
            )
            if not chosen:
                slices[-1] = slice(0)
    ranges = [range(size)[part] for size, part in zip(x.shape, slices)]

    def write(whole: Node, part: Node) -> Node:
        patch = ops.reshape(part, [len(r) for r in ranges])
        if not patch.spec.size:
            return whole
        steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
        if patch.shape == whole.shape:
            return ops.flip(patch, [axis for axis, step in enumerate(steps) if step < 0])
        op = SetSlice(tuple(r.start for r in ranges), steps)
        if whole.op == op and whole.operands[1].shape == patch.shape:
            whole = whole.operands[0]  # `x[i] += y` stores the same slice twice
        return op(whole, patch)

    known = None if old_strides is None else tuple(strides)
    return x.viewed(lambda whole: ops.reshape(ops.sliced(whole, slices), shape), write, known)
