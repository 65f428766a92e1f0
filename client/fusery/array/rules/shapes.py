"""Functions that give views: the same elements in another shape or order."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusery.array import dispatch, recording
from fusery.array.convert import Axes, asarray, axes_of, integers, static
from fusery.array.layout import order_of
from fusery.array.memory import ArrayMemory
from fusery.array.sizing import at_least, checked_view, shape_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Windows
from fusery.graph.spec import INT64, Shape
from fusery.sizes import Condition, is_open, largest, maximum, minimum


def _resolved(x: Tensor, shape: Any) -> Shape:
    sizes = shape_of(shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and largest(known) > 0:
        sizes = tuple(x.size // maximum(known, 1) if size == -1 else size for size in sizes)
        ops.require(x.node, 1, known)  # a trace keeps the conditions of all its nodes
    fits = not Condition(math.prod(sizes), "==", x.size).never_holds
    if not fits or any(largest(size) < 0 for size in sizes):
        raise ShapeError(
            f"cannot reshape {x.node.spec}, of {x.size} elements, to {shape_of(shape)}"
        )
    return sizes


def _walked(x: Tensor, order: str) -> Sequence[int]:
    """The axes in the order in which the elements are read, the outermost first."""
    layout = x.layout
    axes = layout.axes(order)
    if order in "AK":
        recording.note_layout()
        if layout.keeps_axis_order:
            return range(x.ndim)
    if axes is None or (order == "K" and layout.repeats):
        raise UnsupportedError(
            f"order='{order}' depends on the memory layout",
            hint="say which is meant: 'C' for rows first, or 'F' for columns first",
        )
    return axes


@implements(np.reshape, as_is=True, no_axes="as given")
def reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tensor:
    x, order = asarray(a), order_of(order, "C")
    old, new = x.shape, _resolved(x, shape)
    if order == "K":
        raise ValueError("order is 'C', 'F' or 'A' here, not 'K'")
    if order == "F" or _walked(x, order) != range(x.ndim):
        return transpose(reshape(transpose(x), new[::-1], copy=copy))
    if copy is False:
        recording.note_layout()
    strides, is_known = x.layout.reshaped(new), x.storage.strides is not None
    is_known &= not (x.layout.is_open or any(map(is_open, new)))
    if copy is False and strides is None and x.layout.is_open:
        raise recording.needs_number(x.size, "whether this takes a copy")
    same_axes = [size for size in old if size != 1] == [size for size in new if size != 1]
    if not copy and (strides is not None or same_axes):
        return x.viewed(lambda v: ops.reshape(v, new), lambda _, v: ops.reshape(v, old), strides)
    if copy is False and is_known:
        raise ValueError("this takes a copy, which copy=False forbids")
    memory = ArrayMemory(ops.reshape(x.node, new))
    if not copy and not is_known:
        memory.strides = None
        memory.may_share_with(x.storage.memory)
    return Tensor.over(memory)


@implements(np.ravel, as_is=True)
def ravel(a: Any, order: Any = "C") -> Tensor:
    """Unlike `reshape`, it copies whatever is not contiguous."""
    x = asarray(a)
    x = transpose(x, _walked(x, order_of(order, "C")))
    contiguous = x.layout.is_contiguous("C")
    result = reshape(x, x.size, copy=not contiguous or None)
    if contiguous is None:
        result.storage.memory.may_share_with(x.storage.memory)
    return result


@implements(np.transpose, as_is=True, no_axes="as given")
def transpose(a: Any, axes: Axes = None) -> Tensor:
    x = asarray(a)
    perm = tuple(reversed(range(x.ndim))) if axes is None else axes_of(axes, x.ndim)
    if len(perm) != x.ndim:
        raise ShapeError(f"axes {axes} must name each axis of {x.node.spec} once")
    strides = x.storage.strides and tuple(x.storage.strides[axis] for axis in perm)
    undo = ops.inverse_permutation(perm)
    return x.viewed(lambda v: ops.transpose(v, perm), lambda _, v: ops.transpose(v, undo), strides)


@implements(np.swapaxes, as_is=True)
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    a = asarray(a)
    (i,), (j,) = axes_of(axis1, a.ndim), axes_of(axis2, a.ndim)
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.matrix_transpose, np.linalg.matrix_transpose, as_is=True)
def matrix_transpose(x: Tensor) -> Tensor:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis, as_is=True, no_axes="as given")
def moveaxis(a: Any, source: Axes, destination: Axes) -> Tensor:
    a = asarray(a)
    moved = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in moved.values())
    return transpose(a, [moved[i] if i in moved else next(rest) for i in range(a.ndim)])


@implements(np.rollaxis, as_is=True)
def rollaxis(a: Any, axis: int, start: int = 0) -> Tensor:
    a = asarray(a)
    if not -a.ndim <= start <= a.ndim:
        raise ShapeError(f"start {start} is out of range for {a.node.spec}")
    (axis,), start = axes_of(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - (axis < start))


@implements(np.expand_dims, as_is=True)
def expand_dims(a: Any, axis: Axes) -> Tensor:
    x = asarray(a)
    ndim, sizes = x.ndim + len(integers(axis)), iter(x.shape)
    return reshape(x, [1 if i in axes_of(axis, ndim) else next(sizes) for i in range(ndim)])


@implements(np.squeeze, as_is=True, no_axes="as given")
def squeeze(a: Any, axis: Axes = None) -> Tensor:
    a = asarray(a)
    axes = [i for i in axes_of(axis, a.ndim) if axis is not None or a.shape[i] == 1]
    if axis is None:  # the rank cannot wait for the run, so no open size may be 1
        a = checked_view(a, lambda value: at_least(2, value, range(value.ndim)))
    ones = [1 if i in axes else size for i, size in enumerate(a.shape)]
    a = checked_view(a, lambda value: ops.conform(value, ones))
    if any(a.shape[i] != 1 for i in axes):
        raise ShapeError(f"cannot squeeze axis {axis} of {a.node.spec}: its size is not 1")
    return reshape(a, [size for i, size in enumerate(a.shape) if i not in axes])


def _at_least(function: Any) -> None:
    def widened(shape: Shape) -> list[int]:
        sizes = iter(shape)
        return [n or next(sizes) for n in function(np.empty((0,) * len(shape))).shape]

    @implements(function, as_is=True)
    def apply(*arrays: Any) -> Any:
        tensors = [asarray(a) for a in arrays]
        results = [reshape(x, widened(x.shape)) for x in tensors]
        return results[0] if len(results) == 1 else tuple(results)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


@implements(np.broadcast_to, as_is=True)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    x, new = asarray(array), shape_of(shape)
    strides = x.storage.strides
    if strides is not None:
        kept = [stride if largest(size) > 1 else 0 for size, stride in zip(x.shape, strides)]
        strides = (0,) * (len(new) - x.ndim) + tuple(kept)
    return x.viewed(lambda value: ops.broadcast_to(value, new), None, strides)


@implements(np.broadcast_arrays, as_is=True)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    tensors = [asarray(a) for a in args]
    shape = ops.broadcast_shapes(*[x.shape for x in tensors])
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in tensors)


@implements(np.flip, as_is=True)
def flip(m: Any, axis: Axes = None) -> Any:
    m = asarray(m)
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


implements(np.flipud, as_is=True)(lambda m: flip(m, 0))
implements(np.fliplr, as_is=True)(lambda m: flip(m, 1))


@implements(np.rot90, as_is=True)
def rot90(m: Any, k: Any = 1, axes: Axes = (0, 1)) -> Any:
    m = asarray(m)
    first, second = axes_of(axes, m.ndim)
    for _ in range(integers(k)[0] % 4):
        m = swapaxes(flip(m, second), first, second)
    return m


def diagonal_view(a: Tensor, offset: int, axis1: int, axis2: int) -> Tensor:
    """A diagonal that can be written to, as one from np.einsum can."""
    (offset,) = integers(offset)  # an unsigned one cannot be negated
    x = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    *lead, rows, columns = x.shape
    if x.node.spec.is_open:
        return _open_diagonal(x)
    merged = (*lead, rows * columns)
    flat = x.viewed(lambda v: ops.reshape(v, merged), lambda _, v: ops.reshape(v, x.shape), None)
    result: Tensor = flat[..., : min(rows, columns) * (columns + 1) : columns + 1]
    strides = x.storage.strides
    result.storage.strides = strides and (*strides[:-2], sum(strides[-2:]))
    return result


def _open_diagonal(x: Tensor) -> Tensor:
    """A slice's step is fixed, so this one gathers."""
    places = ops.iota([minimum(*x.shape[-2:])], 0)

    def write(whole: Node, part: Node) -> Node:
        return ops.scatter("set", whole, part, places, places)

    front = moveaxis(x, (-2, -1), (0, 1))
    return moveaxis(front.viewed(lambda v: ops.gather(v, places, places), write, None), 0, -1)


