"""Indices and slices that a loop or a branch computes. They follow Python's rules exactly."""

import operator
from collections.abc import Hashable
from typing import Any

from fusery.array import recording
from fusery.array.memory import ArrayMemory
from fusery.array.tensor import Tensor, traced
from fusery.graph import integers, ops
from fusery.graph.node import Node
from fusery.graph.spec import INT64
from fusery.sizes import always, dims_in, largest, maximum, minimum

End = Node | int | None

_DEPTH = 5  # of the nodes in which two slices must agree to share their sizes


def is_unknown(number: Any) -> bool:
    is_integer = isinstance(number, Tensor) and not number.ndim and number.dtype.kind in "iu"
    return is_integer and recording.is_left_to_program(number.node)


def _is_inside(index: Node, extent: int) -> bool:
    size = integers.known_size(index)
    if size is not None:
        return always(size) and always(extent - 1 - size)
    low, high = integers.range_of(index)
    return low >= 0 and high < 2**62 and always(extent - 1 - int(high))


def inside(index: Node, extent: int) -> Node:
    """An int64 index as one from 0 up. A call fails if it is out of range."""
    return index if _is_inside(index, extent) else ops.gather(ops.iota([extent], 0), index)


def unless_failed(index: Tensor, extent: int) -> Tensor:
    """An index that a `raise` may guard. The program goes on past that, and must not fail here."""
    trace = recording.active.get()
    if trace is None or index.dtype.kind == "b" or type(index) is not Tensor:
        return index
    if (fine := trace.is_fine()) is None or (not index.ndim and _is_inside(index.node, extent)):
        return index
    return Tensor.over(ArrayMemory(ops.select(fine, index.node, 0)), index.scalar)


def position(index: Node, extent: int) -> int:
    """The same as a size."""
    place = inside(ops.as_indices(index)[0], extent)
    size = integers.known_size(place)
    return integers.dim_of(place, key=_key("index", extent, index)) if size is None else size


def exact_region(extent: int, part: slice) -> tuple[int, int, int]:
    """The start, size and step of a slice of one axis."""
    step = slice(0, 0, part.step).indices(0)[2]
    start, stop = ends = [_end(x) for x in (part.start, part.stop)]
    sizes = [integers.known_size(x) if isinstance(x, Node) else x for x in ends]
    if all(end is None or _has_sign(size) for end, size in zip(ends, sizes)):
        return ops.region(extent, slice(sizes[0], sizes[1], step))
    begin, distance = _span(extent, start, stop, rises=step > 0)
    width = None if start is None or stop is None else _size(stop) - _size(start)
    if isinstance(width, int) and width * step >= 0:  # a tight bound, at which 1 broadcasts
        distance = ops.binary("min", distance, abs(width))
    if abs(step) > 1:
        distance = ops.binary("floordiv", distance + (abs(step) - 1), abs(step))
    size = integers.dim_of(distance, key=_key("size", extent, start, stop, step))
    if (first := integers.known_size(begin)) is None:
        key = _key("start", extent, start, step > 0)
        first = integers.dim_of(begin if step > 0 else begin + 1, key=key) - (step < 0)
    return (first, size, step) if largest(size) else (0, 0, 1)


def _has_sign(size: int | None) -> bool:
    return size is not None and (always(size) or always(-1 - size))


def stepped(extent: int, part: slice) -> Node:
    """The indices of a slice whose step is traced. If that is 0, there are none."""
    [step] = ops.as_indices(part.step.node)
    rises = ops.compare("gt", step, 0)
    first, stop = _end(part.start), _end(part.stop)
    up, down = (_span(extent, first, stop, way) for way in (True, False))
    start, distance = (ops.select(rises, a, b) for a, b in zip(up, down))
    stride = ops.unary("abs", step)
    count = ops.binary("floordiv", distance + stride - 1, stride)
    count = ops.binary("min", ops.binary("max", count, 0), largest(extent))
    size = integers.dim_of(count, key=_key("size", extent, first, stop, step))
    return start + ops.iota([size], 0) * step


def _key(*parts: Any) -> Hashable:
    """Dims compare by name, and names may recur, so those in an extent go by their nodes too."""
    sources = [dim.source for dim in dims_in(parts)]
    return *sources, *(integers.spelling(x, _DEPTH) if isinstance(x, Node) else x for x in parts)


def _end(value: Any) -> End:
    value = traced(value)
    if is_unknown(value):
        return ops.as_indices(value.node)[0]
    return None if value is None else operator.index(value)


def _size(end: Node | int) -> int:
    return integers.size_of(end) if isinstance(end, Node) else end


def _span(extent: int, start: End, stop: End, rises: bool) -> tuple[Node, Node]:
    """Where a slice starts, and how far it goes."""
    first, last = (0, extent) if rises else (-1, extent - 1)

    def place(end: End, default: int) -> Node:
        if end is None:
            return ops.constant(default, INT64)
        if not isinstance(end, Node):
            return ops.constant(minimum(maximum(end + extent * (end < 0), first), last), INT64)
        if _is_inside(end, last + 1):
            return end
        if integers.range_of(end)[0] < 0:
            end = ops.binary("max", ops.select(ops.compare("lt", end, 0), end + extent, end), first)
        return ops.binary("min", end, last)

    begin, end = place(start, first if rises else last), place(stop, last if rises else first)
    return begin, ops.binary("max", end - begin if rises else begin - end, 0)
