import numpy as np
import pytest
from onnx import helper
from onnx.backend import base

import fusery as fy
from fusery.errors import ArgumentError, TargetError
from fusery.onnx import Backend
from tests.onnx_models import parse

X = np.arange(6, dtype=np.float32)
RESHAPE = parse("g (float[n] x, int64[2] shape) => (y) { h = Neg(x)  y = Reshape(h, shape) }")


class RecordingClient(fy.Client):
    def __init__(self):
        super().__init__()
        self.graphs = []

    def compile(self, graph):
        self.graphs.append(graph)
        return super().compile(graph)


def test_it_is_an_onnx_backend():
    assert issubclass(Backend, base.Backend)
    assert Backend.supports_device("CPU") and not Backend.supports_device("CUDA")
    with pytest.raises(TargetError):
        Backend.prepare(RESHAPE, "CUDA")
    outputs = Backend.run_model(RESHAPE, {"shape": np.array([2, 3]), "x": X})
    np.testing.assert_array_equal(outputs["y"], -X.reshape(2, 3))
    [negated] = Backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [X])
    np.testing.assert_array_equal(negated, -X)


def test_it_specialises_on_static_values_and_never_on_data():
    client = RecordingClient()
    prepared = Backend.prepare(RESHAPE, client=client)
    for x, shape in [(X, (2, 3)), (X, (3, 2)), (X + 1, (2, 3)), (X[:4], (2, 2))]:
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])[0], -x.reshape(shape))
    assert [graph.outputs[0].shape for graph in client.graphs] == [(2, 3), (3, 2), (2, 2)]
    assert [node.op.tag for node in client.graphs[0].nodes] == ["input", "unary", "reshape"]


def test_a_result_is_never_computed_at_import():
    client = RecordingClient()
    prepared = Backend.prepare(parse("g (float[6] x) => (y) { y = NonZero(x) }"), client=client)
    for x in (X, X - 2, 0 * X):
        np.testing.assert_array_equal(prepared.run([x])[0], np.nonzero(x))
    assert len(client.graphs) == 1


def test_an_input_with_an_initializer_is_optional():
    prepared = Backend.prepare(parse("g (float[6] x, float[6] b) => (y) { y = Add(x, b) }", b=X))
    np.testing.assert_array_equal(prepared.run([X])[0], 2 * X)
    np.testing.assert_array_equal(prepared.run({"x": X, "b": -X})[0], 0 * X)


@pytest.mark.parametrize(
    "inputs",
    [[X], {"x": X}, [X.astype(np.float64), np.array([2, 3])], [X, np.array([1, 2, 3])]],
)
def test_wrong_inputs_are_refused(inputs):
    with pytest.raises(ArgumentError):
        Backend.prepare(RESHAPE).run(inputs)
