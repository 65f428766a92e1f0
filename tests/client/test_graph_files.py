import copy
import random

import numpy as np
import pytest

from fusery.errors import FormatError, FuseryError, GraphError, ShapeError, VersionError
from fusery.graph import Graph, Spec, ops, origin
from fusery.graph import primitives as p
from fusery.trees import flatten
from tests.compiler.properties.random_graphs import random_case


def small_graph(name="x"):
    with origin("model.py:3"):
        x, w = p.Input(name, Spec((2, 2)))(), p.Input("w", Spec((2, 2)), True)()
        y = ops.matmul(x, w) + 1.5
    weights = {"w": np.full((2, 2), 12345, np.float32)}
    nesting = {"arguments": flatten(([0],))[1], "results": flatten({"y": 0})[1]}
    return Graph([y], weights=weights, donated={0: x}, output_names=["y"], **nesting)


def test_a_round_trip_keeps_all_but_the_weights():
    graph = small_graph()
    again = Graph.from_json(graph.to_json())
    assert (again.hash, again.binding, str(again)) == (graph.hash, graph.binding, str(graph))
    assert again.weights == {}
    assert "12345" not in graph.to_json()


def test_random_graphs_survive_a_round_trip():
    for seed in range(60):
        graph = random_case(seed).graph
        assert Graph.from_json(graph.to_json()).to_json() == graph.to_json()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_any_editor_reads_the_same(encoding):
    graph = small_graph()
    text = graph.to_json().replace(",", ",\r\n")
    assert Graph.from_json(text.encode(encoding)).hash == graph.hash
    assert Graph.from_json("\ufeff" + text).hash == graph.hash


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"format": "x"}', "[" * 100_000, b"\xff\x00\xfe"], ids=range(6)
)
def test_other_text_is_malformed(text):
    with pytest.raises(FormatError):
        Graph.from_json(text)


def changed(data, path, value):
    data = copy.deepcopy(data)
    parent = data
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return data


@pytest.mark.parametrize(
    ("path", "value", "error", "words"),
    [
        (["version"], 99, VersionError, "version 99"),
        (["nodes", 2, "op"], "fft", VersionError, "no primitive 'fft'"),
        (["nodes", 6, "attributes", "fn"], "gcd", VersionError, "no binary function 'gcd'"),
        (["nodes", 2, "attributes"], {"fast": True}, VersionError, "no attribute 'fast'"),
        (["nodes", 2, "operands"], [0, 6], GraphError, "no cycle"),
        (["nodes", 2, "operands"], [0, -1], GraphError, "not defined"),
        (["nodes", 2, "operands"], [0], GraphError, "cannot take 1 operands"),
        (["nodes", 1, "attributes", "spec", "shape"], [3, 2], ShapeError, "model.py:3.*2 columns"),
        (["nodes", 1, "attributes", "spec", "dtype"], "object", GraphError, "not supported"),
        (["nodes", 1, "attributes", "name"], "x", GraphError, "2 inputs are named 'x'"),
        (["nodes", 3, "attributes", "data"], "AA==", GraphError, "takes 4 bytes"),
        (["nodes", 3, "attributes", "data"], "?", FormatError, "node 3"),
        (["inputs"], [0], GraphError, "reads 'w'"),
        (["donated"], [[0, 1]], GraphError, "cannot be donated"),
        (["donated"], [[0, 2]], GraphError, "only an input"),
        (["results"], ["leaf", [["leaf", [], []]], []], FormatError, "no children"),
    ],
)
def test_a_faulty_document_gets_an_error_that_names_the_fault(path, value, error, words):
    with pytest.raises(error, match=words):
        Graph.from_data(changed(small_graph().to_data(), path, value))


def paths(data, prefix=()):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield (*prefix, key)
            yield from paths(data[key], (*prefix, key))


def test_no_change_to_a_document_escapes_as_another_kind_of_error():
    values = [None, True, -1, 0, 1, 2, 10**30, 0.5, "", "add", "\ud800", [], [0], [[]], {}]
    choices, refused = random.Random(0), 0
    for graph in [small_graph()] * 10 + [random_case(seed).graph for seed in range(20)]:
        data = graph.to_data()
        for path in choices.choices(list(paths(data)), k=40):
            try:
                read = Graph.from_data(changed(data, path, choices.choice(values)))
            except FuseryError:
                refused += 1
            else:
                assert Graph.from_json(read.to_json()).hash == read.hash
                assert str(read).encode() and read.to_dot().encode()
    assert refused > 600


def test_the_text_form():
    assert str(small_graph()).replace("  # model.py:3", "").splitlines() == [
        '%0: f32[2,2] = input "x"',
        '%1: f32[2,2] = weight "w"',
        "%2: f32[2,2] = matmul %0 %1",
        "%3: f32[] = constant 1.5",
        "%4: f32[1,1] = reshape %3",
        "%5: f32[2,2] = broadcast %4",
        "%6: f32[2,2] = add %2 %5",
        "return %6",
    ]


def test_dot_has_every_edge_and_quotes_names():
    lines = small_graph('a"\n];b\\').to_dot().splitlines()
    assert sum("->" in line for line in lines) == 7
    assert all(line.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0 for line in lines)
