"""Reading and writing by index, with NumPy's rules for basic and advanced indices."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusery.array import dispatch, lazy, recording, table
from fusery.array.convert import asarray, destination, node_as, operand, result_type
from fusery.array.memory import keeps_axis_order
from fusery.array.rules.reductions import combiner
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import OutOfRangeError, ShapeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import SetSlice
from fusery.graph.spec import BOOL, INT64, Shape

_ALL = slice(None)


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


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == BOOL


def _width(item: Any) -> int:
    """How many axes an index takes."""
    return item.ndim if _is_mask(item) else int(item is not None and item is not Ellipsis)


def _parsed(x: Tensor, key: Any) -> list[Any]:
    """The indices with every axis named. An ellipsis stays, taking no axes: it parts arrays."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    missing = x.ndim - sum(map(_width, items))
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if missing < 0 or len(dots) > 1:
        raise OutOfRangeError(f"too many indices for {x.node.spec}")
    at = dots[0] if dots else len(items)
    items[at:at] = [_ALL] * missing
    axis = 0
    for item in items:
        sizes = x.shape[axis : axis + _width(item)]
        if isinstance(item, int) and not -sizes[0] <= item < sizes[0]:
            raise OutOfRangeError(f"index {item} is out of range for axis {axis} of {x.node.spec}")
        if _is_mask(item) and item.shape != sizes:
            raise OutOfRangeError(f"a mask of shape {item.shape} does not fit axes of {sizes}")
        axis += len(sizes)
    return items


def _basic(x: Tensor, items: list[Any]) -> Tensor:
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


@dataclass(frozen=True)
class _Selection:
    """The elements that index arrays pick out of a view."""

    view: Tensor
    perm: list[int]  # brings the indexed axes to the front
    indices: list[Node]  # of one shape
    position: int  # where that shape goes among the other axes

    @property
    def order(self) -> list[int]:
        """The axes of a gathered array, in the order in which NumPy presents them."""
        rank = self.indices[0].ndim
        rest = list(range(rank, rank + len(self.perm) - len(self.indices)))
        return [*rest[: self.position], *range(rank), *rest[self.position :]]

    @property
    def shape(self) -> Shape:
        rest = [self.view.shape[axis] for axis in self.perm[len(self.indices) :]]
        gathered = [*self.indices[0].shape, *rest]
        return tuple(gathered[axis] for axis in self.order)

    def read(self, whole: Node) -> Node:
        return ops.transpose(ops.gather(ops.transpose(whole, self.perm), *self.indices), self.order)

    def write(self, whole: Node, part: Node, fn: str = "set") -> Node:
        updates = ops.transpose(fitted(part, self.shape), _inverse(self.order))
        result = ops.scatter(fn, ops.transpose(whole, self.perm), updates, *self.indices)
        return ops.transpose(result, _inverse(self.perm))


def _inverse(perm: list[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]


def _selection(x: Tensor, items: list[Any]) -> _Selection:
    basic: list[Any] = []
    axes, indices, places = [], [], []
    for place, item in enumerate(items):
        if not isinstance(item, Tensor | int):
            basic += [] if item is Ellipsis else [item]
            continue
        places.append(place)
        arrays = [asarray(item).node]
        if _is_mask(item):
            mask = lazy.concrete(arrays[0], "the shape of x[mask]", table.KEEP_THE_SHAPE)
            arrays = [recording.literal(index) for index in np.atleast_1d(mask).nonzero()]
        for array in arrays:
            axes.append(len(basic))
            indices.append(array)
            basic.append(_ALL if _width(item) else None)
    adjacent = places[-1] - places[0] == len(places) - 1
    perm = [*axes, *(axis for axis in range(len(basic)) if axis not in axes)]
    return _Selection(_basic(x, basic), perm, ops.as_indices(*indices), axes[0] if adjacent else 0)


def fitted(value: Node, shape: Shape) -> Node:
    """A value broadcast as an assignment does it, which may drop leading axes of size 1."""
    extra = max(value.ndim - len(shape), 0)
    sizes = zip(reversed(value.shape), reversed((1,) * extra + shape))
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(f"cannot assign {value.spec} to elements of shape {shape}")
    return ops.broadcast_to(ops.reshape(value, value.shape[extra:]), shape)


@implements(operator.getitem, as_is=True)
def getitem(x: Tensor, key: Any) -> Any:
    items = _parsed(x, key)
    arrays = [item for item in items if isinstance(item, Tensor)]
    if not arrays:
        result = _basic(x, items)
    else:
        selection = _selection(x, items)
        if not all(index.scalar and not _is_mask(index) for index in arrays):
            in_order = selection.perm == sorted(selection.perm) and keeps_axis_order(x.storage)
            return dispatch.fresh(selection.read(selection.view.node), in_order)
        # An integer gives a view, even one that is only known at run time.
        strides = selection.view.storage.strides
        kept = strides and tuple(strides[axis] for axis in selection.perm[len(selection.indices) :])
        result = selection.view.viewed(selection.read, selection.write, kept)
    is_element = not result.ndim and not any(item is Ellipsis for item in items)
    return dispatch.fresh(result) if is_element else result


@implements(operator.setitem, as_is=True)
def setitem(x: Tensor, key: Any, value: Any) -> None:
    items = _parsed(destination(x), key)
    arrays = [item for item in items if isinstance(item, Tensor)]
    new = node_as(operand(value), x.dtype)
    if not arrays:
        view = _basic(x, items)
        view.storage.store(fitted(new, view.shape))
    elif len(arrays) > 1 or not _is_mask(arrays[0]) or not _set_masked(x, items, new):
        selection = _selection(x, items)
        selection.view.storage.store(selection.write(selection.view.node, new))


def _set_masked(x: Tensor, items: list[Any], value: Node) -> bool:
    """Assign under one mask, unless the value differs from one masked element to the next."""
    at = next(i for i, item in enumerate(items) if isinstance(item, Tensor))
    mask = items[at].node
    trailing = sum(item is None or isinstance(item, slice) for item in items[at + 1 :])
    if value.spec.size != 1 and value.ndim > trailing:
        return False
    view = _basic(x, [*items[:at], *[_ALL] * mask.ndim, *items[at + 1 :]])
    spread = ops.reshape(mask, mask.shape + (1,) * trailing)
    view.storage.store(ops.select(spread, fitted(value, view.shape), view.node))
    return True


@implements(np.ufunc.at, as_is=True)
def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    x = destination(a)
    subtracts = ufunc is np.subtract
    fn = combiner(np.add if subtracts else ufunc, x.dtype)
    if fn is None or (ufunc in (np.logical_or, np.logical_and) and x.dtype != BOOL):
        raise UnsupportedError(
            f"np.{ufunc.__name__}.at is not supported on {x.dtype}",
            hint="use np.add, np.subtract, np.multiply, np.maximum or np.minimum",
        )
    items, value = _parsed(x, indices), operand(b)
    if not any(isinstance(item, Tensor) for item in items):
        setitem(x, indices, ufunc(getitem(x, indices), value))
        return
    dtype = result_type(x, value)
    if dtype.kind != x.dtype.kind and x.dtype.kind in "biu" and dtype.kind not in "iu":
        raise UnsupportedError(f"cannot accumulate {dtype} in {x.dtype}", hint="cast it first")
    selection, updates = _selection(x, items), node_as(value, dtype)
    whole = ops.cast(selection.view.node, dtype)
    result = selection.write(whole, -updates if subtracts else updates, fn)
    selection.view.storage.store(ops.cast(result, x.dtype))
