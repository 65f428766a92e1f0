"""Small ONNX models for tests, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import fusery as fy
from fusery.graph.interpreter import interpret

IR_VERSION = 10


def floats(*values):
    return np.array(values, np.float32)


def parse(text, opset=18, **initializers):
    """A model from ONNX's textual syntax. Its own functions are in the domain `local`."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for name, value in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def one_node(operator, opset, operands, outputs=1, **attributes):
    """A model and its inputs. A tuple among the operands is the shape of a random float input."""
    random = np.random.default_rng(0)
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    feeds, initializers = {}, []
    for name, operand in zip(names, operands):
        if isinstance(operand, tuple):
            feeds[name] = random.standard_normal(operand, np.float32)
        elif operand is not None:
            initializers.append(numpy_helper.from_array(np.asarray(operand), name))
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, x.shape)
            for n, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        initializers,
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), feeds


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_close(ours, theirs, tolerance=1e-5):
    """Equal in type, and within a fraction of the expected values' largest."""
    assert len(ours) == len(theirs)
    for got, expected in zip(ours, theirs):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, 0, tolerance * largest)


def assert_as_onnx_runtime(operator, opset, operands, outputs=1, **attributes):
    model, feeds = one_node(operator, opset, operands, outputs, **attributes)
    assert_close(interpret(fy.from_onnx(model), **feeds), onnx_runtime(model, feeds))
