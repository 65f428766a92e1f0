"""Loops and branches with inputs left out, no trips, and conditions that only a call knows."""

import numpy as np
import pytest

import fusery as fy
from fusery import trees
from fusery.errors import SizeError, UnsupportedError
from fusery.graph.interpreter import interpret
from fusery.sizes import largest
from tests.compiling import program_of
from tests.onnx_models import assert_close, onnx_runtime, parse

X = np.arange(3, dtype=np.float32)
BELOW_TWO = "two = Constant <value_int = 2> ()  more = Less(i, two)"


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


def interpreted(graph):
    return lambda **feeds: interpret(graph, **feeds)


def compiled(graph):
    program = program_of(graph)
    return lambda **feeds: trees.flatten(program(**feeds))[0]


@pytest.fixture(params=[interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
def check(request):
    """Import once, and compare each call with ONNX Runtime's."""

    def check(model, *calls, dims=None):
        graph = fy.from_onnx(model, dims)
        assert {"loop", "cond"} & {node.op.tag for node in graph.nodes}
        run = request.param(fy.Graph.from_json(graph.to_json()).replace(weights=graph.weights))
        for call in calls:
            feeds = {name: np.asarray(value) for name, value in call.items()}
            assert_close(run(**feeds), onnx_runtime(model, feeds))
        return run

    return check


def rows(count, *shape):
    return np.cos(np.arange(count * np.prod(shape or 3), dtype="f")).reshape(count, *shape or [3])


BELOW_TEN = "top = ReduceMax <keepdims = 0> (next)  ten = Constant <value_float = 10.0> ()"
BELOW_TEN += "  more = Less(top, ten)"


@pytest.mark.parametrize(
    ("inputs", "more"),
    [(inputs, BELOW_TEN) for inputs in ("m, go", 'four, ""', 'length, ""')]
    + [(inputs, "more = Identity(on)") for inputs in ("m, go", 'm, ""', 'length, ""')],
)
def test_a_call_decides_how_often_a_loop_runs(check, inputs, more):
    text = f"""g (float[n] x, int64 m, bool go) => (last, every) {{
        shape = Shape(x)  length = Squeeze(shape)
        last, every = Loop ({inputs}, x) <body = b (int64 i, bool on, float[n] v)
            => (bool more, float[n] next, float[n] out) {{
            next = Add(v, x)  f = Cast <to = 1> (i)  out = Mul(v, f)  {more} }}> }}"""
    calls = [(X, 9), (X * 9, 9), (X[:2], 2)]
    check(parse(text, four=4), *({"x": x, "m": m, "go": True} for x, m in calls))


def test_a_while_loop_needs_no_count_and_may_not_start(check):
    text = f"""g (float[3] x, bool go) => (last, every) {{
        last, every = Loop ("", go, x) <body = b (int64 i, bool on, float[3] v)
            => (bool more, float[3] next, float[3] out) {{
            next = Add(v, x)  out = Neg(v)  {BELOW_TEN} }}> }}"""
    calls = ({"x": x, "go": go} for x, go in [(X, True), (X / 4, True), (X, False)])
    run = check(parse(text), *calls, dims={"every.0": fy.Dim("trips", 30)})
    with pytest.raises(SizeError, match="every_0 is 39"):
        run(x=X / 8, go=np.array(True))


def test_a_long_loop_is_not_unrolled():
    graph = fy.from_onnx(loop('count, ""', "more = Identity(on)", count=10**6))
    assert len(graph.nodes) < 30 and graph.outputs[1].shape == (10**6, 3)


GROWING = """g (float[n, 3] x, int64 m) => (last) {
    last = Loop (m, "", x) <body = b (int64 i, bool on, float[?, 3] v)
        => (bool more, float[?, 3] next) {
        more = Identity(on)  axes = Constant <value_ints = [0]> ()  total = ReduceSum(v, axes)
        next = Concat <axis = 0> (v, total) }> }"""


def test_a_state_may_grow_up_to_a_bound(check):
    calls = ({"x": rows(n), "m": m} for n, m in [(2, 3), (1, 0), (4, 4)])
    run = check(parse(GROWING), *calls, dims={"n": fy.Dim("n", 4), "last.0": 8})
    with pytest.raises(SizeError, match=r'node "last": last\.0 grows beyond 8'):
        run(x=rows(4), m=np.array(5))


def test_a_state_that_every_step_gives_one_shape_needs_no_room_to_grow(check):
    text = """g (float[a, b, c] x, float[i, j, k] y, int64 m) => (last) {
        last = Loop (m, "", x) <body = b (int64 n, bool on, float[?, ?, ?] v)
            => (bool more, float[?, ?, ?] next) {
            more = Identity(on)  top = ReduceMax(v)  next = Add(y, top) }> }"""
    model, dims = parse(text), {name: fy.Dim(name, 5) for name in "abcijk"}
    assert max(largest(x.spec.size) for x in fy.from_onnx(model, dims).nodes) == 5**3
    calls = ({"x": rows(2, 5, 1), "y": rows(3, 4, 2), "m": m} for m in (0, 1, 3))
    check(model, *calls, dims=dims)


def branches(yes, no):
    return parse(f"""g (float[n] x, int64 i, bool[1] c) => (y) {{ y = If (c) <
        then_branch = a () => (p) {{ {yes} }}, else_branch = b () => (q) {{ {no} }}> }}""")


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ("v = Gather(x, i)  p = Mul(x, v)", "q = Neg(x)"),
        ("p = Concat <axis = 0> (x, x)", "q = Neg(x)"),
        (
            "k = Cast <to = 9> (x)  p = Compress(x, k)",
            "q = Constant <value_floats = [1.0, 2.0]> ()",
        ),
    ],
)
def test_a_call_decides_which_branch_runs(check, yes, no):
    calls = [{"x": X, "i": 2, "c": [True]}, {"x": X[:2], "i": 7, "c": [False]}]
    check(branches(yes, no), *calls, dims={"n": fy.Dim("n", 5)})


