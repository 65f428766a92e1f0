"""Operators whose results have a length that depends on data."""

import numpy as np

from fusery.graph import Node, ops, selections
from fusery.graph.axes import pick, stack
from fusery.graph.primitives import ArgSort, Suppress
from fusery.graph.spec import FLOAT32, INT64
from fusery.onnx.call import Call, rule
from fusery.onnx.static import Dependence


@rule("Compress")
def compress(op: Call, x: Node, condition: Node) -> Node:
    source = x if "axis" in op.attributes else ops.ravel(x)
    axis = ops.normalize_axis(op.get("axis", 0), source.ndim)
    if op.statics.is_fixed(condition):
        kept = ops.constant(np.flatnonzero(op.static(condition, "condition")), INT64)
        return ops.take(source, kept, axis)
    return selections.compress(source, condition, axis, lambda count: op.size(count, axis))


@rule("NonZero")
def non_zero(op: Call, x: Node) -> Node:
    if op.statics.is_fixed(x, Dependence.SCALAR):  # as older exporters write `arange`
        return ops.constant(np.argwhere(op.static(x, "operand")).T, INT64)
    indices = selections.nonzero(x, lambda count: op.size(count, 1))
    return ops.slice_axis(stack(indices, 0), 0, 0, x.ndim)


@rule("Unique")
def unique(op: Call, x: Node) -> tuple[Node, ...]:
    source = x if "axis" in op.attributes else ops.ravel(x)
    axis = ops.normalize_axis(op.get("axis", 0), source.ndim)
    values, indices, inverse, counts = selections.unique(
        ops.move_axis(source, axis, 0), measure=lambda count: op.size(count, axis)
    )
    if not op["sorted"]:
        order = ArgSort(0)(indices)
        values, indices, counts = (ops.gather(y, order) for y in (values, indices, counts))
        inverse = ops.gather(ArgSort(0)(order), inverse)
    return ops.move_axis(values, 0, axis), indices, inverse, counts


@rule("NonMaxSuppression")
def non_max_suppression(op: Call, boxes: Node, scores: Node, *optional: Node | None) -> Node:
    """The candidates of all images and classes go in one list, by group and then by score."""
    quota, overlap, lowest = (x and ops.reshape(x, ()) for x in [*optional, None, None, None][:3])
    boxes = ops.conform(boxes, (scores.shape[0], scores.shape[2], 4))
    places = ops.iota([scores.spec.size], 0)
    if lowest is not None:
        passes = ops.compare("gt", scores, lowest)
        places = selections.flat_nonzero(passes, lambda count: op.size(count, "candidates"))
    places = ops.gather(places, ArgSort(0)(-ops.gather(ops.ravel(scores), places)))
    places = ops.gather(places, ArgSort(0)(ops.binary("floordiv", places, scores.shape[2])))
    group, box = (ops.binary(fn, places, scores.shape[2]) for fn in ("floordiv", "mod"))
    image, label = (ops.binary(fn, group, scores.shape[1]) for fn in ("floordiv", "mod"))
    starts = ops.compare("ne", group, ops.pad(group, [1], [-1], -1))
    most = ops.binary("max", ops.cast(quota or ops.constant(0), FLOAT32), 0)
    columns = [*_corners(op, ops.gather(boxes, image, box)), overlap or 0]
    kept = Suppress()(stack(ops.broadcast(*columns, ops.select(starts, most, -1)), 1))
    triples = stack([image, label, box], 1)
    return selections.compress(triples, kept, 0, lambda count: op.size(count, 0))


def _corners(op: Call, boxes: Node) -> list[Node]:
    a, b, c, d = (pick(boxes, 1, i) for i in range(4))
    if op["center_point_box"]:
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [ops.binary(fn, *ends) for fn in ("min", "max") for ends in ((a, c), (b, d))]