@implements(np.diagonal, as_is=True)
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = diagonal_view(a, offset, axis1, axis2)
    return x.viewed(lambda value: value, None, x.storage.strides)


implements(np.linalg.diagonal, as_is=True)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))


@implements(np.lib.stride_tricks.sliding_window_view, as_is=True)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Axes = None, *, writeable: bool = False
) -> Any:
    x, window = asarray(x), integers(window_shape)
    axes = [
        ops.normalize_axis(i, x.ndim) for i in integers(range(x.ndim) if axis is None else axis)
    ]
    if len(axes) != len(window):
        raise ShapeError(f"a window of shape {window} needs as many axes, not {axes}")
    if len(set(axes)) < len(axes):
        first = sliding_window_view(x, window[0], axes[0])
        return sliding_window_view(first, window[1:], axes[1:])
    perm = [*(i for i in range(x.ndim) if i not in axes), *axes]
    undo = [*map(perm.index, range(x.ndim)), *range(x.ndim, x.ndim + len(axes))]
    windows = Windows(window, (1,) * len(axes), (1,) * len(axes))
    strides = x.storage.strides and x.storage.strides + tuple(x.storage.strides[i] for i in axes)
    return x.viewed(lambda v: ops.transpose(windows(ops.transpose(v, perm)), undo), None, strides)


