"""ONNX Runtime's own operators, against its kernels."""

import numpy as np
import pytest
from onnx import helper

import fusery as fy
from fusery.graph.interpreter import interpret
from tests.compiling import program_of, stages_of
from tests.onnx_models import assert_close, one_node, onnx_runtime, parse

RANDOM = np.random.default_rng(0)
MASK = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
IDS = np.int32([[1, 4, 2, 0, 0], [3, 3, 5, 1, 2]])
ANGLES = RANDOM.uniform(0, 6, (16, 8)).astype(np.float32)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
NARROW = COS[:, :4], SIN[:, :4]
TOKENS, HEADS, PAST = (2, 5, 16), (2, 2, 7, 8), (2, 2, 3, 8)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def codes(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 100, shape).astype(dtype)


def case(name, *operands, outputs=1, **attributes):
    domain = attributes.pop("domain", "com.microsoft")
    model, feeds = one_node(name, 14, operands, outputs, domain=domain, **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return pytest.param(model, feeds, id=name)


def attention(*operands, **attributes):
    return case("Attention", TOKENS, normal(16, 48), (48,), *operands, num_heads=2, **attributes)


def multi_head(*operands, **attributes):
    return case("MultiHeadAttention", *operands, num_heads=2, **attributes)


def group_query(batch, count, past, lengths, *rest, packed=False, **attributes):
    qkv = [(batch, count, 128), None, None] if packed else [(batch, count, n) for n in (64, 32, 32)]
    cache = None if past is None else (batch, 2, past, 16)
    ends = np.int32(lengths) - 1, np.int32(max(lengths))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3} | attributes
    return case("GroupQueryAttention", *qkv, cache, cache, *ends, *rest, **attributes)


