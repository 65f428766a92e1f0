"""Gathering, scattering and sorting."""

import numpy as np

from fusery.errors import ShapeError
from fusery.graph import Node, ops
from fusery.graph.axes import along, pick
from fusery.graph.ops import widen
from fusery.graph.spec import INT64
from fusery.onnx.call import Call, rule
from fusery.sizes import always, is_open, largest

_LONGEST_RUN = 1 << 16  # of literal indices that are worth a look


@rule("Gather")
def gather(op: Call, x: Node, indices: Node) -> Node:
    axis = ops.normalize_axis(op["axis"], x.ndim)
    size, count = x.shape[axis], indices.spec.size
    literal = op.statics.peek(indices) if not is_open(count) and 0 < count <= _LONGEST_RUN else None
    if literal is not None:  # `x[:, 0]`, or a table of positions: a slice needs no checks
        first = int(literal.flat[0])
        start = first + size if first < 0 else first
        fits = always(start) and always(size - count - start)
        if fits and np.array_equal(literal.flat, range(first, first + count)):
            op.static(indices, "indices")
            shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
            return ops.reshape(ops.slice_axis(x, axis, start, start + count), shape)
    return ops.take(x, indices, axis)


def _elements(x: Node, indices: Node, axis: int) -> list[Node]:
    if indices.ndim != x.ndim:
        raise ShapeError(f"{x.spec} and its indices {indices.spec} need the same number of axes")
    return ops.indices_along(indices, axis)


def _tuples(indices: Node) -> list[Node]:
    return [pick(indices, -1, i) for i in range(indices.shape[-1])]


@rule("GatherElements")
def gather_elements(op: Call, x: Node, indices: Node) -> Node:
    return ops.gather(x, *_elements(x, indices, op["axis"]))


@rule("GatherND")
def gather_nd(op: Call, x: Node, indices: Node) -> Node:
    batch = [ops.iota(indices.shape[:-1], axis) for axis in range(op.get("batch_dims", 0))]
    return ops.gather(x, *batch, *_tuples(indices))


def _scatter(op: Call, x: Node, updates: Node, indices: list[Node]) -> Node:
    fn = ops.combiner(op.choice("reduction", "none", "add", "mul", "max", "min", "mean"), x.dtype)
    if fn != "mean":
        return ops.scatter("set" if fn == "none" else fn, x, updates, *indices)
    is_float = x.spec.kind == "f"
    dtype = np.dtype(f"{x.spec.kind}8")  # wide enough that the sum does not overflow
    total = ops.scatter("add", ops.cast(x, dtype), ops.cast(updates, dtype), *indices)
    count = ops.scatter("add", ops.full_like(total, 1), ops.constant(1, dtype), *indices)
    return ops.cast(ops.binary("div" if is_float else "floordiv", total, count), x.dtype)


@rule("Scatter", "ScatterElements")
def scatter_elements(op: Call, x: Node, indices: Node, updates: Node) -> Node:
    return _scatter(op, x, updates, _elements(x, indices, op["axis"]))


@rule("ScatterND")
def scatter_nd(op: Call, x: Node, indices: Node, updates: Node) -> Node:
    if indices.shape[-1]:
        return _scatter(op, x, updates, _tuples(indices))
    everything = ops.full(indices.shape[:-1], 0, INT64)
    return pick(_scatter(op, ops.reshape(x, (1, *x.shape)), updates, [everything]), 0, 0)


@rule("TensorScatter")
def update_cache(op: Call, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis = ops.normalize_axis(op["axis"], cache.ndim)
    *leading, position = (ops.iota(update.shape[: axis + 1], i) for i in range(axis + 1))
    if starts is not None:
        position += along(starts, 0, axis + 1)
    if op.choice("mode", "linear", "circular") == "circular":
        position = ops.binary("mod", position, cache.shape[axis])
    return ops.scatter("set", cache, update, *leading, position)


@rule("ReverseSequence")
def reverse_sequence(op: Call, x: Node, lengths: Node) -> Node:
    time, length = ops.iota(x.shape[:2], op["time_axis"]), along(lengths, op["batch_axis"], 2)
    source = ops.select(ops.compare("lt", time, length), length - 1 - time, time)
    return ops.take_along(x, source, op["time_axis"])


@rule("TopK")
def top_k(op: Call, x: Node, k: Node | None = None) -> tuple[Node, Node]:
    axis = ops.normalize_axis(op["axis"], x.ndim)
    size = x.shape[axis]
    [count] = [op["k"]] if k is None else op.sizes(k, "k", largest(size))
    if largest(count) < 0 or largest(size - count) < 0:
        raise ShapeError(f"cannot take the top {count} along axis {axis} of {x.spec}")
    order = ops.argsort(widen(x), axis, descending=op.get("largest", 1))
    first = ops.slice_axis(ops.require(order, count, size), axis, 0, count)
    indices = ops.conform(first, (*x.shape[:axis], count))
    return ops.take_along(x, indices, axis), indices
