"""Operators that rearrange elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fusery.graph import Node, ops
from fusery.graph.axes import drop_axes, expand_axes, extend, tile
from fusery.graph.primitives import SetSlice, Slice, Windows
from fusery.graph.spec import INT64
from fusery.sizes import always, is_open, maximum, minimum
from fusery.torch.call import Call, Scalar, axes_of, converted, pulled_back, rule, with_an_axis

_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
_NO_END = 2**62  # PyTorch writes an absent end of a slice as the largest int64


@rule("alias", "clone", "lift_fresh", "lift", "_lazy_clone", "prims::view_of")
def same(op: Call, x: Node) -> Node:
    return x


@rule("copy")
def copy(op: Call, x: Node, source: Scalar, non_blocking: bool) -> Node:
    value = op.typed(source)
    return ops.broadcast_to(drop_axes(value, range(value.ndim - x.ndim)), x.shape)


@rule("sym_size.int")
def size(op: Call, x: Node, dim: int) -> int:
    return x.shape[dim]


@rule("sym_numel.default")
def count(op: Call, x: Node) -> int:
    return x.spec.size


@rule("view", "_unsafe_view", "_reshape_alias")
def view(op: Call, x: Node, shape: Sequence[int], *strides: Any) -> Node:
    known = math.prod(n for n in shape if n != -1)
    return ops.reshape(x, [x.spec.size // known if n == -1 else n for n in shape])


@rule("permute")
def permute(op: Call, x: Node, dims: Sequence[int]) -> Node:
    return ops.transpose(x, [ops.normalize_axis(axis, x.ndim) for axis in dims])


@rule("transpose", "t")
def transpose(op: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(with_an_axis(x).ndim))
    order[first], order[second] = order[second], order[first]
    return ops.transpose(with_an_axis(x), order)


@rule("expand")
def expand(op: Call, x: Node, shape: Sequence[int], implicit: bool) -> Node:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return ops.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape)])


@rule("prims::broadcast_in_dim")
def broadcast_in(op: Call, x: Node, shape: Sequence[int], kept: Sequence[int]) -> Node:
    return ops.broadcast_to(expand_axes(x, [i for i in range(len(shape)) if i not in kept]), shape)


@rule("squeeze")
def squeeze(op: Call, x: Node, dims: int | Sequence[int] | None = None) -> Node:
    """PyTorch takes an open size not to be 1, so a call in which it is must fail."""
    axes = [] if dims == [] else axes_of(x, dims)
    ones = [axis for axis in axes if isinstance(n := op.example(0).shape[axis], int) and n == 1]
    for axis in axes:
        if axis not in ones and is_open(x.shape[axis]) and not always(x.shape[axis] - 2):
            x = ops.require(x, 1, abs(x.shape[axis] - 1))
    return drop_axes(x, ones)


@rule("unsqueeze")
def unsqueeze(op: Call, x: Node, dim: int) -> Node:
    return expand_axes(x, [dim])


@rule("flip", "prims::rev")
def flip(op: Call, x: Node, dims: Sequence[int]) -> Node:
    return ops.flip(with_an_axis(x), dims)


@rule("repeat")
def repeat(op: Call, x: Node, counts: Sequence[int]) -> Node:
    return tile(x, counts)


@rule("cat")
def cat(op: Call, parts: Sequence[Node], dim: int) -> Node:
    """An empty vector may stand among tensors of any rank."""
    return ops.concat([op.typed(x) for x in parts if x.shape != (0,)], dim)


def _box(x: Node, axis: int, start: int, size: int, step: int = 1) -> Slice:
    axis = ops.normalize_axis(axis, x.ndim)
    whole = [(start, size, step) if i == axis else (0, n, 1) for i, n in enumerate(x.shape)]
    return Slice(*zip(*whole))


def _span(x: Node, axis: int, start: int | None, end: int | None, step: int) -> Slice:
    endless = isinstance(end, int) and end >= _NO_END
    return _box(x, axis, *ops.region(x.shape[axis], slice(start, None if endless else end, step)))


def _position(x: Node, axis: int, index: Any) -> Slice | None:
    """One place along an axis, unless it is known only from data which."""
    if isinstance(index, Node) or not (always(index) or always(-index - 1)):
        return None
    return _box(x, axis, index if always(index) else index + x.shape[axis], 1)


def _written(x: Node, box: Slice, patch: Node) -> Node:
    return SetSlice(box.starts, box.steps)(
        x, ops.broadcast_to(converted(patch, x.dtype), box.shape)
    )


@rule("slice")
def sliced(op: Call, x: Node, dim: int, start: int | None, end: int | None, step: int) -> Node:
    box = _span(x, dim, start, end, step)
    return x if box.shape == x.shape else box(x)


@rule("slice_scatter")
def slice_scatter(
    op: Call, x: Node, patch: Node, dim: int, start: int | None, end: int | None, step: int
) -> Node:
    return _written(x, _span(x, dim, start, end, step), patch)


@rule("select")
def select(op: Call, x: Node, dim: int, index: Scalar) -> Node:
    box = _position(x, dim, index)
    return drop_axes(box(x), [dim]) if box else ops.take(x, converted(index, INT64), dim)


@rule("select_scatter")
def select_scatter(op: Call, x: Node, patch: Node, dim: int, index: Scalar) -> Node:
    if box := _position(x, dim, index):
        return _written(x, box, expand_axes(patch, [dim]))
    rows = ops.scatter("set", ops.move_axis(x, dim, 0), op.typed(patch), converted(index, INT64))
    return ops.move_axis(rows, 0, dim)


@rule("split_with_sizes")
def split(op: Call, x: Node, sizes: Sequence[int], dim: int) -> list[Node]:
    x = ops.conform(x, (*x.shape[: ops.normalize_axis(dim, x.ndim)], sum(sizes)))
    starts = itertools.accumulate(sizes, initial=0)
    return [_box(x, dim, start, size)(x) for start, size in zip(starts, sizes)]


def _as_rows(x: Node, offset: int, first: int, second: int) -> tuple[list[int], Node, Slice]:
    """The order that puts two axes last, x with those two as one, and the diagonal in that."""
    pair = [ops.normalize_axis(axis, x.ndim) for axis in (first, second)]
    order = [axis for axis in range(x.ndim) if axis not in pair] + pair
    *rest, rows, columns = (x.shape[axis] for axis in order)
    down, right = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(rows - down, columns - right), 0)
    flat = ops.reshape(ops.transpose(x, order), (*rest, rows * columns))
    return order, flat, _box(flat, -1, down * columns + right, length, columns + 1)


def _places(box: Slice) -> Node:
    return ops.iota(box.shape[-1:], 0) * box.steps[-1] + box.starts[-1]


@rule("diagonal")
def diagonal(op: Call, x: Node, offset: int, first: int, second: int) -> Node:
    _, flat, box = _as_rows(x, offset, first, second)
    return ops.take(flat, _places(box), -1) if is_open(box.steps[-1]) else box(flat)


@rule("diagonal_scatter")
def diagonal_scatter(op: Call, x: Node, patch: Node, offset: int, first: int, second: int) -> Node:
    order, flat, box = _as_rows(x, offset, first, second)
    rows, updates = ops.move_axis(flat, -1, 0), ops.move_axis(op.typed(patch), -1, 0)
    flat = ops.move_axis(ops.scatter("set", rows, updates, _places(box)), 0, -1)
    turned = ops.reshape(flat, [x.shape[axis] for axis in order])
    return ops.untranspose(turned, order)


@rule("unfold")
def unfold(op: Call, x: Node, dim: int, size: int, step: int) -> Node:
    x = with_an_axis(x)
    windows = Windows((size,), (step,), (1,))(ops.move_axis(x, dim, -1))
    return ops.move_axis(windows, -2, ops.normalize_axis(dim, x.ndim))


@rule("constant_pad_nd")
def pad(op: Call, x: Node, widths: Sequence[int], value: Scalar) -> Node:
    return ops.pad(x, widths[-2::-2], widths[::-2], op.typed(value))


@rule(*_PADS)
def pad_with_itself(op: Call, x: Node, widths: Sequence[int]) -> Node:
    """It extends before it crops."""
    mode = "reflect" if op.name.startswith("reflection") else "edge"
    before, after = widths[-2::-2], widths[::-2]
    for axis, (a, b) in enumerate(zip(before, after), x.ndim - len(before)):
        x = extend(x, axis, maximum(a, 0), maximum(b, 0), mode)
    return ops.pad(x, [minimum(a, 0) for a in before], [minimum(b, 0) for b in after])


@rule(*(f"{name}_backward" for name in _PADS))
def pad_backward(op: Call, grad: Node, x: Node, widths: Sequence[int]) -> Node:
    return pulled_back(lambda y: pad_with_itself(op, y, widths), grad, ops.full_like(x, 0))[0]
