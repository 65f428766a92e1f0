"""Sorting and searching."""

import math

import numpy as np

from fusery.array import Tensor, asarray
from fusery.array.rules.formulas import isnan
from fusery.graph import Node, ops, selections
from fusery.graph.axes import drop_axes, expand_axes
from fusery.graph.spec import INT64
from fusery.torch.call import Call, Scalar, differentiated_as, rule, with_an_axis
from fusery.torch.rules.arithmetic import promoted


@rule("sort")
def sort(
    op: Call, x: Node, dim: int, descending: bool, stable: bool | None = None
) -> tuple[Node, Node]:
    order = ops.argsort(with_an_axis(x), dim, descending)
    return ops.take_along(with_an_axis(x), order, dim), order


@rule("topk")
def top(op: Call, x: Node, k: int, dim: int, largest: bool, ordered: bool) -> tuple[Node, Node]:
    x = with_an_axis(x)
    order = ops.argsort(x, dim, largest)
    order = ops.slice_axis(ops.require(order, k, x.shape[dim]), dim, 0, k)
    return ops.take_along(x, order, dim), order


@rule("kthvalue")
def kth_value(op: Call, x: Node, k: int, dim: int, keepdim: bool) -> list[Node]:
    x = with_an_axis(x)
    place = ops.slice_axis(ops.argsort(x, dim), dim, k - 1, k)
    return [y if keepdim else drop_axes(y, [dim]) for y in (ops.take_along(x, place, dim), place)]


@rule("median.dim", "nanmedian.dim")
def median_along(op: Call, x: Node, dim: int, keepdim: bool) -> list[Node]:
    """The lower of two middle elements. `median` gives the first NaN, if there is one."""
    x = with_an_axis(x)
    numbers = ops.reduce("add", ops.cast(~isnan(x), INT64), [dim], keepdims=True)
    rank = ops.binary("max", numbers - 1, 0) / 2
    if op.name == "median":
        rank = ops.select(ops.compare("lt", numbers, x.shape[dim]), numbers, rank)
    place = ops.take_along(ops.argsort(x, dim), rank, dim)
    return [y if keepdim else drop_axes(y, [dim]) for y in (ops.take_along(x, place, dim), place)]


@rule("median.default", "nanmedian.default")
def median(op: Call, x: Node) -> Node:
    """All that equal it share the gradient."""
    if x.spec.size == 0:
        return op.typed(math.nan)
    value = median_along(op, ops.ravel(x), 0, False)[0]
    equal = ops.compare("eq", x, value) | (isnan(x) & isnan(value))
    total, count = (ops.reduce("add", ops.select(equal, y, 0)) for y in (x, op.typed(1)))
    return differentiated_as(total / count, value)


@rule("searchsorted")
def search(
    op: Call,
    ordered: Node,
    values: Scalar,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    ordered, values = promoted(op, ordered, values)
    ordered = ordered if sorter is None else ops.take_along(ordered, sorter, -1)
    return _searched(ordered, values, right or side == "right")


def _searched(ordered: Node, values: Node, right: bool) -> Node:
    if ordered.ndim == 1:
        found = np.searchsorted(Tensor(ordered), Tensor(values), "right" if right else "left")
        return asarray(found).node
    pairs = expand_axes(ordered, [-2]), expand_axes(values, [-1])
    return ops.reduce("add", ops.cast(~ops.compare("gt" if right else "ge", *pairs), INT64), [-1])


@rule("bucketize")
def bucketize(op: Call, values: Scalar, ordered: Node, out_int32: bool, right: bool) -> Node:
    values, ordered = promoted(op, values, ordered)
    return _searched(ordered, values, right)


@rule("_unique", "_unique2")
def unique(op: Call, x: Node, *wanted: bool) -> tuple[Node, Node, Node]:
    found = selections.unique(ops.ravel(x), equal_nan=False)
    return found.values, ops.reshape(found.inverse, x.shape), found.counts
