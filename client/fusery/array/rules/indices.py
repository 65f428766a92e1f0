"""Parsing an index, and the view that its integers, slices and new axes give."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusery.array import recording, sizing
from fusery.array.convert import asarray
from fusery.array.rules.places import exact_region, inside, is_unknown
from fusery.array.tensor import Tensor, traced
from fusery.errors import OutOfRangeError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Reshape, Scatter, SetSlice, Slice
from fusery.graph.spec import BOOL, INT64, Shape
from fusery.sizes import always, dims_in, is_open, largest

ALL = slice(None)


def _item(item: Any) -> Any:
    """One index as None, Ellipsis, a slice, an int or a tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    item = traced(item)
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


def is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def width(item: Any) -> int:
    """How many axes an index takes."""
    return item.ndim if is_mask(item) else int(item is not None and item is not Ellipsis)


def spelled_out(x: Tensor, key: Any) -> list[Any]:
    """The indices with every axis named. An ellipsis stays, taking no axes: it parts arrays."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    missing = x.ndim - sum(map(width, items))
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if missing < 0 or len(dots) > 1:
        raise OutOfRangeError(f"too many indices for {x.node.spec}")
    at = dots[0] if dots else len(items)
    items[at:at] = [ALL] * missing
    return items


def parsed(x: Tensor, key: Any) -> list[Any]:
    """The same, with integers and masks checked against their axes."""
    items, axis = spelled_out(x, key), 0
    for place, item in enumerate(items):
        sizes = x.shape[axis : axis + width(item)]
        if is_mask(item):
            item = items[place] = sizing.conformed(item, sizes)
        if isinstance(item, int) and not -largest(sizes[0]) <= item < largest(sizes[0]):
            raise OutOfRangeError(f"index {item} is out of range for axis {axis} of {x.node.spec}")
        if isinstance(item, int) and is_open(sizes[0]):
            sizing.at_least(max(item + 1, -item), x.node, [axis])
        if is_mask(item) and item.shape != sizes:
            raise OutOfRangeError(f"a mask of shape {item.shape} does not fit axes of {sizes}")
        axis += len(sizes)
    return items


def _region(extent: int, part: slice) -> tuple[int, int, int]:
    """The start, size and step of a slice of one axis.

    Ends that depend on data are taken to lie inside the axis, which the program checks. So
    `x[i : i + 4]` has 4 elements, and not a size of its own.
    """
    if recording.has_control() and any(map(is_unknown, (part.start, part.stop))):
        return exact_region(extent, part)
    start, stop = (sizing.slice_bound(end, extent) for end in (part.start, part.stop))
    step = 1 if part.step is None else operator.index(part.step)
    given = [end for end in (start, stop) if end is not None]
    from_data = any(dim.source and dim not in dims_in([extent]) for dim in dims_in(given))
    if from_data and (trace := recording.active.get()) and not recording.is_exact():
        trace.trusts_slices = True
    from_the_end = any(end != 0 and always(-end) for end in given)
    if from_data and step == 1 and not (from_the_end or recording.is_exact()):
        first, end = start or 0, extent if stop is None else stop
        size = end - first
        margins = size - 1, extent - size, first, extent - end
        if all(largest(margin) >= 0 for margin in margins):  # it can lie inside
            return first, size, 1
    return ops.region(extent, slice(start, stop, step))


@dataclass(frozen=True)
class _Part:
    """A slice of each axis, and the shape that integers and new axes make of that."""

    op: Slice
    shape: Shape
    axes: list[int | None]  # which axis of the array each one of that shape is, unless it is new

    def read(self, whole: Node) -> Node:
        is_all = self.op.shape == whole.shape and not any(self.op.starts)
        is_all = is_all and all(step == 1 for step in self.op.steps)
        return ops.reshape(whole if is_all else self.op(whole), self.shape)

    def write(self, whole: Node, part: Node) -> Node:
        if recording.in_body() and (element := self._element(whole, part)):
            return element
        region, patch = self._narrowed(whole, part) or (self.op, part)
        patch = ops.reshape(patch, region.shape)
        if not patch.spec.size:
            return whole
        if patch.shape == whole.shape:
            return ops.flip(patch, [axis for axis, step in enumerate(region.steps) if step < 0])
        op = SetSlice(region.starts, region.steps)
        if whole.op == op and whole.operands[1].shape == patch.shape:
            whole = whole.operands[0]  # `x[i] += y` stores the same slice twice
        return op(whole, patch)

    def _is_read(self, old: Node, whole: Node) -> bool:
        old = old.operands[0] if isinstance(old.op, Reshape) else old
        return old.op == self.op and old.operands[0] is whole

    def _element(self, whole: Node, part: Node) -> Node | None:
        """A write to one element of this part at traced indices, as one to the array."""
        if not isinstance(part.op, Scatter) or part.operands[1].shape or part.operands[2].shape:
            return None
        old, value, *given = part.operands
        if not self._is_read(old, whole) or None in self.axes:
            return None
        indices = [ops.constant(start, INT64) for start in self.op.starts]
        for axis, index, size in zip(self.axes, given, self.shape):
            assert axis is not None
            place, step = inside(index, size), self.op.steps[axis]
            indices[axis] += place if step == 1 else place * step
        return part.op(whole, value, *indices)

    def _narrowed(self, whole: Node, part: Node) -> tuple[Slice, Node] | None:
        """A write to an open slice of this part, as one to the array, which can be in place."""
        if not isinstance(inner := part.op, SetSlice):
            return None
        old, patch = part.operands
        is_open_slice = patch.spec.is_open or any(map(is_open, inner.starts))
        if not (is_open_slice or recording.in_body()) or not self._is_read(old, whole):
            return None
        starts, shape, steps = map(list, (self.op.starts, self.op.shape, self.op.steps))
        for axis, start, size, step in zip(self.axes, inner.starts, patch.shape, inner.steps):
            if axis is not None:
                starts[axis] += start * steps[axis]
                shape[axis], steps[axis] = size, steps[axis] * step
            elif size != 1:
                return None
        return Slice(tuple(starts), tuple(shape), tuple(steps)), patch


def basic_view(x: Tensor, items: list[Any]) -> Tensor:
    """The view for integers, slices and new axes."""
    old_strides = x.storage.strides
    regions: list[tuple[int, int, int]] = []
    axes: list[int | None] = []
    strides = []
    for item in items:
        axis = len(regions)
        if item is None:
            axes.append(None)
            strides.append(0)
        elif isinstance(item, int) or is_open(item):
            regions.append((item + x.shape[axis] if item < 0 else item, 1, 1))
        elif item is not Ellipsis:
            regions.append(_region(x.shape[axis], item))
            axes.append(axis)
            step = 1 if item.step is None else operator.index(item.step)
            strides.append(old_strides[axis] * step if old_strides else 0)
    op = Slice(*zip(*regions)) if regions else Slice((), (), ())
    part = _Part(op, tuple(1 if axis is None else op.shape[axis] for axis in axes), axes)
    return x.viewed(part.read, part.write, None if old_strides is None else tuple(strides))
