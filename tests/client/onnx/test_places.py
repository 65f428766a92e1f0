"""Indices and sizes that floats would get wrong, against exact arithmetic and ONNX Runtime."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

import fusery as fy
from fusery.graph.interpreter import interpret
from tests.onnx_models import assert_as_onnx_runtime, floats, one_node

HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}
PLACES = {
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF if new > 1 else 0,
    "tf_half_pixel_for_nn": lambda i, old, new: (i + HALF) * old / new,
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
}


def ours(operator, opset, operands, **attributes):
    return interpret(fy.from_onnx(one_node(operator, opset, operands, **attributes)[0]))[0]


def elements(old, mapping, rounding, *, roi=None, scales=None, sizes=None):
    how = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    return ours("Resize", 19, [np.arange(old, dtype="f"), roi, scales, sizes], **how).tolist()


@pytest.mark.parametrize("how", [{"sizes": [6]}, {"scales": floats(0.3)}])
def test_a_tie_falls_as_its_mode_says(how):
    assert elements(20, "half_pixel", "round_prefer_ceil", **how) == [1, 5, 8, 11, 15, 18]


@pytest.mark.parametrize(("mapping", "rounding"), list(product(PLACES, ROUNDINGS)))
def test_resizing_to_a_size_is_exact(mapping, rounding):
    for old, new in product([1, 10, 20, 28], [0, 1, 2, 4, 6, 8, 12, 14, 26, 38]):
        exact = [ROUNDINGS[rounding](PLACES[mapping](i, old, new)) for i in range(new)]
        clipped = np.clip(exact, 0, old - 1).tolist()
        assert elements(old, mapping, rounding, sizes=[new]) == clipped, (old, new)


@pytest.mark.parametrize("mapping", ["asymmetric", "half_pixel", "align_corners"])
def test_resizing_by_a_scale_picks_what_onnx_runtime_does(mapping):
    for rounding, old, scale in product(ROUNDINGS, [10, 28], [1 / 7, 0.2, 0.3, 0.6, 0.7, 1.4, 2.6]):
        how = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
        assert_as_onnx_runtime("Resize", 19, [(old,), None, floats(scale)], **how)


def test_a_symmetric_resize_takes_its_scale_for_the_fraction_that_was_meant():
    assert elements(10, "half_pixel_symmetric", "floor", scales=floats(0.6)) == [0, 2, 3, 5, 7, 8]


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
def test_a_crop_starts_and_ends_on_its_elements(rounding):
    for start, end in [(2, 10), (1, 7), (3, 9)]:
        how = {"roi": floats(start / 10, end / 10), "sizes": [end - start + 1]}
        assert elements(11, "tf_crop_and_resize", rounding, **how) == [*range(start, end + 1)]


def test_a_kept_aspect_ratio_rounds_halves_up():
    for policy, (height, width), size in product(
        [("not_larger", min), ("not_smaller", max)], [(10, 15), (14, 21), (22, 11)], [15, 21, 61]
    ):
        scale = policy[1](Fraction(size, height), Fraction(size, width))
        operands = [np.zeros((height, width), "f"), None, None, [size, size]]
        y = ours("Resize", 19, operands, keep_aspect_ratio_policy=policy[0])
        assert y.shape == tuple(math.floor(n * scale + HALF) for n in (height, width))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets_scale_as_onnx_runtime_does(mode):
    for old, scale in product([10, 28], [0.2, 0.6, 0.7, 1.2, 1.4, 2.6]):
        operands = [(1, 1, 2, old), floats(1, 1, 1, scale)]
        assert_as_onnx_runtime("Resize", 10, operands, mode=mode)
        if scale > 1:
            assert_as_onnx_runtime("Upsample", 9, operands, mode=mode)


def test_a_range_of_floats_is_as_long_as_in_onnx_runtime():
    for start, count, step in product([-3, 0, 1, 7], [1, 3, 6, 11], [1, 3]):
        bounds = floats(start / 10, (start + count * step) / 10, step / 10)
        assert_as_onnx_runtime("Range", 11, list(bounds))


def test_an_affine_grid_takes_any_batch_and_size():
    for batch, size, aligned in product([1, 2], [2, 7, 41], [0, 1]):
        flat, solid = [(batch, 2, 3), [batch, 1, size, 3]], [(batch, 3, 4), [batch, 1, 2, size, 3]]
        for operands in (flat, solid):
            assert_as_onnx_runtime("AffineGrid", 20, operands, align_corners=aligned)
    identity = np.eye(2, 3, dtype="f")[None]
    grid = ours("AffineGrid", 20, [identity, [1, 1, 1, 2]], align_corners=1)
    assert grid.tolist() == [[[[-1, 0], [1, 0]]]]
