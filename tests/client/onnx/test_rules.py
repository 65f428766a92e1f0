"""Rules against ONNX Runtime, in the opsets and with the attributes that ONNX's own cases omit."""

from itertools import product

import numpy as np
import pytest

import fusery as fy
from fusery.graph.interpreter import interpret
from tests.onnx_models import assert_as_onnx_runtime as check
from tests.onnx_models import assert_close, floats, one_node, onnx_runtime, parse

IMAGE = (2, 4, 7, 6)


@pytest.mark.parametrize("opset", [7, 10, 12, 17, 21])
def test_operators_mean_the_same_in_every_opset(opset):
    simple = "Relu LeakyRelu Elu Selu HardSigmoid Softplus Softsign Sigmoid Tanh Dropout Flatten"
    rows = "Softmax LogSoftmax Hardmax ArgMax LpNormalization GlobalAveragePool GlobalMaxPool"
    reductions = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMean ReduceProd ReduceSumSquare Clip"
    for operator in f"{simple} {rows} {reductions}".split():
        check(operator, opset, [IMAGE])
    check("PRelu", opset, [IMAGE, (4, 1, 1)])
    check("Gemm", opset, [(3, 2), (4, 3), (4,)], transA=1, transB=1, alpha=0.5, beta=2.0)
    check("BatchNormalization", opset, [IMAGE, (4,), (4,), (4,), floats(1, 2, 3, 4)])
    check("InstanceNormalization", opset, [IMAGE, (4,), (4,)])
    check("LRN", opset, [IMAGE], size=3, alpha=0.3)
    check("SpaceToDepth", opset, [(1, 3, 4, 6)], blocksize=2)
    check("DepthToSpace", opset, [(1, 8, 2, 3)], blocksize=2)


def test_attributes_that_later_became_inputs():
    check("Clip", 7, [IMAGE], min=-0.5, max=0.0)
    check("Slice", 9, [IMAGE], starts=[1, -3], ends=[99, -1], axes=[2, 3])
    check("Pad", 10, [IMAGE], pads=[0, 0, 1, -1, 0, 0, 2, 1], value=3.0)
    check("Split", 11, [IMAGE], 2, axis=-2, split=[3, 4])
    check("Squeeze", 11, [(1, 3, 1)], axes=[-1])
    check("Unsqueeze", 11, [(2, 3)], axes=[3, 0])
    check("ReduceSum", 11, [IMAGE], axes=[-1, 1], keepdims=0)
    check("TopK", 9, [IMAGE], 2, k=3, axis=2)
    check("Upsample", 7, [IMAGE], scales=[1.0, 1.0, 2.0, 1.5], mode="linear")
    check("Upsample", 9, [IMAGE, floats(1, 1, 2, 3)])
    check("BatchNormalization", 7, [(2, 3, 2), *[(3, 2)] * 3, np.ones((3, 2), "f")], spatial=0)
    for mode, scale in product(["nearest", "linear"], [0.6, 1.7]):
        check("Resize", 10, [IMAGE, floats(1, 1, scale, 2)], mode=mode)


def test_slices_clamp_their_bounds():
    huge = np.iinfo(np.int64).max
    bounds = [-huge - 1, -9, -5, -1, 0, 2, 5, 9]
    for start, end, step in product([*bounds, huge], bounds, [-2, 1, 3]):
        check("Slice", 13, [(5,), [start], [end], [0], [step]])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    check("Pad", 19, [IMAGE, [2, 0, 3, 4], None, [-1, 2]], mode=mode)
    check("Pad", 19, [IMAGE, [0, 0, -1, 2, 0, 0, 2, -2]], mode=mode)