@pytest.mark.parametrize(
    ("yes", "words"),
    [
        ("p = ReduceSum <keepdims = 0> (x)", r"may be f32\[\] or f32\[n\], so its condition must"),
        ("p = SequenceConstruct(x)", "a sequence or an optional, so its condition must be known"),
    ],
)
def test_branches_that_have_no_common_type_are_refused(yes, words):
    with pytest.raises(UnsupportedError, match=words):
        fy.from_onnx(branches(yes, "q = Neg(x)"))


def test_an_axis_cannot_depend_on_the_counter():
    model = parse(GROWING.replace("ReduceSum(v, axes)", "CumSum(v, i)"))
    with pytest.raises(UnsupportedError, match="depends on a loop's counter or state"):
        fy.from_onnx(model)


def test_a_scan_over_an_open_axis(check):
    text = """g (float[3] x, float[3, n] a, float[k, 3] b) => (last, every) {
        last, every = Scan (x, a, b) <num_scan_inputs = 2, scan_input_axes = [1, 0],
            scan_input_directions = [0, 1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[3] s, float[3] v, float[3] w) => (float[3] t, float[3] u) {
            p = Mul(s, v)  t = Add(p, w)  u = Neg(t) }> }"""
    check(parse(text), *({"x": X, "a": rows(3, n), "b": rows(n)} for n in (1, 6)))


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_over_an_open_length(check, operator, gates):
    text = f"""g (float[t, b, 3] x, int32[b] lengths, float[2, b, 5] h) => (y, last) {{
        y, last = {operator} <hidden_size = 5, direction = "bidirectional">
            (x, w, r, bias, lengths, h) }}"""
    weights = {"w": rows(2, gates * 5, 3), "r": rows(2, gates * 5, 5), "bias": rows(2, gates * 10)}
    calls = [
        {"x": rows(t, len(each), 3), "lengths": np.int32(each), "h": rows(2, len(each), 5)}
        for t, each in [(1, [1]), (6, [6, 2, 4])]
    ]
    check(parse(text, **weights), *calls)