class Flat(Tensor):
    """`x.flat`: a vector that is a view whatever the layout, but whose slices are copies."""

    __slots__ = ("source",)

    def __init__(self, x: Tensor) -> None:
        self.source, self.scalar, self.weak = x, False, False
        read, write = lambda v: ops.reshape(v, [x.size]), lambda _, v: ops.reshape(v, x.shape)
        self.storage = x.viewed(read, write, None).storage

    def __getitem__(self, key: Any) -> Any:
        return dispatch.fresh(Tensor.over(self.storage)[key])


implements(np.ndarray.flat, as_is=True)(lambda x: Flat(x))


@implements(np.ndarray.strides, as_is=True)
def byte_strides(x: Tensor) -> Shape:
    recording.note_layout()
    if x.layout.is_open or x.storage.memory.value.spec.is_open:
        raise recording.needs_number(x.storage.memory.value.spec.size, "a stride")
    if not x.storage.memory.value.spec.size:
        return (0,) * x.ndim
    if (strides := x.storage.strides) is None:
        raise UnsupportedError(
            "the strides of this array are not known here",
            hint="work out the strides for np.ascontiguousarray(x), and use them on that",
        )
    return tuple(stride * x.itemsize for stride in strides)


@implements(np.lib.stride_tricks.as_strided, as_is=True)
def as_strided(x: Any, shape: Any = None, strides: Any = None, *, writeable: bool = True) -> Any:
    x = asarray(x)
    sizes = x.shape if shape is None else integers(shape)
    steps = byte_strides(x) if strides is None else integers(strides)
    if x.layout.is_contiguous("C"):
        x = ravel(x)
    own = byte_strides(x)
    # Each new axis walks along the axis of x that has the longest stride to divide its own.
    indices, reach = [ops.full(sizes, 0, INT64)] * x.ndim, [0] * x.ndim
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        ways = [i for i, s in enumerate(own) if s and step % s == 0 and step // s > 0]
        along = max(ways, key=lambda i: (x.shape[i] > 1, abs(own[i])), default=None)
        if along is not None:
            indices[along] += ops.iota(sizes, axis) * (step // own[along])
            reach[along] += (size - 1) * (step // own[along])
        if step and size > 1 and (along is None or reach[along] >= max(x.shape[along], 1)):
            raise UnsupportedError(f"strides {strides} do not stay on the elements of the array")
    return x.viewed(lambda value: ops.gather(value, *indices), None, None)


@implements(np.array_split, as_is=True)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x, cuts = asarray(ary), indices_or_sections
    (axis,) = axes_of(axis, x.ndim)
    if not _lists_cuts(cuts):
        if (count := int(static(cuts, "the number of sections"))) < 1:
            raise ValueError("the number of sections must be positive")
        size, longer = divmod(x.shape[axis], count)
        cuts = [i * size + minimum(i, longer) for i in range(1, count)]
    bounds: Sequence[Any] = [None, *cuts, None]
    return [x[(*[slice(None)] * axis, slice(a, b))] for a, b in itertools.pairwise(bounds)]


def _lists_cuts(indices_or_sections: Any) -> bool:
    return isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections) > 0


@implements(np.split, as_is=True)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(ary, indices_or_sections, axis)
    if not _lists_cuts(indices_or_sections) and is_open(extent := asarray(ary).shape[axis]):
        size = extent // len(parts)
        whole = checked_view(asarray(ary), lambda x: ops.require(x, extent, size * len(parts)))
        return array_split(
            whole[(*[slice(None)] * (axis % whole.ndim), slice(size * len(parts)))],
            [i * size for i in range(1, len(parts))],
            axis,
        )
    if not _lists_cuts(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError(
            f"axis {axis} of {asarray(ary).node.spec} does not split into {len(parts)} equal parts",
            hint="use np.array_split",
        )
    return parts


def _split_along(axis: int, rank: int, ary: Any, indices_or_sections: Any) -> list[Tensor]:
    x = asarray(ary)
    if x.ndim < rank:
        raise ValueError(f"it needs {rank} axes or more, not {x.node.spec}")
    return split(x, indices_or_sections, min(axis, x.ndim - 1))


implements(np.vsplit, as_is=True)(functools.partial(_split_along, 0, 2))
implements(np.hsplit, as_is=True)(functools.partial(_split_along, 1, 1))
implements(np.dsplit, as_is=True)(functools.partial(_split_along, 2, 3))
implements(np.unstack, as_is=True)(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))
