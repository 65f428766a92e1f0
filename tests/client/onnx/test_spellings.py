"""One model, in the several ways in which valid files spell it."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, helper, numpy_helper

import fusery as fy
from fusery.errors import FormatError
from fusery.graph.interpreter import interpret
from tests.onnx_models import assert_close, floats, one_node, onnx_runtime, parse

W = np.random.default_rng(0).standard_normal(40_000, np.float32)  # each half is over 64 KB
ADD = f"g (float[{W.size}] x) => (y) {{ y = Add(x, w) }}"


def field(number, payload):
    """A field of bytes, or a nested message, as protobuf writes it."""
    sized = TensorProto(raw_data=payload).SerializeToString()[1:]
    key = number << 3 | 2
    return bytes([key] if key < 128 else [key & 127 | 128, key >> 7]) + sized


def fields(**values):
    return TensorProto(**values).SerializeToString()


HEAD = fields(name="w", dims=W.shape, data_type=TensorProto.FLOAT)
RAW, DEFAULT = fields(raw_data=W.tobytes()), fields(data_location=TensorProto.DEFAULT)
STALE = fields(
    external_data=[{"key": "location", "value": "gone"}, {"key": "offset", "value": "8"}]
)
IN_ONE_PIECE = {
    "default location": HEAD + RAW + DEFAULT,
    "backwards": DEFAULT + RAW + HEAD,
    "floats": HEAD + field(4, W.tobytes()) + DEFAULT,
    "once external": HEAD + RAW + STALE + DEFAULT,
    "packed dims": field(1, fields(dims=W.shape)[1:]) + fields(name="w", data_type=1) + RAW,
}
TENSORS = IN_ONE_PIECE | {
    "unpacked": HEAD + b"".join(b"\x25" + value.tobytes() for value in W),
    "two halves": HEAD + field(4, W[:20_000].tobytes()) + field(4, W[20_000:].tobytes()),
    "a short tail": HEAD + field(4, W[:-2].tobytes()) + field(4, W[-2:].tobytes()),
    "bytes twice": HEAD + fields(raw_data=bytes(W.nbytes)) + RAW,
    "empty bytes": HEAD + field(4, W.tobytes()) + fields(raw_data=b""),
}


def weight_in(path, data):
    path.write_bytes(data)
    graph = fy.from_onnx(path)
    np.testing.assert_array_equal(interpret(graph, W)[0], 2 * W)
    [weight] = graph.weights.values()
    return weight


@pytest.mark.parametrize("form", TENSORS)
def test_a_large_initializer_loads(tmp_path, form):
    data = field(7, field(5, TENSORS[form])) + parse(ADD).SerializeToString()  # two graphs merge
    weight = weight_in(tmp_path / "model.onnx", data)
    assert isinstance(weight, np.memmap) == (form in IN_ONE_PIECE)


def constant(*pieces):
    value = AttributeProto(name="value", type=AttributeProto.TENSOR).SerializeToString()
    node = helper.make_node("Constant", [], ["w"]).SerializeToString()
    return node + field(5, value + b"".join(field(5, piece) for piece in pieces))


@pytest.mark.parametrize("pieces", [[HEAD + RAW + DEFAULT], [RAW, HEAD + DEFAULT]], ids=len)
def test_a_large_constant_loads(tmp_path, pieces):
    data = field(7, field(1, constant(*pieces))) + parse(ADD).SerializeToString()
    weight_in(tmp_path / "model.onnx", data)


@pytest.mark.parametrize("home", ["branch", "function"])
def test_a_large_tensor_loads_from_within(tmp_path, home):
    tensor = TensorProto.FromString(HEAD + RAW + DEFAULT)
    model, node = parse(ADD), helper.make_node("Constant", [], ["c"], value=tensor)
    if home == "branch":
        body = GraphProto(name="b", initializer=[tensor], output=[{"name": "w"}])
        model.graph.node.insert(0, helper.make_node("Constant", [], ["yes"], value_int=1))
        outer = helper.make_node("If", ["yes"], ["w"], then_branch=body, else_branch=body)
    else:
        function = helper.make_function("local", "F", [], ["c"], [node], model.opset_import[:1])
        model.functions.append(function)
        outer = helper.make_node("F", [], ["w"], domain="local")
    model.graph.node.insert(len(model.graph.node) - 1, outer)
    assert isinstance(weight_in(tmp_path / "model.onnx", model.SerializeToString()), np.memmap)


@pytest.mark.parametrize("length", [None, 0, W.nbytes])
def test_external_data_may_start_anywhere_and_leave_its_length_open(tmp_path, length):
    (tmp_path / "data").write_bytes(b"abc" + W.tobytes() + b"rest")
    model = parse(ADD)
    tensor = model.graph.initializer.add()
    tensor.MergeFromString(HEAD + fields(data_location=TensorProto.EXTERNAL))
    for key, value in {"offset": 3, "length": length, "location": "data"}.items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    weight_in(tmp_path / "model.onnx", model.SerializeToString())


def test_a_producer_is_not_taken_for_another_format(tmp_path):
    model = parse(ADD, w=W)
    model.producer_name = "ORTModule"
    weight_in(tmp_path / "model.onnx", model.SerializeToString())


def sparse_model(places, in_constant=False):
    values, indices = (numpy_helper.from_array(x, "w") for x in (floats(5, 7), np.array(places)))
    tensor = helper.make_sparse_tensor(values, indices, [2, 3])
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    if in_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    else:
        model.graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("in_constant", [False, True])
def test_a_sparse_tensor_is_made_dense(places, in_constant):
    [y] = interpret(fy.from_onnx(sparse_model(places, in_constant)), np.ones((2, 3), "f"))
    assert y.tolist() == [[1, 6, 1], [1, 1, 8]]


def test_a_sparse_tensor_with_a_place_beyond_it_is_refused():
    with pytest.raises(FormatError, match="indices do not fit"):
        fy.from_onnx(sparse_model([1, 6]))


def assert_same(model: ModelProto, plain: ModelProto, feeds):
    assert_close(interpret(fy.from_onnx(model), **feeds), onnx_runtime(plain, feeds))


@pytest.mark.parametrize(
    ("operator", "opset", "old", "new", "shape"),
    [
        ("Upsample", 9, "bilinear", "linear", (1, 1, 3, 4)),
        ("Upsample", 9, "trilinear", "linear", (1, 1, 2, 3, 4)),
        ("Resize", 10, "bilinear", "linear", (1, 1, 3, 4)),
        ("Resize", 13, "bicubic", "cubic", (1, 1, 3, 4)),
    ],
)
def test_older_names_of_modes(operator, opset, old, new, shape):
    scales = floats(1, 1, *[2] * (len(shape) - 2))
    operands = [shape, scales] if opset < 11 else [shape, None, scales]
    model, _ = one_node(operator, opset, operands, mode=old)
    assert_same(model, *one_node(operator, opset, operands, mode=new))


@pytest.mark.parametrize(
    ("operator", "operands", "name"),
    [
        ("Transpose", [(2, 3)], "perm"),
        ("Resize", [(2, 3), None, floats(2, 2)], "axes"),
        ("Conv", [(1, 1, 5), (1, 1, 2)], "pads"),
    ],
)
def test_an_empty_list_is_an_attribute_left_out(operator, operands, name):
    model, _ = one_node(operator, 18, operands)
    model.graph.node[0].attribute.add(name=name, type=AttributeProto.INTS)
    assert_same(model, *one_node(operator, 18, operands))


def test_the_default_domain_has_two_names_and_its_highest_version_counts():
    model, _ = one_node("Softmax", 13, [(2, 3, 4)], axis=1, domain="ai.onnx")
    model.opset_import[0].domain = "ai.onnx"
    model.opset_import.append(onnx.OperatorSetIdProto(domain="", version=11))
    assert_same(model, *one_node("Softmax", 13, [(2, 3, 4)], axis=1))
