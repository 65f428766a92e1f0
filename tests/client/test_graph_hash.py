import os
import subprocess
import sys

import numpy as np
import pytest

from fusery.graph import Graph, Spec, ops, origin
from fusery.graph import primitives as p


def make_input(name, shape=(2, 3), dtype="float32", weight=False):
    return p.Input(name, Spec(shape, dtype), weight)()


def test_names_origins_and_weight_values_stay_out():
    def build(first, second, where, value):
        with origin(where):
            x, w = make_input(first), make_input(second, weight=True)
            weights = {second: np.full((2, 3), value, np.float32)}
            return Graph([x * w], weights=weights, output_names=[where])

    assert build("x", "w", "a.py:1", 1).hash == build("w", "x", "b.py:2", 2).hash


def test_the_order_of_construction_and_of_arguments_stays_out():
    a, b = make_input("a"), make_input("b")
    left, right = ops.unary("sin", a), ops.unary("cos", b)
    d, c = make_input("d"), make_input("c")
    other_right, other_left = ops.unary("cos", d), ops.unary("sin", c)
    first, second = Graph([left - right]), Graph([other_left - other_right])
    assert first.hash == second.hash
    assert [(port.name, port.slot) for port in first.binding.inputs] == [("a", 0), ("b", 1)]
    assert [(port.name, port.slot) for port in second.binding.inputs] == [("d", 1), ("c", 0)]


def test_sharing_and_unread_inputs_stay_out():
    x = make_input("x")
    sine = ops.unary("sin", x)
    with_unread = Graph([sine + ops.unary("sin", x)], [make_input("unread"), x])
    assert with_unread.hash == Graph([sine + sine]).hash
    assert with_unread.binding.inputs[0].slot is None


def test_everything_that_changes_the_computation_goes_in():
    x, y = make_input("x"), make_input("y")
    watched, one = p.Watch()(x), ops.full_like(x, 1)
    graphs = [
        Graph([x + y]),
        Graph([x + x]),
        Graph([x - y]),
        Graph([x + y, x]),
        Graph([x + y, y]),
        Graph([x, x + y]),
        Graph([x + y], donated={0: x}),
        Graph([x + y], donated={0: y}),
        Graph([x + make_input("y", weight=True)]),
        Graph([x + 0.0]),
        Graph([x + -0.0]),
        Graph([make_input("x", (3, 2)) + 0.0]),
        Graph([make_input("x", dtype="int32") + 0]),
        Graph([ops.flip(x, [0])]),
        Graph([ops.flip(x, [1])]),
        Graph([p.Gradient()(watched, watched * watched, one)]),
        Graph([p.Gradient()(watched, watched * p.Watch()(x), one)]),
    ]
    assert len({graph.hash for graph in graphs}) == len(graphs)


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_finds_the_same_hash(hash_seed):
    x, y = make_input("x"), make_input("y")
    graph = Graph([ops.reduce("max", x * y + 2, [1])], donated={})
    script = "import sys, fusery; print(fusery.Graph.from_json(sys.argv[1]).hash)"
    command = [sys.executable, "-c", script, graph.to_json()]
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    assert subprocess.check_output(command, env=environment, text=True).strip() == graph.hash


def test_nothing_recurses_over_a_long_chain():
    y = make_input("x")
    for _ in range(3 * sys.getrecursionlimit()):
        y = -y
    graph = Graph([y])
    assert Graph.from_json(graph.to_json()).hash == graph.hash
    assert len(str(graph).splitlines()) == len(graph.nodes) + 1
