"""Products of narrow operands, however they are spelled, keep them narrow and are exact."""

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.graph import Graph, Spec, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.graph.spec import BFLOAT16
from fusery.options import Options
from fusery_compiler import scheduling
from tests.compiling import (
    check_results,
    compile_kernel,
    narrow_stages,
    plan_of,
    program_of,
    stages_of,
)

RANDOM = np.random.default_rng(0)
ROWS = fy.Dim("rows", 40)


def weight(array):
    return p.Input(f"w{id(array)}", Spec(array.shape, array.dtype), weight=True).hold(array)()


def extremes(shape, dtype):
    """Mostly the ends of the range, whose products saturate whatever can."""
    ends = np.iinfo(dtype)
    values = RANDOM.choice([ends.min, ends.max, ends.max, 1], shape).astype(dtype)
    values[0], values[..., 0] = (ends.min if ends.min else ends.max,) * 2
    return values


def dequantized(kind, depth, columns, block):
    """[depth, columns], from weights that are stored as a linear layer's are."""
    shape, each = (columns, depth // block, block), (columns, depth // block, 1)
    if kind in ("float16", BFLOAT16):
        halves = weight(RANDOM.normal(size=(columns, depth)).astype(kind))
        return ops.transpose(ops.cast(halves, "float32"), (1, 0))
    if kind == "int8":
        codes = ops.cast(weight(extremes(shape, "int8")), "int32")
    else:
        pairs = weight(RANDOM.integers(0, 256, (*shape[:2], block // 2, 1), "uint8"))
        nibbles = ops.concat([pairs & 15, ops.binary("shr", pairs, 4)], -1)
        zero = ops.cast(weight(RANDOM.integers(0, 16, each, "uint8")), "int32")
        codes = ops.cast(ops.reshape(nibbles, shape), "int32") - (8 if kind == "int4" else zero)
    scales = ops.cast(weight(RANDOM.uniform(0.01, 0.1, each).astype("float16")), "float32")
    return ops.transpose(ops.reshape(ops.cast(codes, "float32") * scales, (columns, depth)), (1, 0))


def rounded(x, block):
    blocks = ops.reshape(x, (*x.shape[:-1], x.shape[-1] // block, block))
    scale = ops.reduce("max", ops.unary("abs", blocks), [-1], keepdims=True) / 127
    codes = ops.cast(ops.unary("rint", blocks / scale), "int8")
    return ops.reshape(ops.cast(codes, "float32") * scale, x.shape)


@pytest.mark.parametrize(
    ("kind", "block", "a_block", "stage"),
    [
        ("int8", 32, 32, ("int8", 8)),
        ("int4", 32, 32, ("int8", 4)),
        ("int4", 96, 96, ("int8", 4)),
        ("int4 with zeros", 16, 48, ("int8", 4)),
        ("int8", 96, None, ("float32", 8)),
        ("int4", 32, None, ("float32", 4)),
        ("int4 with zeros", 32, None, ("float32", 4)),
        ("float16", 96, None, ("float32", 16)),
        (BFLOAT16, 96, None, ("float32", 16)),
    ],
)
@pytest.mark.parametrize(
    "target",
    [
        targets.host(True),
        *(pytest.param(t, marks=pytest.mark.slow) for t in targets.runnable()[1:]),
    ],
)
def test_scaled_products_match_the_reference(kind, block, a_block, stage, target):
    x = p.Input("x", Spec((ROWS, 96)))()
    graph = Graph(
        [ops.matmul(rounded(x, a_block) if a_block else x, dequantized(kind, 96, 72, block)) + 1]
    )
    assert narrow_stages(graph, target) == [stage]
    run = program_of(graph, target=target)
    for rows in (1, 3, 13, 40):
        a = RANDOM.normal(size=(rows, 96)).astype("float32")
        check_results([run(a)], interpret(graph, a))


@pytest.mark.parametrize(("kind", "a_block"), [("int8", 32), ("int4", 32), ("float16", None)])
def test_the_kernel_agrees_with_its_reference(kind, a_block):
    """Or no schedule of it could be built."""
    x, target = p.Input("x", Spec((5, 96)))(), targets.host(True)
    product = ops.matmul(rounded(x, a_block) if a_block else x, dequantized(kind, 96, 72, 32))
    plan = plan_of(Graph([product]), target=target)
    [source] = [plan.kernels[x.kernel] for x in plan.run if "matmul" in plan.kernels[x.kernel]]
    compiled = compile_kernel(source, target, Options())
    assert scheduling.check(source, target, compiled).notes["checked"]


@pytest.mark.parametrize(("channels", "dtype"), [(3, "uint8"), (32, "int8")])
def test_a_quantised_convolution_pads_with_its_zero_point(channels, dtype):
    x = p.Input("x", Spec((2, channels, 9, 10), dtype))()
    centred = ops.cast(x, "int32") - ops.cast(weight(np.array(7, dtype)), "int32")
    scales = weight(RANDOM.uniform(0.01, 0.1, (32, 1, 1, 1)).astype("float32"))
    w = ops.cast(weight(extremes((32, channels, 3, 3), "int8")), "float32") * scales
    ones = (1, 1)
    graph = Graph([p.Conv(ones, ones, ones, ones, ones)(ops.cast(centred, "float32") * 0.02, w)])
    assert [(name != "float32", bits) for name, bits in narrow_stages(graph)] == [(True, 8)]
    image = extremes(x.shape, dtype)
    check_results([program_of(graph, target=targets.host(True))(image)], interpret(graph, image))


def rows_in_short_runs():
    """Its rows lie in runs of four, which is half of a word's codes."""
    x = p.Input("x", Spec((12, 8, 6)))()
    rows = ops.reshape(ops.slice_axis(x, -1, 0, 4), (12, 32))
    return Graph([ops.matmul(rows, dequantized("int4", 32, 16, 32))])


def test_a_word_may_span_several_runs_of_the_other_operand():
    graph, a = rows_in_short_runs(), RANDOM.normal(size=(12, 8, 6)).astype("float32")
    assert narrow_stages(graph) == [("float32", 4)]
    check_results([program_of(graph)(a)], interpret(graph, a))


@pytest.mark.parametrize(("dtype", "padding", "in_bytes"), [("uint8", 1, True), ("int8", 3, False)])
def test_a_quantised_image_is_pooled_in_bytes_whatever_its_scales(dtype, padding, in_bytes):
    x = p.Input("x", Spec((2, 4, 9, 10), dtype))()
    centred = ops.cast(x, "int32") - ops.cast(weight(np.array(7, dtype)), "int32")
    image = ops.cast(centred, "float32") * weight(np.float32([0.5, -2, 0, 1e-3]).reshape(4, 1, 1))
    graph = Graph([p.Pool("max", (3, 3), (2, 2), (1, 1), (padding, 0), (1, padding))(image)])
    stages = stages_of(graph)
    assert [s.body.dtype == dtype for s in stages if s.kind == "reduce"] == [in_bytes]
    codes = RANDOM.integers(0, 256, x.shape, "uint8").view(dtype)
    check_results([program_of(graph)(codes)], interpret(graph, codes), tolerance=0)


def test_a_tied_embedding_stays_narrow():
    table = ops.transpose(dequantized("int4", 256, 512, 32), (1, 0))
    ids = p.Input("ids", Spec((ROWS,), "int64"))()
    graph = Graph([ops.matmul(ops.gather(table, ids), ops.transpose(table, (1, 0)))])
    assert plan_of(graph).prepared_bytes <= 512 * 256 * 0.6
    given = np.array([511, 0, -3])
    check_results([program_of(graph)(given)], interpret(graph, given))
