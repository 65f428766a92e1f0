"""Resize, one axis at a time. Which elements to mix, and how, follows from the shapes alone.

Sizes and places are worked out in fractions, since a rounding error would pick another element.
Along an open axis the program works them out, by one division of whole numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from operator import index

import numpy as np

from fusery.errors import GraphError, OpenSizeError
from fusery.graph import Node, ops
from fusery.graph.axes import along, pick, repeat
from fusery.graph.composites import clip
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT32, FLOAT64, INT64, Array, DType
from fusery.onnx.call import Call, rule
from fusery.onnx.dims import DEFAULT_BOUND
from fusery.onnx.symbolic import is_number
from fusery.sizes import always, divide, is_open, largest

_HALF = Fraction(1, 2)
_MOST_GROWTH = 8  # by a scale that the program computes, unless `dims` says more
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
    scale: Fraction | Node | None  # a node if the program computes it; None for new / old
    start: Fraction  # of the region of interest, as a share of the axis
    end: Fraction

    @property
    def is_open(self) -> bool:
        return is_open(self.old) or is_open(self.new)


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
        repeats = _repeats(op, mapping, axis)
        if repeats is not None:
            y = y if repeats == 1 else repeat(y, axis.index, repeats)
            continue
        places = _open_places(mapping, axis) if axis.is_open else _places(mapping, axis)
        if mode == "nearest":
            y = ops.take(y, _settled(op, _nearest(op, axis, places)), axis.index)
        else:
            y = _mix(op, y, axis, places)
        if crops:
            beyond = ops.compare("lt", places, 0) | ops.compare("gt", places, axis.old - 1)
            outside.append(along(_settled(op, beyond), axis.index, x.ndim))
    for beyond in outside:
        y = ops.select(beyond, op["extrapolation_value"], y)
    return ops.cast(y if y.spec.kind == x.spec.kind else ops.unary("rint", y), x.dtype)


def _settled(op: Call, x: Node) -> Node:
    """As a table, unless it depends on an open size."""
    table = op.statics.peek(x)
    return x if table is None else ops.constant(table)


def _repeats(op: Call, mapping: str, axis: _Axis) -> int | None:
    """How often each element is repeated, if that is all that happens to the axis."""
    if axis.is_open:  # a whole scale does the same to every element, so a short axis shows it
        if not (isinstance(axis.scale, Fraction) and axis.scale.denominator == 1):
            return None
        if (mapping == "align_corners" and axis.scale != 1) or mapping == "tf_crop_and_resize":
            return None
        axis = replace(axis, old=3, new=3 * axis.scale.numerator)
    places, elements = _places(mapping, axis), np.arange(axis.old)
    if np.array_equal(op.static(places, "places"), elements):
        return 1
    if op["mode"] != "nearest" or mapping == "tf_crop_and_resize":
        return None
    chosen, repeats = op.static(_nearest(op, axis, places), "places"), axis.new // axis.old
    return repeats if np.array_equal(chosen, np.repeat(elements, repeats)) else None


def _meant(value: float, dtype: DType) -> Fraction:
    """The simple fraction that was rounded to this float, such as 1/7 or 3/5, if there is one."""
    simple = Fraction(value).limit_denominator(10_000)
    return simple if dtype.type(float(simple)) == value else Fraction(value)


def _axes(
    op: Call, x: Node, roi: Node | None, scales: Node | None, sizes: Node | None
) -> list[_Axis]:
    indices = [ops.normalize_axis(axis, x.ndim) for axis in op.get("axes", range(x.ndim))]
    old, in_float32 = [x.shape[index] for index in indices], False
    factors: Sequence[Fraction | Node | None]
    if sizes is not None:
        new = op.sizes(sizes, "sizes")
        factors = [_ratio(a, b) for a, b in zip(old, new, strict=True)]
        policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            ratios = [Fraction(index(b), index(a)) if a else Fraction(1) for a, b in zip(old, new)]
            factors = [common := min(ratios) if policy == "not_larger" else max(ratios)] * len(old)
            new = [math.floor(size * common + _HALF) for size in old]
    elif scales is not None:
        symmetric = op.get("coordinate_transformation_mode") == "half_pixel_symmetric"
        in_float32 = op["mode"] == "nearest" and scales.dtype == FLOAT32 and not symmetric
        given = op.statics.elements(scales).tolist()
        if any(is_number(b) and b <= 0 for b in given):
            raise GraphError(f"scales must be above 0, not {given}")
        known = [b if is_number(b) else pick(scales, 0, i) for i, b in enumerate(given)]
        new = [_scaled(op, *each, scales.dtype) for each in zip(indices, old, known, strict=True)]
        exact = Fraction if in_float32 else partial(_meant, dtype=scales.dtype)
        factors = [b if isinstance(b, Node) else exact(b) for b in known]
    else:
        raise GraphError("Resize needs either scales or sizes")
    region = [Fraction(0)] * len(old) + [Fraction(1)] * len(old)
    if roi is not None:
        region = [_meant(bound, roi.dtype) for bound in op.static(roi, "roi").tolist()]
    columns = zip(indices, old, new, factors, region[: len(old)], region[len(old) :], strict=True)
    return [_Axis(in_float32, *column) for column in columns]


def _ratio(old: int, new: int) -> Fraction | None:
    if not (is_open(old) or is_open(new)):
        return Fraction(new, old) if old else Fraction(1)
    times, rest = divide(new, old or 1)
    return Fraction(times) if rest == 0 and not is_open(times) and times else None


def _scaled(op: Call, axis: int, old: int, scale: float | Node, dtype: DType) -> int:
    """The product is rounded to the scales' dtype, and then down."""
    if isinstance(scale, Node):
        return op.size(
            ops.cast(scale * old, INT64), axis, max(_MOST_GROWTH * largest(old), DEFAULT_BOUND)
        )
    if not is_open(old):
        return int(dtype.type(old * scale))
    if float(scale).is_integer():
        return old * int(scale)
    [term] = op.terms(ops.constant(old, dtype) * scale, "scales")
    return op.size(term, axis, math.ceil(largest(old) * scale))


