"""Quantised files, mostly from ONNX Runtime's own tools, stay narrow and give its results."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

import fusery as fy
from benchmarks.quantized_models import quantize_static
from fusery import targets
from fusery.errors import GraphError, UnsupportedError
from fusery.graph.interpreter import interpret
from tests.compiling import narrow_stages, plan_of, program_of
from tests.onnx_models import assert_close, parse

RANDOM = np.random.default_rng(0)
TARGET = targets.host(multiplies_bytes=True)


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def codes(*shape, dtype=np.uint8):
    ends = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(ends.min, ends.max + 1, shape).astype(dtype)


def scales(*shape, dtype=np.float32):
    return RANDOM.uniform(0.01, 0.1, shape).astype(dtype)


def unoptimized(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_near(ours, theirs, tolerance):
    """But for a few roundings that a last bit has tipped, by a step or two."""
    assert_close([ours], [theirs], max(tolerance, 0.03))
    wrong = np.abs(ours.astype(float) - theirs) > tolerance * np.abs(theirs.astype(float)).max()
    assert wrong.mean() <= 0.1


def check(model, inputs, stages, most_bytes, tolerance=1e-5, compare=assert_near):
    """One build, at several sizes. A stage is whether a product is of integers, and its bits."""
    graph = fy.from_onnx(model)
    assert graph.given_dims
    found = [(dtype != "float32", bits) for dtype, bits in narrow_stages(graph, TARGET)]
    assert set(found) == set(stages)
    assert plan_of(graph, target=TARGET).prepared_bytes <= most_bytes
    run = program_of(graph, target=TARGET)
    for x in inputs:
        compare(run(x), *unoptimized(model, {"x": x}), tolerance)


def closely(ours, theirs, tolerance):
    assert_close([ours], [theirs], tolerance)


def operators(model):
    return {node.op_type for node in model.graph.node}


def microsoft(text, **initializers):
    model = parse(text, 21, **initializers)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def statically(model, samples, folder, **options):
    onnx.save(model, folder / "float.onnx")
    feeds = [{"x": x} for x in samples]
    quantize_static(folder / "float.onnx", folder / "quantized.onnx", feeds, **options)
    return onnx.load(folder / "quantized.onnx")


def layers():
    text = """g (float[n, 128] x) => (float[n, 128] y) {
        a = Gemm <transB = 1> (x, w, b)
        r = Relu(a)
        y = MatMul(r, v)
    }"""
    return parse(text, 21, w=normal(192, 128), b=normal(192), v=normal(192, 128))


def convolutions():
    text = """g (float[n, 32, h, 7] x) => (float[n, 64, 1, 1] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w, b)
        g = Conv <group = 2, pads = [1, 1, 1, 1]> (a, v)
        d = Conv <group = 64, pads = [1, 1, 1, 1]> (g, u)
        s = Add(a, d)
        y = GlobalAveragePool(s)
    }"""
    filters = {"w": normal(64, 32, 3, 3), "v": normal(64, 32, 3, 3), "u": normal(64, 1, 3, 3)}
    return parse(text, 21, b=normal(64), **{name: w / 10 for name, w in filters.items()})


STATIC = [
    (QuantFormat.QDQ, QuantType.QUInt8, True),
    pytest.param(QuantFormat.QDQ, QuantType.QInt8, False, marks=pytest.mark.slow),
    pytest.param(QuantFormat.QOperator, QuantType.QUInt8, True, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("form", "activations", "per_channel"), STATIC)
@pytest.mark.parametrize(
    ("make", "shapes", "own"),
    [
        (layers, [(1, 128), (19, 128)], {"QGemm", "QLinearMatMul"}),
        (convolutions, [(1, 32, 5, 7), (3, 32, 2, 7)], {"QLinearConv", "QLinearAdd"}),
    ],
)
def test_static_files(make, shapes, own, form, activations, per_channel, tmp_path):
    source, inputs = make(), [normal(*shape) for shape in shapes]
    options = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    options["reduce_range"] = form is QuantFormat.QOperator  # or ONNX Runtime saturates on AVX2
    model = statically(source, inputs, tmp_path, **options)
    assert (own <= operators(model)) == (form is QuantFormat.QOperator)
    count = sum(np.prod(tensor.dims) for tensor in source.graph.initializer)
    check(model, inputs, [(True, 8)], 1.25 * count)


def test_static_weights_of_four_bits(tmp_path):
    inputs = [normal(1, 128), normal(19, 128)]
    model = statically(layers(), inputs, tmp_path, weight_type=QuantType.QInt4)
    check(model, inputs, [(True, 4)], 0.65 * 2 * 192 * 128)


@pytest.mark.parametrize(
    ("make", "shape", "weights", "own"),
    [
        (layers, (5, 128), QuantType.QInt8, "MatMulInteger"),
        pytest.param(
            convolutions, (2, 32, 3, 7), QuantType.QUInt8, "ConvInteger", marks=pytest.mark.slow
        ),
    ],
)
def test_dynamic_files(make, shape, weights, own, tmp_path):
    source = make()
    count = sum(np.prod(tensor.dims) for tensor in source.graph.initializer)
    quantize_dynamic(source, tmp_path / "model.onnx", weight_type=weights)
    model = onnx.load(tmp_path / "model.onnx")
    assert own in operators(model)
    check(model, [normal(*shape)], [(True, 8)], 1.25 * count, 1e-2)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm(per_channel, tmp_path):
    text = """g (float[3, n, 24] x) => (float[3, 2, n, 16] y) {
        y = LSTM <hidden_size = 16, direction = "bidirectional"> (x, w, r, b)
    }"""
    source = parse(text, 21, w=normal(2, 64, 24) / 4, r=normal(2, 64, 16) / 4, b=normal(2, 128))
    # With weights of all 8 bits, ONNX Runtime's own sums saturate on AVX2.
    quantize_dynamic(source, tmp_path / "model.onnx", per_channel=per_channel, reduce_range=True)
    model = onnx.load(tmp_path / "model.onnx")
    assert operators(model) == {"DynamicQuantizeLSTM"}
    assert ("uint8", 8) in narrow_stages(fy.from_onnx(model), "x86-64-v3-vnni")
    assert_interpreted(model, normal(3, 2, 24), 1e-4, assert_near)


def by_blocks(model, **options):
    config = DefaultWeightOnlyQuantConfig(**{"block_size": 32} | options)
    quantizer = MatMulNBitsQuantizer(model, config.bits, algo_config=config)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize(
    ("depth", "dtype", "options", "stage"),
    [
        (256, "float32", {"is_symmetric": True, "accuracy_level": 4}, (True, 4)),
        (233, "float32", {"accuracy_level": 4, "block_size": 64}, (True, 4)),
        (233, "float32", {"bits": 8}, (False, 8)),
        (256, "float32", {"bits": 2}, (False, 4)),
        (233, "float16", {}, (False, 4)),
        (256, "float32", {"quant_format": QuantFormat.QDQ, "is_symmetric": True}, (False, 4)),
        (233, "float32", {"quant_format": QuantFormat.QDQ}, (False, 4)),
        (256, "float16", {"quant_format": QuantFormat.QDQ}, (False, 4)),
    ],
)
def test_weights_in_blocks(depth, dtype, options, stage):
    name = {"float32": "float", "float16": "float16"}[dtype]
    text = f"g ({name}[b, n, {depth}] x) => ({name}[b, n, 96] y) {{ y = MatMul(x, w) }}"
    model = by_blocks(parse(text, 21, w=normal(depth, 96, dtype=dtype)), **options)
    assert ("MatMulNBits" in operators(model)) != ("quant_format" in options)
    inputs = [normal(*shape, depth, dtype=dtype) for shape in ((1, 1), (2, 7))]
    tolerance = 3e-3 if stage[0] or dtype == "float16" else 1e-5
    check(model, inputs, [stage], 256 * 96 * (stage[1] + 2.5) / 8, tolerance, closely)


@pytest.mark.parametrize("depth", [128, 110])
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_table_in_blocks_is_never_widened(depth, symmetric):
    text = f"g (int64[b, n] x) => (float[b, n, {depth}] y) {{ y = Gather(w, x) }}"
    options = {"op_types_to_quantize": ("Gather",), "quant_axes": (("Gather", 1),)}
    model = by_blocks(parse(text, 21, w=normal(500, depth)), is_symmetric=symmetric, **options)
    assert operators(model) == {"GatherBlockQuantized"}
    check(model, [np.array([[499, 0, -3]])], [], 0.75 * 500 * 128, compare=closely)


def nbits(inputs="", attributes="", **more):
    text = f"""g (float[n, 80] x) => (float[n, 32] y) {{
        y = com.microsoft.MatMulNBits <K = 80, N = 32, block_size = 32{attributes}>
            (x, w, s{inputs})
    }}"""
    return microsoft(text, w=codes(32, 3, 16), s=scales(32, 3), **more)


def test_float_zero_points_and_a_bias():
    model = nbits(', z, "", b', z=normal(32, 3) + 8, b=normal(32))
    check(model, [normal(3, 80)], [(False, 4)], 32 * 96, compare=closely)


def assert_interpreted(model, x, tolerance=1e-5, compare=closely):
    compare(*interpret(fy.from_onnx(model), x), *unoptimized(model, {"x": x}), tolerance)


def test_g_idx_may_only_state_the_usual_order():
    groups, x = np.arange(80, dtype=np.int32) // 32, normal(3, 80)
    model = nbits(', "", g', g=groups)
    ours = interpret(fy.from_onnx(model), x)
    del model.graph.node[0].input[3:]
    assert_close(ours, unoptimized(model, {"x": x}))
    with pytest.raises(UnsupportedError, match="g_idx"):
        fy.from_onnx(nbits(', "", g', g=groups[::-1]))


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        (", bits = 3", UnsupportedError, "3 bits"),
        (", weight_prepacked = 1", UnsupportedError, "CUDA"),
        (", later = 1", GraphError, "no attribute 'later'"),
    ],
)
def test_what_is_not_understood_is_refused(attributes, error, message):
    with pytest.raises(error, match=message):
        fy.from_onnx(nbits(attributes=attributes))


@pytest.mark.parametrize(("bits", "has_zero"), [(2, True), (4, True), (4, False), (8, False)])
def test_a_table_that_is_packed_into_bytes(bits, has_zero):
    text = f"""g (int64[n] x) => (float[n, 48] y) {{
        y = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16>
            (w, x, s{", z" * has_zero})
    }}"""
    zero = {"z": codes(9, -(-3 * bits // 8))} if has_zero else {}
    model = microsoft(text, w=codes(9, 6 * bits), s=scales(9, 3), **zero)
    assert_interpreted(model, np.array([8, 0, -2]))


@pytest.mark.parametrize(
    "call",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        """q, t, u = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(q, w, t, s, u, z, b)""",
    ],
)
def test_fused_dynamic_products(call):
    weights = {"w": codes(70, 64), "s": scales(64), "z": codes(64), "b": normal(64)}
    model = microsoft(f"g (float[n, 70] x) => (float[n, 64] y) {{ {call} }}", **weights)
    check(model, [normal(5, 70)], [(True, 8)], 1.3 * 70 * 64, compare=closely)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(q, s, z, w, t, u, t, z)",
        "QLinearMul(q, s, z, w, t, u, t)",
        "QLinearSigmoid(q, s, z, fine, u)",
        "QLinearLeakyRelu <alpha = 0.2> (q, s, z, t, u)",
        "QLinearSoftmax <axis = 1, opset = 13> (q, s, z, fine, lowest)",
        "QLinearSoftmax <axis = 2, opset = 11> (q, s, z, fine, lowest)",
        "QLinearGlobalAveragePool <channels_last = 1> (q, s, z, fine, u)",
        "QLinearAveragePool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (q, s, z, t, u)",
        "QLinearConcat <axis = 1> (t, u, q, s, z, q, t, u)",
        "QLinearWhere(some, q, s, z, w, t, u, t, z)",
    ],
)
def test_operators_on_bytes(call, dtype):
    text = f"""g (float[n, 4, 5, 6] x) => ({dtype}[?, ?, ?, ?] y) {{
        q = com.microsoft.QuantizeLinear(x, s, z)
        y = com.microsoft.{call}
    }}"""
    lowest = np.iinfo(dtype).min
    zeros = {"z": lowest + 120, "u": lowest + 90, "lowest": lowest}
    steps = {"s": 0.0213, "t": 0.0347, "fine": 1 / 256}
    model = microsoft(
        text,
        w=codes(5, 1, dtype=dtype),
        some=np.arange(6) % 3 == 0,
        **{name: np.array(zero, dtype) for name, zero in zeros.items()},
        **{name: np.float32(step) for name, step in steps.items()},
    )
    assert_interpreted(model, normal(2, 4, 5, 6), 0, assert_near)


def test_a_quantised_gemm_may_transpose_scale_and_give_floats():
    text = """g (uint8[20, n] x) => (float[n, 9] y) {
        y = com.microsoft.QGemm <transA = 1, alpha = 0.5> (x, s, z, w, t, u, b)
    }"""
    weights = {"w": codes(20, 9), "t": scales(9), "u": codes(9), "b": codes(9, dtype=np.int16)}
    weights["b"] = weights["b"].astype(np.int32)
    assert_interpreted(microsoft(text, s=scales(), z=codes(), **weights), codes(20, 3))


@pytest.mark.parametrize(("shape", "stored"), [((512, 256), (512, 128)), ((3, 5), (8,))])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_initializers_of_four_bits_stay_packed_and_mapped(shape, stored, dtype, tmp_path):
    w = codes(*shape, dtype=dtype)
    text = "g (float x) => (float[?, ?] y) { t = Transpose(w)\ny = DequantizeLinear(t, x) }"
    onnx.save(parse(text, 21, w=w), tmp_path / "model.onnx")
    graph = fy.from_onnx(tmp_path / "model.onnx")
    assert (graph.weights["w"].shape, graph.weights["w"].dtype) == (stored, np.uint8)
    assert isinstance(graph.weights["w"], np.memmap) == (w.size > 100)
    np.testing.assert_array_equal(*interpret(graph, np.float32(2)), 2 * w.T.astype(np.float32))


@pytest.mark.parametrize(
    "making",
    [
        "z = Reshape(w, one)",
        "z = Cast <to = 22> (one)",
        "z = ConstantOfShape(one)",
    ],
)
def test_a_zero_point_keeps_its_four_bits_on_its_way(making):
    text = f"""g (float[3] x) => (float[3] y) {{
        {making}
        q = QuantizeLinear(x, s, z)
        y = Cast <to = 1> (q)
    }}"""
    model = parse(text, 21, s=np.ones(1, np.float32), one=np.array([1]))
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [], [1]))
    if "ConstantOfShape" in making:
        value = numpy_helper.from_array(np.ones(1, ml_dtypes.int4))
        model.graph.node[0].attribute.append(helper.make_attribute("value", value))
    [y] = interpret(fy.from_onnx(model), np.float32([-100, 2, 100]))
    assert y.tolist() == [-8, 3, 7]


def test_only_the_zero_points_of_symmetric_schemes_become_literals():
    text = "g (uint8[3] x) => (float[3] y) { y = DequantizeLinear <axis = 0> (x, s, z) }"
    for zero, weights in ([0] * 3, {"s"}), ([128] * 3, {"s"}), ([7] * 3, {"s", "z"}):
        model = parse(text, 21, s=scales(3), z=np.uint8(zero))
        assert set(fy.from_onnx(model).weights) == weights
        assert_interpreted(model, codes(3))
