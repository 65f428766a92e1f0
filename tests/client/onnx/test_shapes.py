"""One build of a model at several shapes."""

import numpy as np
import pytest

import fusery as fy
from fusery.errors import ArgumentError, PaddingWarning
from tests.onnx_models import assert_close, onnx_runtime, parse

TABLE = np.random.default_rng(0).standard_normal((10, 8), np.float32)
ENCODER = """g (int64[batch, length] ids, float[batch, length, 1] mask) => (tokens, pooled) {
    embedded = Gather(table, ids)  tokens = MatMul(embedded, w)
    masked = Mul(tokens, mask)  pooled = ReduceSum <keepdims = 0> (masked, axis) }"""
MODEL = parse(ENCODER, table=TABLE, w=TABLE[:8], axis=[1])
PAD = {"ids": 0, "mask": 0}


def inputs(batch, length):
    ids = np.random.default_rng(length).integers(1, 10, (batch, length))
    return {"ids": ids, "mask": np.ones((batch, length, 1), np.float32)}


@pytest.fixture(scope="module")
def build():
    return fy.Client().compile(fy.from_onnx(MODEL, {"batch": [1, 4], "length": [4, 8]}))


def test_each_combination_is_built_and_picked_by_shape(build):
    run = build.load()
    for batch, length in [(1, 4), (1, 8), (4, 4), (4, 8)]:
        feeds = inputs(batch, length)
        assert_close(run(**feeds), onnx_runtime(MODEL, feeds))
        assert_close(run(*feeds.values()), onnx_runtime(MODEL, feeds))


def test_the_shapes_share_one_copy_of_the_weights(build):
    first, *rest = build.variants
    assert all(each.weights["table"] is first.weights["table"] for each in rest)
    programs = build.load().programs
    assert len({program.prepared.ctypes.data for program in programs if program.prepared.size}) <= 1


def test_new_weights_reach_every_shape(build):
    run = build.load(weights={"w": 2 * TABLE[:8]})
    for feeds in (inputs(1, 4), inputs(4, 8)):
        assert_close(run(**feeds), [2 * y for y in onnx_runtime(MODEL, feeds)])


def test_a_shape_that_was_not_built_lists_those_that_were(build):
    with pytest.raises(ArgumentError, match=r"no shape was built for ids \(2, 5\)") as caught:
        build.load()(**inputs(2, 5))
    assert all(f"ids {shape}" in str(caught.value) for shape in [(1, 4), (1, 8), (4, 4), (4, 8)])


def test_padding_goes_up_to_the_next_shape_and_trims_the_outputs(build):
    run = build.load(pad=PAD)
    for batch, length in [(1, 1), (1, 5), (2, 4), (3, 7), (4, 8)]:
        feeds = inputs(batch, length)
        assert_close(run(**feeds), onnx_runtime(MODEL, feeds))
    with pytest.warns(PaddingWarning, match="padding changes output"):
        unmasked = build.load(pad={"ids": 3, "mask": 1})
    pooled = unmasked(**inputs(1, 3))[1]
    padded = {"ids": np.append(inputs(1, 3)["ids"], [[3]], 1), "mask": inputs(1, 4)["mask"]}
    assert_close([pooled], onnx_runtime(MODEL, padded)[1:])


def test_what_cannot_be_padded_is_refused(build):
    run = build.load(pad=PAD)
    for feeds in (inputs(1, 9), {**inputs(1, 3), "mask": inputs(1, 2)["mask"]}):
        with pytest.raises(ArgumentError, match="no shape was built"):
            run(**feeds)
    with pytest.raises(ArgumentError, match="'mask' needs padding"):
        build.load(pad={"ids": 0})(**inputs(1, 3))
    with pytest.raises(ArgumentError, match="cannot pad with"):
        build.load(pad={"idz": 0})
    with pytest.raises(ArgumentError, match="must be one int64"):
        build.load(pad={"ids": 0.5})


def test_an_output_that_cannot_be_trimmed_is_refused_at_load():
    model = parse("g (float[n] x) => (y) { y = Concat <axis = 0> (x, x) }")
    with pytest.raises(ArgumentError, match="'y' cannot be trimmed"):
        fy.Client().compile(fy.from_onnx(model, {"n": [2, 4]})).load(pad={"x": 0})


def test_padding_through_dynamic_quantisation_warns():
    model = parse(
        """g (float[n] x) => (y) {
            e = Exp (x)
            q, scale, zero = DynamicQuantizeLinear (e)
            y = DequantizeLinear (q, scale, zero)
        }"""
    )
    with pytest.warns(PaddingWarning, match=r"output 'y'.*'x' is padded from f32\[4\].*fy.Dim"):
        fy.Client().compile(fy.from_onnx(model, {"n": [4, 8]})).load(pad={"x": 0})