def _open_places(mapping: str, axis: _Axis) -> Node:
    if mapping == "tf_crop_and_resize":
        raise OpenSizeError(f"to crop, it needs the numbers of {axis.old} and {axis.new}")
    i = ops.cast(ops.iota([axis.new], 0), FLOAT64)
    old, new = (ops.constant(size, FLOAT64) for size in (axis.old, axis.new))
    if mapping == "align_corners":
        return i * (old - 1) / ops.binary("max", new - 1, 1)
    above, below = new, old
    if isinstance(axis.scale, Fraction):
        above, below = (ops.constant(float(n), FLOAT64) for n in axis.scale.as_integer_ratio())
    elif axis.scale is not None:
        above, below = ops.cast(axis.scale, FLOAT64), ops.constant(1, FLOAT64)
    distance = (i if mapping == "asymmetric" else i + 0.5) * below
    if mapping == "half_pixel_symmetric":
        distance += (old * above - new * below) / 2
    shift = 0 if mapping in ("asymmetric", "tf_half_pixel_for_nn") else 0.5
    if axis.in_float32:
        places = ops.cast(ops.cast(distance / above, FLOAT32), FLOAT64) - shift
    else:
        places = (distance - shift * above) / above
    return ops.select(ops.compare("gt", new, 1), places, 0) if "pytorch" in mapping else places


def _places(mapping: str, axis: _Axis) -> Node:
    """Where in the input each element of the output lies. Wholes and halves come out exact."""
    assert isinstance(axis.scale, Fraction)
    i: Array = np.arange(axis.new).astype(object)
    last = axis.old - 1
    if axis.new <= 1 and mapping in ("pytorch_half_pixel", "align_corners"):
        return ops.constant(np.zeros(axis.new))
    if mapping in ("align_corners", "tf_crop_and_resize"):
        share: Array = i / Fraction(axis.new - 1) if axis.new > 1 else i + _HALF
        return ops.constant((axis.start + share * (axis.end - axis.start)) * last, FLOAT64)
    places: Array = (i if mapping == "asymmetric" else i + _HALF) / axis.scale
    if axis.in_float32:  # taken exactly, a scale of float32(0.2) would step by 4.9999999
        places = np.array([Fraction(x) for x in places.astype(FLOAT32).tolist()], object)
    if mapping == "half_pixel_symmetric" and axis.new:
        places += (axis.old - axis.new / axis.scale) / 2
    shift = 0 if mapping in ("asymmetric", "tf_half_pixel_for_nn") else _HALF
    return ops.constant(places - shift, FLOAT64)


def _shrinks(axis: _Axis) -> Fraction:
    """The scale, or 1 if it is more."""
    if isinstance(axis.scale, Fraction):
        return min(axis.scale, Fraction(1))
    if axis.scale is None and always(axis.new - axis.old):
        return Fraction(1)
    raise OpenSizeError(f"it needs to know by how much {axis.old} shrinks to {axis.new}")


def _nearest(op: Call, axis: _Axis, places: Node) -> Node:
    slack = 1e-6 if axis.in_float32 else 0  # what ONNX Runtime takes for a tie
    rounded = {
        "floor": ops.unary("floor", places),
        "ceil": ops.unary("ceil", places),
        "round_prefer_floor": ops.unary("ceil", places - 0.5 - slack),
        "round_prefer_ceil": ops.unary("floor", places + 0.5 + slack),
    }
    if op.version >= 11:
        chosen = rounded[op.choice("nearest_mode", *rounded)]
    elif isinstance(axis.scale, Node):
        chosen = ops.select(ops.compare("lt", axis.scale, 1), rounded["ceil"], rounded["floor"])
    else:
        chosen = rounded["ceil" if _shrinks(axis) < 1 else "floor"]
    return _clamped(chosen, axis)


def _clamped(place: Node, axis: _Axis) -> Node:
    return clip(ops.cast(place, INT64), 0, axis.old - 1)


def _weight(op: Call, distance: Node) -> Node:
    if not op["mode"].endswith("cubic"):
        return ops.binary("max", 1 - distance, 0)
    a = op["cubic_coeff_a"]
    near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    beyond = ops.select(ops.compare("lt", distance, 2), far, 0)
    return ops.select(ops.compare("le", distance, 1), near, beyond)


def _mix(op: Call, x: Node, axis: _Axis, places: Node) -> Node:
    """The weighted sum of the elements around each place."""
    shrink = _shrinks(axis) if op.get("antialias") else Fraction(1)
    reach = math.ceil((2 if op["mode"].endswith("cubic") else 1) / shrink)
    taps = [ops.unary("floor", places) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_weight(op, ops.unary("abs", tap - places) * float(shrink)) for tap in taps]
    if op.get("exclude_outside"):
        inside = (ops.compare("ge", tap, 0) & ops.compare("lt", tap, axis.old) for tap in taps)
        weights = [weight * ops.cast(kept, FLOAT64) for weight, kept in zip(weights, inside)]
    total = sum(weights[1:], weights[0])
    divisor = ops.select(ops.compare("eq", total, 0), 1, total)
    first, *rest = (
        ops.take(x, _settled(op, _clamped(tap, axis)), axis.index)
        * along(_settled(op, ops.cast(weight / divisor, x.dtype)), axis.index, x.ndim)
        for tap, weight in zip(taps, weights)
    )
    return sum(rest, first)
