"""Each rule fires where it should and nowhere else, and the interpreter's results survive it."""

import numpy as np
import pytest

from fusery.errors import OutOfRangeError
from fusery.graph import Graph, Spec, ops, origin
from fusery.graph import primitives as p
from fusery.graph.dump import label
from fusery.graph.interpreter import evaluate
from fusery.graph.spec import BFLOAT16
from fusery_compiler.passes import optimize
from fusery_compiler.passes.constants import stored_constant
from tests.compiler.properties.reference import SIGN, distance

FLOATS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -3e38, 1, -2, 3, 0.1, 7]
VALUES = {
    (x := p.Input("x", Spec((3, 4)))()): np.float32(FLOATS).reshape(3, 4),
    (row := p.Input("row", Spec((1, 4)))()): np.float32([[-0.0, 1, 2, 3]]),
    (n := p.Input("n", Spec(4, "int8"))()): np.int8([-128, -1, 0, 127]),
    (labels := p.Input("labels", Spec(3, "int64"))()): np.array([-1, 0, 2]),
}
rows = ops.broadcast_to(row, (3, 4))
nothing = ops.slice_axis(x, 1, 0, 0)
patched = p.SetSlice((1, 0), (1, 1))(x, -row)


def cast(node, *dtypes):
    for dtype in dtypes:
        node = p.Cast(np.dtype(dtype))(node)
    return node


def take(indices):
    return ops.gather(x, ops.constant(indices))


def one_hot(lines):
    return ops.scatter(
        "set", ops.full_like(x, 0), ops.constant(1, x.dtype), ops.constant(lines), labels
    )


def steps(graph):
    """What a graph does, leaving out its inputs and constants."""
    done = [node for node in graph.nodes if node.operands and not stored_constant(node)]
    return " ".join(label(node).split()[0] for node in done)


