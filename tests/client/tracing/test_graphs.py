"""fy.trace and fy.parameter."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusery as fy
from fusery.graph.interpreter import interpret

X = np.array([1, 2, 3], "f4")


def model(w):
    layers = {"dense": [w]}
    return lambda x: np.maximum(x * layers["dense"][0], 0) + np.array([1, 2, 4], "f4")


def test_captured_arrays_are_weights_and_stay_out_of_the_graph():
    w = np.full(3, 1234.5, "f4")
    graph = fy.trace(model(w), fy.Spec(3))
    assert list(graph.weights) == ["layers.dense.0"] and graph.weights["layers.dense.0"] is w
    assert graph.hash == fy.trace(model(X), X).hash
    build = fy.Client().compile(graph)
    assert_array_equal(build.load()(x=X), model(w)(X))
    assert_array_equal(build.load(weights={"layers.dense.0": X})(X), model(X)(X))


def test_arguments_keep_their_names_order_and_nesting():
    def f(params, mode, unused, rate, n):
        return {"y": getattr(np, mode)(params["b"], params["a"][0]) * rate * np.ones(n, "f4")}

    graph = fy.trace(f, {"b": X, "a": [X]}, "subtract", X, 0.5, 3, static_argnums=4)
    names = [port.name for port in graph.binding.inputs]
    assert names == ["params.b", "params.a.0", "unused", "rate"]
    run = fy.Client().compile(fy.Graph.from_json(graph.to_json())).load()
    assert_array_equal(run({"a": [X], "b": 3 * X}, X, 2.0)["y"], 4 * X)


def test_the_arrays_of_an_object_are_weights():
    class Scale:
        def __init__(self):
            self.w = X

        def apply(self, x):
            return self.w * x

    assert list(fy.trace(Scale().apply, X).weights) == ["w"]
    assert list(fy.trace(Scale.apply, Scale(), X).weights) == ["self.w"]


def test_node_by_node():
    x, w = fy.parameter("x", (3,), "float32"), fy.parameter("w", 3, value=[1, 0, -1])
    graph = fy.Graph([(x * w * X).sum(), fy.jit(model(X))(x)])
    total, y = interpret(graph, X)
    assert total == -8
    assert_array_equal(y, model(X)(X))
    assert_array_equal(graph.weights["w"], [1, 0, -1])
    with pytest.raises(fy.FuseryError, match="depends on the input 'x'"):
        (x + 1).numpy()
    with pytest.raises(fy.FuseryError, match="has shape"):
        fy.parameter("w", 2, value=X)


def test_a_long_chain_takes_a_fixed_number_of_calls_for_each_step():
    def chain(x, steps):
        view = x = x + 0
        for _ in range(steps):
            view = view[::-1]
        view[0] = 1
        for _ in range(steps):
            x = np.sin(x)
        return x

    def calls(steps):
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            fy.trace(chain, X, steps, static_argnums=1)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2 * sys.getrecursionlimit()) < 10.5 * calls(sys.getrecursionlimit() // 5)