def test_convolutions():
    paddings = [{"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    for padding, stride, group in product(paddings, [1, 2, 3], [1, 2]):
        how = {"strides": [stride, 2], "group": group, **padding}
        check("Conv", 11, [IMAGE, (6, 4 // group, 3, 2), (6,)], **how)
        check("ConvTranspose", 11, [IMAGE, (4, 3, 3, 4), (3 * group,)], **how)
    check("Conv", 11, [(1, 2, 9), (2, 1, 3)], dilations=[2], group=2, auto_pad="VALID")
    how = {"strides": [2, 3], "dilations": [2, 1]}
    check("ConvTranspose", 11, [IMAGE, (4, 2, 2, 3)], output_padding=[1, 2], **how)
    for size in (14, 15, 16):
        check("ConvTranspose", 11, [IMAGE, (4, 2, 2, 3)], output_shape=[size, 17], **how)


def test_pools():
    for ceil_mode, pad, stride, kernel in product([0, 1], [0, 1], [1, 2, 3], [2, 3]):
        how = {"kernel_shape": [kernel, 3], "strides": [stride, 2], "ceil_mode": ceil_mode}
        how["pads"] = [pad, 0, pad, 1]
        check("MaxPool", 22, [IMAGE], 2, storage_order=pad, dilations=[1, 2], **how)
        check("AveragePool", 22, [IMAGE], **how)
        check("AveragePool", 22, [IMAGE], count_include_pad=1, **how)
    for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        how = {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": auto_pad}
        check("AveragePool", 11, [IMAGE], count_include_pad=1, **how)
        check("LpPool", 11, [IMAGE], p=3, **how)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    for mapping in ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]:
        how = {"mode": mode, "coordinate_transformation_mode": mapping}
        check("Resize", 19, [IMAGE, None, floats(1, 1, 2, 1 / 3)], nearest_mode="floor", **how)
        check("Resize", 19, [IMAGE, None, floats(1, 1, 0.7, 1.6)], **how)
        check("Resize", 19, [IMAGE, None, None, [2, 4, 10, 4]], nearest_mode="floor", **how)
    how = {"mode": mode, "coordinate_transformation_mode": "half_pixel_symmetric"}
    check("Resize", 19, [IMAGE, None, floats(1, 1, 0.7, 1.6)], **how)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample(mode):
    for padding, aligned in product(["zeros", "border", "reflection"], [0, 1]):
        how = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        check("GridSample", 20, [IMAGE, (2, 5, 5, 2)], **how)


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers(operator, gates):
    lstm, rows = operator == "LSTM", gates * 3
    extras = {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(operator, {})
    for direction, count in [("forward", 1), ("reverse", 1), ("bidirectional", 2)]:
        state, lengths = (count, 2, 3), np.array([5, 2], np.int32)
        operands = [
            (5, 2, 4),
            (count, rows, 4),
            (count, rows, 3),
            (count, 2 * rows),
            lengths,
            state,
        ]
        operands += [state, (count, 9)] if lstm else []
        how = {"hidden_size": 3, "direction": direction}
        check(operator, 14, operands, 2 + lstm, **how)
        check(operator, 7, operands[:3], 2 + lstm, clip=0.8, **how, **extras)


def test_recurrent_activations_take_their_parameters_in_order():
    how = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4], "hidden_size": 3}
    operands = [(5, 2, 4), (1, 9, 4), (1, 9, 3)]
    check("GRU", 14, operands, 2, activations=["HardSigmoid", "LeakyRelu"], **how)


def test_gather_by_literal_indices_is_a_slice_only_where_that_is_right():
    for indices in ("{-1, 0}", "{-2, -1}", "{1, 2}", "{2, 1}", "{1, 1}"):
        model = parse(f"""g (float[2, 3] x) => (y) {{
            i = Constant <value = int64[1, 2] {indices}> ()
            y = Gather <axis = 1> (x, i) }}""")
        x = np.arange(6, dtype=np.float32).reshape(2, 3)
        assert_close(interpret(fy.from_onnx(model), x), onnx_runtime(model, {"x": x}))


def test_top_k_keeps_the_order_of_ties():
    for largest in (0, 1):
        check("TopK", 11, [floats(2, 1, 2, 1, 3, 2), [5]], 2, largest=largest)


def test_extreme_values_do_not_overflow():
    extremes = floats(-1e30, -200, -20, 0, 20, 200, 1e30)
    for operator in ("Softplus", "Sigmoid", "Mish", "Softmax", "LogSoftmax", "ReduceLogSumExp"):
        model, _ = one_node(operator, 18, [extremes])
        [ours], [theirs] = interpret(fy.from_onnx(model)), onnx_runtime(model, {})
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7, err_msg=operator)


def test_normalisations_are_accurate_around_a_large_mean():
    x, ones, zeros = floats(9999, 10001).reshape(1, 1, 2), floats(1), floats(0)
    for operator, operands, attributes in [
        ("LayerNormalization", [x, floats(1, 1)], {}),
        ("InstanceNormalization", [x, ones, zeros], {}),
        ("GroupNormalization", [x, ones, zeros], {"num_groups": 1}),
        ("MeanVarianceNormalization", [x], {"axes": [2]}),
    ]:
        [y] = interpret(fy.from_onnx(one_node(operator, 21, operands, **attributes)[0]))
        np.testing.assert_allclose(y.ravel(), [-1, 1], rtol=1e-4, err_msg=operator)


def test_half_precision_is_accumulated_in_float32():
    model, _ = one_node("ReduceMean", 18, [np.full(4096, 60000, np.float16)])
    assert interpret(fy.from_onnx(model))[0] == np.float16(60000)
