"""Reading and writing by index, with NumPy's rules for basic and advanced indices."""

import contextlib
import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusery.array import dispatch, lazy, masked, recording, table
from fusery.array.convert import asarray, destination, node_as, operand, result_type
from fusery.array.masked import Masked, MaskedAxis
from fusery.array.rules import places
from fusery.array.rules.indices import (
    ALL,
    basic_view,
    is_mask,
    is_whole,
    parsed,
    spelled_out,
    width,
)
from fusery.array.rules.reductions import combiner
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import OutOfRangeError, ShapeError, UnsupportedError
from fusery.graph import ops, selections
from fusery.graph.node import Node
from fusery.graph.primitives import Gather, Scatter, SetSlice
from fusery.graph.spec import BOOL, Shape
from fusery.sizes import common


@dataclass(frozen=True)
class _Selection:
    """The elements that index arrays pick out of a view."""

    view: Tensor
    perm: list[int]  # brings the indexed axes to the front
    indices: list[Node]  # of one shape
    position: int  # where that shape goes among the other axes
    axis: MaskedAxis | None  # of the indices, if they come from a mask that is not known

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

    @property
    def _is_row(self) -> bool:
        """Whether it is one row or element of an array that a loop or a branch works on."""
        return not self.indices[0].shape and self.perm == sorted(self.perm) and recording.in_body()

    def _is_read(self, old: Node, whole: Node) -> bool:
        return isinstance(old.op, Gather) and old.operands == (whole, *self.indices)

    def _within_row(self, whole: Node, part: Node) -> Node | None:
        """A write to part of the row, as in `a[i][j] = v`, as one to the array."""
        if not (isinstance(part.op, Scatter | SetSlice) and self._is_read(part.operands[0], whole)):
            return None
        _, patch, *indices = part.operands
        if isinstance(part.op, Scatter):
            return ops.scatter(part.op.fn, whole, patch, *self.indices, *indices)
        starts, ones = map(places.position, self.indices, whole.shape), (1,) * len(self.indices)
        op = SetSlice((*starts, *part.op.starts), ones + part.op.steps)
        return op(whole, ops.reshape(patch, ones + patch.shape))

    def read(self, whole: Node) -> Node:
        if self._is_row and isinstance(whole.op, Gather) and not whole.operands[1].shape:
            return ops.gather(*whole.operands, *self.indices)
        return ops.transpose(ops.gather(ops.transpose(whole, self.perm), *self.indices), self.order)

    def write(self, whole: Node, part: Node, fn: str = "set") -> Node:
        if self._is_row and fn == "set":
            if within := self._within_row(whole, part):
                return within
            if whole.op == Scatter("set") and whole.operands[1:] == (part, *self.indices):
                return whole  # `x[i] += y` stores the same row twice
        updates = ops.untranspose(fitted(part, self.shape), self.order)
        whole = ops.transpose(whole, self.perm)
        if self.axis is None:
            result = ops.scatter(fn, whole, updates, *self.indices)
        else:  # what the mask leaves out goes to a second copy, which is dropped
            kept, rest = self.axis.kept, (1,) * (whole.ndim - len(self.indices))
            updates = ops.select(ops.reshape(kept, kept.shape + rest), updates, 0)
            twice = ops.broadcast_to(whole, (2, *whole.shape))
            twice = ops.scatter(fn, twice, updates, ~kept, *self.indices)
            result = ops.reshape(ops.slice_axis(twice, 0, 0, 1), whole.shape)
        return ops.untranspose(result, self.perm)

    @property
    def result_axis(self) -> MaskedAxis | None:
        """The masked axis, as an axis of what is read or written."""
        behind = len(self.perm) - len(self.indices) - self.position
        return self.axis and replace(self.axis, index=self.axis.index - behind)

    def operand(self, value: Any) -> Any:
        """A value to write, as an ordinary array."""
        axis = self.result_axis
        return operand(axis.whole(value) if axis else value)


def _positions(mask: Tensor, gathered: bool) -> list[Tensor]:
    """`mask.nonzero()`."""
    shape = mask.shape or (1,)
    if masked.is_unknown(mask):
        if gathered:
            return list(map(Tensor, selections.nonzero(ops.reshape(mask.node, shape))))
        axis = MaskedAxis(mask.node, -1)
        return [Masked(Tensor(ops.iota(shape, i)).ravel(), axis) for i in range(len(shape))]
    value = lazy.concrete(mask.node, "the shape of x[mask]", "")
    return [Tensor(recording.literal(index)) for index in value.reshape(shape).nonzero()]


