"""Loops and branches with inputs left out, no trips, and conditions that come too late."""

import numpy as np
import pytest

import fusery as fy
from fusery.errors import UnsupportedError
from fusery.graph.interpreter import interpret
from tests.onnx_models import assert_close, onnx_runtime, parse

X = np.arange(3, dtype=np.float32)
BELOW_TWO = "two = Constant <value_int = 2> ()  more = Less(i, two)"
BY_DATA = "top = ReduceMax <keepdims = 0> (v)  more = Less(top, top)"


def loop(inputs, more=BELOW_TWO, shape="", **initializers):
    text = f"""g (float[3] x) => (last, every, counted) {{
        last, every, counted = Loop ({inputs}, x)
            <body = b (int64{shape} i, bool{shape} on, float[3] v)
            => (bool{shape} more, float[3] next, float[3] out, int64{shape} n) {{
            {more}  next = Add(v, x)  out = Neg(next)  n = Identity(i) }}> }}"""
    return parse(text, **initializers)


def trips(model):
    ours = interpret(fy.from_onnx(model), X)
    assert_close(ours, onnx_runtime(model, {"x": X}))
    return len(ours[1])


@pytest.mark.parametrize(
    ("inputs", "initializers", "expected"),
    [
        ('count, ""', {"count": 9}, 3),
        ('count, ""', {"count": 2}, 2),
        ('count, ""', {"count": 0}, 0),
        ('count, ""', {"count": -1}, 0),
        ('count, ""', {"count": np.iinfo(np.int64).max}, 3),
        ('"", ""', {}, 3),
        ('"", go', {"go": True}, 3),
        ('"", go', {"go": False}, 0),
        ("count, go", {"count": [9], "go": True}, 3),
    ],
)
def test_a_loop_stops_when_its_body_says_so(inputs, initializers, expected):
    assert trips(loop(inputs, **initializers)) == expected


def test_a_body_may_hand_on_a_condition_that_was_left_out():
    assert trips(loop('count, ""', "more = Identity(on)", count=4)) == 4


def test_the_counter_has_the_shape_that_the_body_declares():
    assert trips(loop("count, go", shape="[1]", count=9, go=[True])) == 3


@pytest.mark.parametrize("inputs", ['count, ""', "count, go"])
def test_a_condition_that_depends_on_an_input_is_refused(inputs):
    with pytest.raises(UnsupportedError, match="its condition must be known at import"):
        fy.from_onnx(loop(inputs, BY_DATA, count=4, go=True))


def test_a_scan_over_nothing_gives_its_start():
    text = """g (float[3] x) => (last, every) {
        last, every = Scan (x, steps) <num_scan_inputs = 1, scan_output_axes = [1],
            body = b (float[3] s, float[3] v) => (float[3] t, float[3] u) {
            t = Add(s, v)  u = Neg(t) }> }"""
    last, every = interpret(fy.from_onnx(parse(text, steps=np.zeros((0, 3), "f"))), X)
    assert (last.tolist(), every.shape) == (X.tolist(), (3, 0))


def test_a_branch_may_list_its_initializers_among_its_inputs():
    text = """g (float[3] x) => (y) { y = If (yes) <
        then_branch = a (float[3] w = {1, 2, 3}) => (float[3] p) { p = Mul(x, w) },
        else_branch = b () => (float[3] q) { q = Neg(x) }> }"""
    assert interpret(fy.from_onnx(parse(text, yes=True)), X)[0].tolist() == [0, 2, 6]
