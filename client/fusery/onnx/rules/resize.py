"""Resize, one axis at a time. Which elements to mix, and how, follows from the shapes alone.

Sizes and places are worked out in fractions, since a rounding error would pick another element.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fusery.errors import GraphError
from fusery.graph import Node, ops
from fusery.graph.spec import FLOAT32, FLOAT64, INT64, Array, DType
from fusery.onnx.call import Call, rule, widen
from fusery.onnx.rules.shapes import along, repeat

_HALF = Fraction(1, 2)
_MODES = ("nearest", "linear", "cubic", "bilinear", "trilinear", "bicubic")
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
    in_float32: bool  # whether to divide by the scale as other runtimes do
    index: int
    old: int
    new: int
    scale: Fraction
    start: Fraction  # of the region of interest, as a share of the axis
    end: Fraction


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
    mode = op.choice("mode", *_MODES)
    mapping = op.choice("coordinate_transformation_mode", *_MAPPINGS)
    crops = mapping == "tf_crop_and_resize"
    y = x if mode == "nearest" else widen(x) if x.spec.kind == "f" else ops.cast(x, FLOAT64)
    outside = []
    for axis in _axes(op, x, roi if crops else None, scales, sizes):
        places = _places(mapping, axis)
        if np.array_equal(places, np.arange(axis.old)):
            continue
        y = _nearest(op, y, axis, places) if mode == "nearest" else _mix(op, y, axis, places)
        if crops:
            beyond = ops.constant((places < 0) | (places > axis.old - 1))
            outside.append(along(beyond, axis.index, x.ndim))
    for beyond in outside:
        y = ops.select(beyond, op["extrapolation_value"], y)
    return ops.cast(y if y.spec.kind == x.spec.kind else ops.unary("rint", y), x.dtype)


def _meant(value: float, dtype: DType) -> Fraction:
    """The simple fraction that was rounded to this float, such as 1/7 or 3/5, if there is one."""
    simple = Fraction(value).limit_denominator(10_000)
    return simple if dtype.type(float(simple)) == value else Fraction(value)


def _axes(
    op: Call, x: Node, roi: Node | None, scales: Node | None, sizes: Node | None
) -> list[_Axis]:
    indices = [ops.normalize_axis(axis, x.ndim) for axis in op.get("axes", range(x.ndim))]
    old, in_float32 = [x.shape[index] for index in indices], False
    if sizes is not None:
        new = op.ints(sizes, "sizes")
        factors = [Fraction(b, a) if a else Fraction(1) for a, b in zip(old, new, strict=True)]
        policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(old)
            new = [math.floor(size * factors[0] + _HALF) for size in old]
    elif scales is not None:
        given = op.static(scales, "scales").tolist()
        if min(given) <= 0:
            raise GraphError(f"scales must be above 0, not {given}")
        new = [math.floor(scales.dtype.type(a * b)) for a, b in zip(old, given, strict=True)]
        symmetric = op.get("coordinate_transformation_mode") == "half_pixel_symmetric"
        in_float32 = op["mode"] == "nearest" and scales.dtype == FLOAT32 and not symmetric
        factors = [Fraction(b) if in_float32 else _meant(b, scales.dtype) for b in given]
    else:
        raise GraphError("Resize needs either scales or sizes")
    region = [Fraction(0)] * len(old) + [Fraction(1)] * len(old)
    if roi is not None:
        region = [_meant(bound, roi.dtype) for bound in op.static(roi, "roi").tolist()]
    columns = zip(indices, old, new, factors, region[: len(old)], region[len(old) :], strict=True)
    return [_Axis(in_float32, *column) for column in columns]


def _places(mapping: str, axis: _Axis) -> Array:
    """Where in the input each element of the output lies. Wholes and halves come out exact."""
    i: Array = np.arange(axis.new).astype(object)
    last = axis.old - 1
    if axis.new <= 1 and mapping in ("pytorch_half_pixel", "align_corners"):
        return np.zeros(axis.new)
    if mapping in ("align_corners", "tf_crop_and_resize"):
        share: Array = i / Fraction(axis.new - 1) if axis.new > 1 else i + _HALF
        return np.asarray((axis.start + share * (axis.end - axis.start)) * last, FLOAT64)
    places: Array = (i if mapping == "asymmetric" else i + _HALF) / axis.scale
    if axis.in_float32:  # taken exactly, a scale of float32(0.2) would step by 4.9999999
        places = np.array([Fraction(x) for x in places.astype(FLOAT32).tolist()], object)
    if mapping == "half_pixel_symmetric" and axis.new:
        places += (axis.old - axis.new / axis.scale) / 2
    shift = 0 if mapping in ("asymmetric", "tf_half_pixel_for_nn") else _HALF
    return np.asarray(places - shift, FLOAT64)


def _nearest(op: Call, x: Node, axis: _Axis, places: Array) -> Node:
    slack = 1e-6 if axis.in_float32 else 0  # what ONNX Runtime takes for a tie
    rounded = {
        "floor": np.floor(places),
        "ceil": np.ceil(places),
        "round_prefer_floor": np.ceil(places - 0.5 - slack),
        "round_prefer_ceil": np.floor(places + 0.5 + slack),
    }
    older = "ceil" if axis.scale < 1 else "floor"
    rounding = op.choice("nearest_mode", *rounded) if op.version >= 11 else older
    chosen = np.clip(rounded[rounding], 0, axis.old - 1).astype(INT64)
    repeats = axis.new // axis.old
    if not np.array_equal(chosen, np.repeat(np.arange(axis.old), repeats)):
        return ops.take(x, ops.constant(chosen), axis.index)
    return repeat(x, axis.index, repeats)


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _mix(op: Call, x: Node, axis: _Axis, places: Array) -> Node:
    """The weighted sum of the elements around each place."""
    cubic = op["mode"].endswith("cubic")
    shrink = min(axis.scale, Fraction(1)) if op.get("antialias") else Fraction(1)
    reach = math.ceil((2 if cubic else 1) / shrink)
    taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - places) * float(shrink)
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
