"""fy.while_loop, fy.scan and fy.cond."""

import numpy as np
import pytest

import fusery as fy
from fusery.graph.control import Loop
from fusery.graph.interpreter import interpret
from tests.numpy_checks import assert_same, interpreted

X = np.arange(6.0).reshape(3, 2)


def test_while_loop_carries_a_nest_and_reads_a_closure():
    def run(x, limit):
        def body(state):
            state["x"][0] += 1  # in its own copy
            return {"steps": [state["steps"][0] + 1], "x": state["x"] * x[1]}

        return fy.while_loop(lambda s: s["x"].sum() < limit, body, {"x": x[0], "steps": [0]}), x

    assert_same(interpreted(run, X, 20.0), ({"x": np.array([14.0, 27]), "steps": [3]}, X))
    assert_same(interpreted(run, X, 0.0), ({"x": X[0], "steps": [0]}, X))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_scan_stacks_its_results(length, reverse):
    def run(x):
        step = lambda total, row: (total + row["x"][0], (total, None, row["x"] * 2))  # noqa: E731
        return fy.scan(step, 0, {"x": x}, reverse=reverse)

    x = X[:length]
    order = slice(None, None, -1 if reverse else 1)
    before = (np.cumsum(x[order, 0]) - x[order, 0])[order]
    assert_same(interpreted(run, x), (x[:, 0].sum(), (before, None, x * 2)))


def test_scan_takes_a_length_or_an_open_axis_and_is_never_unrolled():
    doubling = fy.trace(lambda x, n: fy.scan(lambda c, _: (c * 2, c), x, length=n)[1], 1.0, 2)
    assert interpret(doubling, 1.0, 4)[0].tolist() == [1, 2, 4, 8]
    sums = fy.trace(
        lambda x: fy.scan(lambda c, row: (c + row,) * 2, np.zeros(2), x, reverse=True)[1],
        fy.Spec((fy.Dim("n", 3), 2), "float64"),
    )
    assert interpret(sums, X[:2])[0].tolist() == [[2, 4], [2, 3]]
    assert sum(isinstance(node.op, Loop) for node in sums.nodes) == 1


def test_cond_runs_only_the_function_that_is_chosen():
    graph = fy.trace(lambda x, i: fy.cond(i < 3, lambda y: y[i], lambda y: -y[0], x), X, 0)
    assert [interpret(graph, X, i)[0].tolist() for i in (2, 9)] == [[4, 5], [0, -1]]


def test_outside_a_trace_they_compile_once(traces):
    for limit in (10, 100):
        assert (
            fy.while_loop(lambda s: s[0] < s[1], lambda s: (s[0] * 3, s[1]), (1, limit))[0] > limit
        )
    assert len(traces) == 1
    assert fy.scan(lambda c, x: (c + x, c), 0.0, X[:, 1])[1].tolist() == [0, 1, 4]
    assert [fy.cond(flag, np.negative, np.square, 3.0) for flag in (True, False)] == [-3, 9]


@pytest.mark.slow
def test_gradients():
    def loss(w, x):
        _, ys = fy.scan(lambda c, row: (c * w + row[0], c), 1.0, x)
        return fy.cond(w > 0, np.sum, np.max, ys) + fy.while_loop(
            lambda v: v < 9, lambda v: v * w, w
        )

    assert fy.grad(loss)(2.0, X) == pytest.approx(1 + 2 * 2 + 4 * 2**3)


@pytest.mark.parametrize(
    ("pattern", "function"),
    [
        ("one bool.*any", lambda x: fy.cond(x > 0, abs, abs, x)),
        (r"result is f64\[3,2\].*f64\[2\]", lambda x: fy.cond(x[0, 0], abs, lambda y: y[0], x)),
        (r"state is f64\[3,2\]", lambda x: fy.while_loop(np.any, lambda y: y[1:], x)),
        ("a pair", lambda x: fy.scan(lambda c, row: c, 0, x)),
        ("lengths 3, 2", lambda x: fy.scan(lambda c, row: (c, c), 0, (x, x.T))),
        ("length=", lambda x: fy.scan(lambda c, row: (c, c), x)),
        ("y of scan changes", lambda x: fy.scan(lambda c, row: (c, row[row > 0]), 0, x)),
    ],
)
def test_bad_use(pattern, function):
    with pytest.raises(fy.FuseryError, match=f"(?s){pattern}") as caught:
        fy.trace(function, X)
    assert caught.value.where.endswith(f"functions.py:{function.__code__.co_firstlineno}")