STEP, ZERO = np.float32(0.02), np.uint8(50)
ATTENTION = [
    attention(),
    attention(MASK, scale=0.1),
    attention(np.int32([3, 0]), mask_filter_value=-5.0),
    attention(np.int32([4, 5, 1, 2])),
    attention(codes(2, 5, 5, dtype=np.int32) % 2, None, (1, 2, 5, 5)),
    attention(np.int32([[0], [0]])),
    attention(np.int32([[1] * 8, [0] + [1] * 7]), (2, *PAST), unidirectional=1, outputs=2),
    case("Attention", TOKENS, (16, 20), (20,), num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    case(
        "QAttention",
        *(codes(*TOKENS), codes(16, 48), (48,), STEP, STEP * codes(48) / 50, MASK, ZERO),
        num_heads=2,
    ),
    multi_head(TOKENS, (2, 7, 16), (2, 7, 6), (38,), np.int32([7, 4])),
    multi_head(TOKENS, TOKENS, TOKENS, None, MASK, (2, 1, 5, 5), scale=0.5),
    multi_head(TOKENS, HEADS, HEADS, np.float32([*normal(16), *[0] * 32])),
    multi_head(*[TOKENS] * 3, (48,), None, None, PAST, PAST, unidirectional=1, outputs=3),
    multi_head((2, 1, 16), (2, 7, 16), (2, 7, 16), unidirectional=1),
    multi_head(TOKENS, (2, 7, 16), (2, 7, 16), unidirectional=1),
    group_query(2, 5, None, [5, 5]),
    group_query(2, 5, 0, [5, 5], COS, SIN, do_rotary=1, packed=True),
    group_query(1, 3, 4, [7], COS, SIN, do_rotary=1, rotary_interleaved=1),
    group_query(2, 1, 6, [7, 7], local_window_size=3, softcap=2.0, scale=0.7),
    group_query(2, 1, 6, [7, 3], COS, SIN, do_rotary=1),
    group_query(2, 1, 12, [7, 3], COS, SIN, np.int64([[9], [1]]), (2, 1, 1, 7), do_rotary=1),
    group_query(2, 5, 0, [5, 5], local_window_size=2),
    group_query(2, 5, 0, [5, 5], causal=0),
]
OTHERS = [
    group_query(1, 3, 4, [7], smooth_softmax=1),
    group_query(1, 3, 4, [7], None, None, None, None, (4,)),
    case("RotaryEmbedding", TOKENS, IDS.astype(np.int64), *NARROW),
    case("RotaryEmbedding", HEADS, np.int64([3]), *NARROW, interleaved=1),
    case("RotaryEmbedding", TOKENS, np.int64([3]), *NARROW, rotary_embedding_dim=8, num_heads=1),
    case("LayerNormalization", TOKENS, (5, 16), (5, 16), axis=1, domain=""),
    case("SimplifiedLayerNormalization", TOKENS, (16,), epsilon=0.1, domain=""),
    case("SkipLayerNormalization", TOKENS, TOKENS, (16,), (16,), (16,)),
    case("SkipLayerNormalization", TOKENS, (5, 16), (16,), epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", TOKENS, (1, 5, 16), (16,), (16,)),
    case("EmbedLayerNormalization", IDS, MASK, (6, 4), (9, 4), (2, 4), (4,), (4,), MASK, outputs=3),
    case(
        "EmbedLayerNormalization",
        IDS,
        None,
        (6, 4),
        (9, 4),
        None,
        (4,),
        (4,),
        None,
        IDS[:1],
        outputs=2,
    ),
    case(
        "QEmbedLayerNormalization",
        *(IDS, MASK, codes(6, 4), codes(9, 4), codes(2, 4), codes(4), codes(4), MASK),
        *([STEP] * 5 + [ZERO] * 5),
        outputs=2,
    ),
    case("Gelu", TOKENS),
    case("BiasGelu", TOKENS, (16,)),
    case("FastGelu", TOKENS, (16,)),
    case("QuickGelu", TOKENS),
    case("FusedMatMul", (2, 4, 3), (5, 4), transA=1, transB=1, alpha=0.3),
    case("FusedMatMul", (3, 2, 6, 4), (5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    case("TransposeMatMul", (3, 4), (5, 4), transB=1),
    case("FusedGemm", (3, 4), (4, 5), (5,), activation="LeakyRelu", activation_alpha=0.2),
    case(
        "FusedGemm",
        (3, 4),
        (5, 4),
        transB=1,
        activation="Selu",
        activation_alpha=1.5,
        activation_gamma=2.0,
    ),
    case(
        "FusedConv",
        (1, 2, 5, 5),
        (3, 2, 3, 3),
        (3,),
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    case(
        "FusedConv", (1, 2, 5), (2, 1, 3), None, (1, 2, 5), group=2, pads=[1, 1], activation="Relu"
    ),
    case(
        "FusedConv",
        (1, 2, 5, 5),
        (3, 2, 1, 1),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    case(
        "QLinearConv",
        codes(1, 5, 5, 2),
        STEP,
        ZERO,
        codes(3, 2, 3, 3),
        STEP,
        ZERO,
        STEP,
        ZERO,
        channels_last=1,
    ),
    case("NhwcMaxPool", codes(1, 5, 5, 2), kernel_shape=[2, 2], strides=[2, 2]),
    case(
        "MatMulBnb4",
        (3, 20),
        codes(40) * 2 + codes(40) % 2,
        (5,),
        K=20,
        N=4,
        block_size=16,
        quant_type=0,
    ),
    case(
        "MatMulBnb4",
        (3, 32),
        codes(64) * 2 + codes(64) % 2,
        (4,),
        K=32,
        N=4,
        block_size=32,
        quant_type=1,
    ),
    case("CDist", (3, 4), (5, 4), metric="euclidean"),
    case("Inverse", (2, 3, 3)),
    case("Trilu", (3, 4), upper=0),
    case("Range", np.int64(2), np.int64(7)),
    case("GridSample", (1, 2, 4, 4), (1, 3, 3, 2)),
]


@pytest.mark.parametrize(("model", "feeds"), ATTENTION + OTHERS)
def test_an_operator_matches_its_kernel(model, feeds):
    assert_close(interpret(fy.from_onnx(model), **feeds), onnx_runtime(model, feeds))


def kinds_of_stages(graph):
    return [stage.kind for stage in stages_of(graph)]


@pytest.mark.parametrize(("model", "feeds"), ATTENTION)
def test_attention_becomes_one_stage(model, feeds):
    assert kinds_of_stages(fy.from_onnx(model)).count("attention") == 1


def with_domain(text, **initializers):
    model = parse(text, **initializers)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.slow
def test_one_build_of_group_query_attention_takes_a_padded_prompt_and_each_token():
    text = """g (float[b, n, 128] x, float[b, 2, past, 16] k, float[b, 2, past, 16] v,
        int32[b, all] mask) => (y, keys, values) {
        counts = ReduceSum(mask, second)  last = Sub(counts, one)
        shape = Shape(mask)  length = Gather(shape, second)  total = Cast <to = 6> (length)
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1> (x, , , k, v, last, total, cos, sin)
        }"""
    model = with_domain(text, second=[1], one=np.int32(1), cos=COS, sin=SIN)
    graph = fy.from_onnx(model)
    assert kinds_of_stages(graph).count("attention") == 1
    run = program_of(graph)
    mask, (k, v) = np.int32([[1] * 5, [1, 1, 1, 0, 0]]), np.zeros((2, 2, 2, 0, 16), np.float32)
    for count in (5, 1, 1):
        feeds = {"x": normal(2, count, 128), "k": k, "v": v, "mask": mask}
        (y, k, v), [expected, *_] = run(**feeds), onnx_runtime(model, feeds)
        real = mask[:, -count:] == 1
        assert_close([y[real]], [expected[real]])
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_norm_gives_its_sum(name):
    text = f"g (float[2, 3, 4] x) => (y, s) {{ y, , , s = com.microsoft.{name}(x, x, w, w) }}"
    model, x = with_domain(text, w=normal(4)), normal(2, 3, 4)
    assert_close(interpret(fy.from_onnx(model), x), onnx_runtime(model, {"x": x}))


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("y = com.microsoft.BiasAdd(x, w, x)", "h = Add(x, w)  y = Add(h, x)"),
        (
            "y = com.microsoft.BiasSplitGelu(x, w)",
            "h = Add(x, w)  a, b = Split <axis = -1, num_outputs = 2> (h)  "
            "c = com.microsoft.Gelu(b)  y = Mul(a, c)",
        ),
        (
            "y = com.microsoft.GemmFastGelu(x, m, w)",
            "h = MatMul(x, m)  y = com.microsoft.FastGelu(h, w)",
        ),
        (
            "y = com.microsoft.NhwcConv(x, x)",
            "h = Transpose <perm = [0, 3, 1, 2]> (x)  c = Conv(h, h)  "
            "y = Transpose <perm = [0, 2, 3, 1]> (c)",
        ),
        (
            "y = com.microsoft.SkipGroupNorm <groups = 4, activation = 1> (x, w, w, x, w)",
            "a = Sum(x, x, w)  h = Transpose <perm = [0, 3, 1, 2]> (a)  "
            "n = InstanceNormalization(h, w, w)  s = com.microsoft.QuickGelu <alpha = 1.0> (n)  "
            "y = Transpose <perm = [0, 2, 3, 1]> (s)",
        ),
    ],
)
def test_an_operator_that_only_cuda_has_matches_its_parts(fused, plain):
    given, x = {"w": normal(4), "m": normal(4, 4)}, normal(2, 3, 5, 4)
    ours, theirs = (
        with_domain(f"g (float[2, 3, 5, 4] x) => (y) {{ {body} }}", **given)
        for body in (fused, plain)
    )
    assert_close(interpret(fy.from_onnx(ours), x), onnx_runtime(theirs, {"x": x}))


def test_attention_whose_nans_become_zeros_is_one_stage_and_hides_none_of_the_values():
    text = """g (float[2, 3, 5, 8] q, float[2, 3, 8, 5] k, float[2, 3, 5, 8] v, float[5, 5] mask)
        => (y) { s = MatMul(q, k)  t = Add(s, mask)  w = Softmax(t)  bad = IsNaN(w)
          good = Where(bad, zero, w)  y = MatMul(good, v) }"""
    model = parse(text)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["zero"], value_floats=[0.0]))
    graph, mask = fy.from_onnx(model), np.zeros((5, 5), np.float32)
    assert kinds_of_stages(graph).count("attention") == 1
    feeds = {
        "q": normal(2, 3, 5, 8),
        "k": normal(2, 3, 8, 5),
        "v": normal(2, 3, 5, 8),
        "mask": mask,
    }
    mask[1], feeds["q"][0, 0, 2, 0], feeds["v"][1, :2, 0, 3] = -np.inf, np.nan, [np.nan, np.inf]
    assert_close([program_of(graph)(**feeds)], onnx_runtime(model, feeds))
