"""Resize, one axis at a time. Which elements to mix, and how, follows from the shapes alone."""

import math
from dataclasses import dataclass

import numpy as np

from fusery.errors import GraphError
from fusery.graph import Node, ops
from fusery.graph.spec import FLOAT32, FLOAT64, INT64, Array, DType
from fusery.onnx.call import Call, rule, widen
from fusery.onnx.rules.shapes import along, expand_axes

_MAPPINGS = (
    "asymmetric",  # the only one before opset 11
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class _Axis:
    index: int
    old: int
    new: int
    scale: float
    start: float  # of the region of interest, as a fraction of the axis
    end: float


@rule("Upsample")
def upsample(op: Call, x: Node, scales: Node | None = None) -> Node:
    return _resize(op, x, None, scales or ops.constant(op["scales"], np.float32), None)


@rule("Resize")
def resize(op: Call, x: Node, *rest: Node | None) -> Node:
    operands = [None, *rest] if op.version < 11 else list(rest)
    roi, scales, sizes = (
        y if y and y.spec.size else None for y in [*operands, None, None, None][:3]
    )
    return _resize(op, x, roi, scales, sizes)


def _resize(op: Call, x: Node, roi: Node | None, scales: Node | None, sizes: Node | None) -> Node:
    mode = op.choice("mode", "nearest", "linear", "cubic")
    mapping = op.choice("coordinate_transformation_mode", *_MAPPINGS)
    crops = mapping == "tf_crop_and_resize"
    y = x if mode == "nearest" else widen(x) if x.spec.kind == "f" else ops.cast(x, FLOAT64)
    outside = []
    for axis in _axes(op, x, roi if crops else None, scales, sizes):
        # Ties between two nearest elements fall as they do in other runtimes: in float32.
        places = _places(mapping, axis, FLOAT32 if mode == "nearest" else FLOAT64)
        if np.array_equal(places, np.arange(axis.old)):
            continue
        y = _nearest(op, y, axis, places) if mode == "nearest" else _mix(op, y, axis, places)
        if crops:
            beyond = ops.constant((places < 0) | (places > axis.old - 1))
            outside.append(along(beyond, axis.index, x.ndim))
    for beyond in outside:
        y = ops.select(beyond, op["extrapolation_value"], y)
    return ops.cast(y if y.spec.kind == x.spec.kind else ops.unary("rint", y), x.dtype)


def _axes(
    op: Call, x: Node, roi: Node | None, scales: Node | None, sizes: Node | None
) -> list[_Axis]:
    indices = [ops.normalize_axis(axis, x.ndim) for axis in op.get("axes", range(x.ndim))]
    old = [x.shape[index] for index in indices]
    if sizes is not None:
        new = op.ints(sizes, "sizes")
        factors = [b / a if a else 1.0 for a, b in zip(old, new, strict=True)]
        policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(old)
            new = [math.floor(size * factors[0] + 0.5) for size in old]
    elif scales is not None:
        factors = op.static(scales, "scales").tolist()
        new = [math.floor(np.float32(a * factor)) for a, factor in zip(old, factors, strict=True)]
    else:
        raise GraphError("Resize needs either scales or sizes")
    region = [0.0] * len(old) + [1.0] * len(old) if roi is None else op.static(roi, "roi").tolist()
    columns = zip(indices, old, new, factors, region[: len(old)], region[len(old) :], strict=True)
    return [_Axis(*column) for column in columns]


def _places(mapping: str, axis: _Axis, dtype: DType) -> Array:
    """Where in the input each element of the output lies."""
    i: Array = np.arange(axis.new, dtype=dtype)
    centres: Array = (i + 0.5) / axis.scale
    last = axis.old - 1
    match mapping:
        case "asymmetric":
            return i / axis.scale
        case "tf_half_pixel_for_nn":
            return centres
        case "half_pixel_symmetric":
            return (axis.old - axis.new / axis.scale) / 2 + centres - 0.5
        case "pytorch_half_pixel" | "align_corners" if axis.new == 1:
            return np.zeros(1)
        case "align_corners":
            return np.asarray(i * last / (axis.new - 1))
        case "tf_crop_and_resize":
            fraction: Array = i / (axis.new - 1) if axis.new > 1 else np.full(axis.new, 0.5)
            return (axis.start + fraction * (axis.end - axis.start)) * last
    return centres - 0.5


def _nearest(op: Call, x: Node, axis: _Axis, places: Array) -> Node:
    rounded = {
        "floor": np.floor(places),
        "ceil": np.ceil(places),
        "round_prefer_floor": np.ceil(places - 0.5),
        "round_prefer_ceil": np.floor(places + 0.5),
    }
    older = "ceil" if axis.scale < 1 else "floor"
    rounding = op.choice("nearest_mode", *rounded) if op.version >= 11 else older
    chosen = np.clip(rounded[rounding], 0, axis.old - 1).astype(INT64)
    repeats = axis.new // axis.old
    if not np.array_equal(chosen, np.repeat(np.arange(axis.old), repeats)):
        return ops.take(x, ops.constant(chosen), axis.index)
    before, after = x.shape[: axis.index], x.shape[axis.index + 1 :]
    spread = expand_axes(x, [axis.index + 1])
    repeated = ops.broadcast_to(spread, (*before, axis.old, repeats, *after))
    return ops.reshape(repeated, (*before, axis.new, *after))


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _mix(op: Call, x: Node, axis: _Axis, places: Array) -> Node:
    """The weighted sum of the elements around each place."""
    cubic = op["mode"] == "cubic"
    shrink = min(axis.scale, 1) if op.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / shrink)
    taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - places) * shrink
    weights = _cubic(distance, op["cubic_coeff_a"]) if cubic else np.maximum(1 - distance, 0)
    if op.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < axis.old))
    total = weights.sum(axis=0)
    weights = weights / np.where(total == 0, 1, total)
    first, *rest = (
        ops.take(x, ops.constant(np.clip(tap, 0, axis.old - 1), INT64), axis.index)
        * along(ops.constant(weight, x.dtype), axis.index, x.ndim)
        for tap, weight in zip(taps, weights)
    )
    return sum(rest, first)
