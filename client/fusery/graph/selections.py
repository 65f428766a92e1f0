"""Arrays whose length depends on data. Each gathers by its positions, so gradients flow through."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from fusery.graph import ops
from fusery.graph.integers import dim_of
from fusery.graph.node import Node
from fusery.graph.primitives import ArgSort, Scan
from fusery.graph.spec import BOOL, INT64

Measure: TypeAlias = Callable[[Node], int]  # makes a size of a count


def _first(x: Node, count: int) -> Node:
    return ops.slice_axis(x, 0, 0, count)


def flat_nonzero(x: Node, measure: Measure = dim_of) -> Node:
    """The places of the elements that are not 0, in row-major order."""
    mask = ops.ravel(ops.cast(x, BOOL))
    ones = ops.cast(mask, INT64)
    if mask.shape == (0,):
        return ones
    count = measure(ops.reduce("add", ones))
    ranks = ops.select(mask, Scan("add", 0)(ones) - 1, count)  # the others go to a spare slot
    slots = ops.scatter("set", ops.full([count + 1], 0, INT64), ops.iota(mask.shape, 0), ranks)
    return _first(slots, count)


def nonzero(x: Node, measure: Measure = dim_of) -> list[Node]:
    """The same as an index for each axis."""
    places, indices = flat_nonzero(x, measure), []
    for size in reversed(x.shape[1:]):
        indices.append(ops.binary("mod", places, size))
        places = ops.binary("floordiv", places, size)
    return [places, *reversed(indices)]


def compress(x: Node, mask: Node, axis: int, measure: Measure = dim_of) -> Node:
    """The slices along an axis for which a mask is true. It may be shorter than the axis."""
    return ops.take(x, flat_nonzero(mask, measure), axis)


def repeat(x: Node, counts: Node, axis: int, measure: Measure = dim_of) -> Node:
    """Each slice along an axis, as often as its count says. A negative count is an error."""
    counts = ops.broadcast_to(ops.as_indices(counts)[0], [x.shape[axis]])
    is_valid = ops.compare("ge", ops.reduce("min", counts), 0)
    total = measure(ops.select(is_valid, ops.reduce("add", counts), -1))
    ends = Scan("add", 0)(counts)
    steps = ops.scatter("add", ops.full([total + 1], 0, INT64), ops.constant(1, INT64), ends)
    return ops.take(x, Scan("add", 0)(_first(steps, total)), axis)


class Unique(NamedTuple):
    values: Node  # in ascending order
    indices: Node  # where each first occurs
    inverse: Node  # which of them each slice is
    counts: Node


def unique(x: Node, equal_nan: bool = True, measure: Measure = dim_of) -> Unique:
    """The different slices along the first axis."""
    length = x.shape[0]
    rows = ops.reshape(x, [length, math.prod(x.shape[1:])])
    order = places = ops.iota([length], 0)
    for column in reversed(range(rows.shape[1])):  # each sort is stable
        key = ops.ravel(ops.slice_axis(rows, 1, column, column + 1))
        by_key = ArgSort(0)(key if order is places else ops.gather(key, order))
        order = by_key if order is places else ops.gather(order, by_key)
    this, previous = (
        ops.gather(rows, index)
        for index in (order, ops.gather(order, ops.binary("max", places - 1, 0)))
    )
    differs = ops.compare("ne", this, previous)
    if equal_nan:
        differs &= ops.compare("eq", this, this) | ops.compare("eq", previous, previous)
    is_new = ops.reduce("max", differs, [1]) | ops.compare("eq", places, 0)
    starts = flat_nonzero(is_new, measure)
    groups = Scan("add", 0)(ops.cast(is_new, INT64)) - 1
    ends = ops.slice_axis(ops.concat([starts, ops.full([1], length, INT64)], 0), 0, 1, None)
    indices = ops.gather(order, starts)
    return Unique(
        ops.gather(x, indices), indices, ops.scatter("set", groups, groups, order), ends - starts
    )