def _selection(x: Tensor, items: list[Any], value: Any = 0) -> _Selection:
    """It keeps a masked axis if the indices, and the value to write, all suit one."""
    with contextlib.suppress(masked.NeedsSize):
        selection = _selected(x, items, gathered=False)
        if selection.result_axis is None or selection.result_axis.suits(value):
            return selection
    return _selected(x, items, gathered=True)


def _selected(x: Tensor, items: list[Any], gathered: bool) -> _Selection:
    basic: list[Any] = []
    axes, arrays = [], []
    for item in items:
        if not isinstance(item, Tensor | int):
            basic += [] if item is Ellipsis else [item]
            continue
        for array in _positions(asarray(item), gathered) if is_mask(item) else [asarray(item)]:
            axes.append(len(basic))
            arrays.append(array)
            basic.append(ALL if width(item) else None)
    axis = None if gathered else masked.axis_among(arrays)
    if axis:  # an index that is left out may be out of range
        arrays = [Tensor(ops.select(axis.kept, axis.whole(index).node, 0)) for index in arrays]
    indices = ops.as_indices(*[index.node for index in arrays])
    perm = [*axes, *(i for i in range(len(basic)) if i not in axes)]
    view = basic_view(x, basic)
    if indices[0].spec.size and not axis and any(view.shape[i] == 0 for i in axes):
        raise OutOfRangeError(f"any index is out of range for an empty axis of {x.node.spec}")
    return _Selection(view, perm, indices, axes[0] if _adjacent(items) else 0, axis)


def _adjacent(items: list[Any]) -> bool:
    """Whether nothing parts the index arrays. If something does, their axes come first."""
    at = [i for i, item in enumerate(items) if isinstance(item, Tensor | int)]
    return at[-1] - at[0] == len(at) - 1


def _is_integer(item: Tensor) -> bool:
    return item.scalar and not is_mask(item)


def _axes_left_by(items: list[Any]) -> int:
    return sum(item is None or isinstance(item, slice) for item in items)


@dataclass(frozen=True)
class _UnderMask:
    """The elements that one mask picks out of a view. Selecting them needs no index arrays."""

    view: Tensor
    mask: Tensor
    start: int  # the first axis of the view that the mask covers
    position: int  # of the one axis that NumPy makes of those

    @staticmethod
    def of(x: Tensor, items: list[Any]) -> "_UnderMask | None":
        at = [i for i, y in enumerate(items) if isinstance(y, Tensor) and not _is_integer(y)]
        if len(at) != 1 or not is_mask(mask := items[at[0]]):
            return None
        key = [*items[: at[0]], *[ALL] * mask.ndim, *items[at[0] + 1 :]]
        view = getitem(x, (*(item for item in key if item is not Ellipsis), ...))
        start = _axes_left_by(items[: at[0]])
        return _UnderMask(view, mask, start, start if _adjacent(items) else 0)

    @property
    def behind(self) -> Shape:
        return self.view.shape[self.start + self.mask.ndim :]

    def read(self) -> Masked:
        merged = (*self.view.shape[: self.start], self.mask.size, *self.behind)
        whole = ops.move_axis(ops.reshape(self.view.node, merged), self.start, self.position)
        axis = MaskedAxis(self.mask.node, self.position - whole.ndim)
        return Masked(Tensor(whole), axis)

    def write(self, value: Any) -> bool:
        """Assign, unless it takes the mask's positions to spread the value over them."""
        old = self.read()
        if not old.axis.suits(value):
            return False
        new = fitted(node_as(old.axis.whole(value), old.dtype), old.whole.shape)
        new = ops.reshape(ops.move_axis(new, self.position, self.start), self.view.shape)
        mask = ops.reshape(self.mask.node, self.mask.shape + (1,) * len(self.behind))
        self.view.storage.store(ops.select(mask, new, self.view.node))
        return True


def fitted(value: Node, shape: Shape) -> Node:
    """A value broadcast as an assignment does it, which may drop leading axes of size 1."""
    extra = max(value.ndim - len(shape), 0)
    sizes = zip(reversed(value.shape), reversed((1,) * extra + shape))
    if not all(ops.stretches(*pair) or common(pair) is not None for pair in sizes):
        raise ShapeError(f"cannot assign {value.spec} to elements of shape {shape}")
    return ops.broadcast_to(ops.reshape(value, value.shape[extra:]), shape)