CASES = {
    "neutral floats": ((1 * x / 1 - 0.0) + -0.0, ""),
    "adding zero changes -0": (x + 0.0, "add"),
    "subtracting -0 changes -0": (x - -0.0, "sub"),
    "times zero keeps NaN": (x * 0, "mul"),
    "x - x keeps NaN": (x - x, "sub"),
    "neutral integers": (((n + 0) & -1) ^ 0, ""),
    "integers times zero": (n * 0, ""),
    "max with -inf": (ops.binary("max", -np.inf, x), ""),
    "division by a power of two": (x / -8, "mul"),
    "division by another number": (x / 3, "div"),
    "a reciprocal that overflows": (x / 2.0**-149, "div"),
    "integer power": (ops.binary("pow", n, 5), "mul mul mul"),
    "power of zero": (ops.binary("pow", x, 0), ""),
    "large power": (ops.binary("pow", x, 9), "pow"),
    "double negation": (ops.unary("neg", -x), ""),
    "there and back": (cast(x, "float64", "float32"), ""),
    "a cast that rounds": (cast(x, "float16", "float32"), "cast cast"),
    "a cast that saturates": (cast(n, "float32", "uint8"), "cast cast"),
    "select on a constant": (ops.select(ops.constant(True), x, -x), ""),
    "equal nodes": (
        ops.unary("abs", x) * rows + rows * ops.unary("abs", x),
        "abs broadcast mul add",
    ),
    "constants": (x * (ops.constant(np.float32([1, 2, 3, 4])) * 2 + 1), "mul"),
    "map on a broadcast": (-rows * 3, "neg mul broadcast"),
    "moving a broadcast": (
        ops.reshape(ops.transpose(rows, (1, 0)), (2, 2, 3)),
        "reshape broadcast",
    ),
    "a reshape that tiles": (ops.reshape(rows, (12,)), "broadcast reshape"),
    "max of copies": (ops.reduce("max", rows, [0], keepdims=True), ""),
    "reshapes": (ops.reshape(ops.reshape(x, (12,)), (3, 4)), ""),
    "transposes": (ops.transpose(ops.transpose(x, (1, 0)), (1, 0)), ""),
    "transposing unit axes": (ops.transpose(row, (1, 0)), "reshape"),
    "flips": (ops.flip(ops.flip(x, [0, 1]), [0, 1]), ""),
    "slice of a concat": (ops.slice_axis(ops.concat([x, -x], 1), 1, 7, 3, -2), "neg slice"),
    "slice across a concat": (ops.slice_axis(ops.concat([x, -x], 1), 1, 3, 5), "neg concat slice"),
    "slice of a patch": (ops.slice_axis(patched, 0, 1, 2), "neg"),
    "slice across a patch": (ops.slice_axis(patched, 0, 1, 3), "neg setslice slice"),
    "whole patch": (p.SetSlice((2, 0), (-1, 1))(x, -x), "neg slice"),
    "even indices": (take([-1, 0]), "slice"),
    "uneven indices": (take([0, 2, 1]), "gather"),
    "one index repeated": (take([1, 1]), "slice broadcast"),
    "repeated indices": (take([0, 0, 1, 1, 2, 2]), "reshape broadcast reshape"),
    "unevenly repeated indices": (take([0, 0, 0, 1, 2, 2]), "gather"),
    "iota as indices": (ops.gather(x, p.Iota(2)() + 1), "slice"),
    "even scatter": (ops.scatter("add", x, row, ops.constant([1])), "slice add setslice"),
    "repeated scatter": (ops.scatter("add", x, row, ops.constant([1, 1])), "broadcast scatter.add"),
    "one-hot scatter": (one_hot([0, 1, 2]), "reshape broadcast gather reshape broadcast eq select"),
    "scatter that skips a row": (one_hot([0, 2, 2]), "scatter.set"),
    "max of one": (ops.reduce("max", row, [0], keepdims=True), ""),
    "a sum of one starts from zero": (ops.reduce("add", row, [0], keepdims=True), "add"),
    "empty result": (-nothing, ""),
    "reduction of nothing": (ops.reduce("min", nothing, [1]), ""),
    "product over nothing": (ops.matmul(nothing, ops.transpose(nothing, (1, 0))), ""),
    "empty part": (ops.concat([nothing, x], 1), ""),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    node, wanted = CASES[name]
    graph = optimize(Graph([node]))
    assert steps(graph) == wanted
    before, after = evaluate([node, *graph.outputs], VALUES)
    assert np.all(distance(after, before) <= np.where(np.isnan(before), SIGN, 0))
    assert optimize(graph) is graph


def test_a_square_is_one_product():
    """Not compared with `np.power`, whose last bit depends on the processor."""
    graph = optimize(Graph([ops.binary("pow", x, 2)]))
    assert steps(graph) == "mul"
    square, product = evaluate([*graph.outputs, x * x], VALUES)
    assert square.tobytes() == product.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0.5, 2, 3, 4])
def test_expanded_powers_are_within_4_ulp_everywhere(dtype, exponent):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 256**size, 100_000, f"u{size}")
    with np.errstate(all="ignore"):
        bases = np.concatenate([bits.view(dtype), np.array(FLOATS).astype(dtype)])
        exact = np.power(bases.astype(float), np.full(len(bases), exponent)).astype(dtype)
        is_nan = np.isnan(exact)
    base = p.Input("base", Spec(bases.shape, dtype))()
    graph = optimize(Graph([ops.binary("pow", base, exponent)]))
    assert "pow" not in steps(graph)
    (result,) = evaluate(graph.outputs, {base: bases})
    apart = result.view(f"u{size}").astype(int) - exact.view(f"u{size}").astype(int)
    assert np.abs(apart[~is_nan]).max() <= 4
    assert np.all(distance(result, exact)[is_nan] <= SIGN)


def test_folding_makes_no_large_constant():
    line = ops.constant(np.arange(1000, dtype=np.float32))
    splat = ops.unary("exp", ops.full((1000, 1000), 2, "float32"))
    literal = ops.constant(np.ones((1000, 1000), np.float32))
    graph = optimize(Graph([ops.reshape(line, (1000, 1)) * line, splat, literal]))
    sizes = [node.spec.size for node in graph.nodes if isinstance(node.op, p.Constant)]
    assert sorted(sizes) == [1, 1, 1000, 1000]


@pytest.mark.parametrize("indices", [[3], [-4, 0], [0, 2, 1, 9]])
def test_a_constant_index_out_of_range_raises(indices):
    with origin("model.py:7"):
        graph = Graph([take(indices)])
    with pytest.raises(OutOfRangeError, match=r"model\.py:7.*out of range for an axis of size 3"):
        optimize(graph)