def _in_control(x: Tensor, items: list[Any]) -> tuple[Tensor, list[Any]]:
    """An index in a loop or a branch, as one that touches only what it names.

    A traced step becomes a view. Traced integers become sizes, unless they pick a whole row.
    """
    if not recording.meets_control():
        return x, items
    axes = list(itertools.accumulate(map(width, items), initial=0))
    for place, (item, axis) in enumerate(zip(items, axes)):
        if isinstance(item, slice) and places.is_unknown(item.step):
            perm = [axis, *(other for other in range(x.ndim) if other != axis)]
            selection = _Selection(x, perm, [places.stepped(x.shape[axis], item)], axis, None)
            x, items[place] = x.viewed(selection.read, selection.write, None), ALL
        elif isinstance(item, Tensor) and width(item):
            items[place] = places.unless_failed(item, x.shape[axis])
    arrays = [item for item in items if isinstance(item, Tensor)]
    rest = itertools.dropwhile(lambda item: isinstance(item, Tensor | int), items)
    is_row = all(item is Ellipsis or is_whole(item) for item in rest)
    if is_row or not (all(map(_is_integer, arrays)) and recording.in_body()) or 0 in x.shape:
        return x, items
    return x, [
        places.position(item.node, x.shape[axis]) if isinstance(item, Tensor) else item
        for item, axis in zip(items, axes)
    ]


@implements(operator.getitem, as_is=True)
def getitem(x: Tensor, key: Any) -> Any:
    if isinstance(x, Masked) and (beside := _beside_masked_axis(x, key)) is not None:
        return beside
    x, items = _in_control(asarray(x), parsed(x, key))  # a view of a scalar is one of a copy
    arrays = [item for item in items if isinstance(item, Tensor)]
    if not arrays:
        result = basic_view(x, items)
    elif (under := _UnderMask.of(x, items)) and masked.is_unknown(under.mask):
        return under.read()
    else:
        selection = _selection(x, items)
        if not all(map(_is_integer, arrays)):
            in_front = selection.perm == sorted(selection.perm)
            in_order = in_front and dispatch.copy_by_rows([x, *arrays])
            copy = dispatch.fresh(selection.read(selection.view.node), in_order)
            return Masked(copy, axis) if (axis := selection.result_axis) else copy
        # An integer gives a view, even one that is only known at run time.
        strides = selection.view.storage.strides
        kept = strides and tuple(strides[axis] for axis in selection.perm[len(selection.indices) :])
        result = selection.view.viewed(selection.read, selection.write, kept)
    is_element = not result.ndim and not any(item is Ellipsis for item in items)
    return dispatch.fresh(result) if is_element else result


def _beside_masked_axis(x: Masked, key: Any) -> Masked | None:
    """Basic indices that leave the masked axis whole, as in `x[mask][:, None]`."""
    parts = key if isinstance(key, tuple) else (key,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return None
    items = spelled_out(x.whole, key)
    at = [i for i, item in enumerate(items) if width(item)][x.axis.index]
    if not is_whole(items[at]):
        return None
    items = parsed(x.whole, key)
    return Masked(basic_view(x.whole, items), replace(x.axis, index=-_axes_left_by(items[at:])))


@implements(operator.setitem, as_is=True)
def setitem(x: Tensor, key: Any, value: Any) -> None:
    (x, items), value = _in_control(x, parsed(destination(x), key)), operand(value)
    if not any(isinstance(item, Tensor) for item in items):
        view = basic_view(x, items)
        view.storage.store(fitted(node_as(value, x.dtype), view.shape))
    elif not ((under := _UnderMask.of(x, items)) and under.write(value)):
        selection = _selection(x, items, value)
        if selection.axis and selection.axis.mask.spec.is_open and recording.in_body():
            selection = _selected(x, items, gathered=True)  # or each step would copy all of x
        new = node_as(selection.operand(value), x.dtype)
        selection.view.storage.store(selection.write(selection.view.node, new))


@implements(np.ufunc.at, as_is=True)
def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    x = destination(a)
    subtracts = ufunc is np.subtract
    fn = combiner(np.add if subtracts else ufunc, x.dtype)
    if fn is None or (ufunc in (np.logical_or, np.logical_and) and x.dtype != BOOL):
        raise UnsupportedError(
            f"np.{ufunc.__name__}.at is not supported on {x.dtype}",
            hint=table.CALL_OUTSIDE,
        )
    items, value = parsed(x, indices), operand(b)
    if not any(isinstance(item, Tensor) for item in items):
        setitem(x, indices, ufunc(getitem(x, indices), value))
        return
    dtype = result_type(x, value)
    if dtype != x.dtype and (x.dtype == BOOL or (x.dtype.kind in "iu" and dtype.kind not in "iu")):
        raise UnsupportedError(f"cannot accumulate {dtype} in {x.dtype}", hint=table.CALL_OUTSIDE)
    selection = _selection(x, items, value)
    updates = node_as(selection.operand(value), dtype)
    whole = ops.cast(selection.view.node, dtype)
    result = selection.write(whole, -updates if subtracts else updates, fn)
    selection.view.storage.store(ops.cast(result, x.dtype))
