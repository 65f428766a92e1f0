"""Gradient rules on the interpreter: against finite differences, and at ties, kinks and zeros."""

import numpy as np
import pytest

from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import interpret
from fusery.graph.node import PRIMITIVES
from fusery_compiler.autodiff import REVERSALS, RULES
from fusery_compiler.passes import optimize
from tests.compiler.properties.checks import gradient_error, gradients, run_optimized, tangent_error
from tests.compiler.properties.random_graphs import case_of


def uniform(*shape):
    return np.random.default_rng(shape).uniform(0.2, 0.9, shape)


def inputs_for(arrays):
    arrays = [np.asarray(array, float) for array in arrays]
    return {p.Input(f"x{i}", Spec(a.shape, a.dtype))(): a for i, a in enumerate(arrays)}


def check_two_orders(function, *arrays):
    values = inputs_for(arrays)
    case = case_of([function(*values)], values)
    assert gradient_error(case, run_optimized) < 1e-6
    assert gradient_error(gradients(case, seed=1)[2], run_optimized) < 1e-6
    assert tangent_error(case) < 1e-12


def grad(function, x):
    watched = p.Watch()(x)
    result = function(watched)
    return p.Gradient()(watched, result, ops.full_like(result, 1))


def test_every_primitive_with_a_float_result_has_a_rule():
    leaves, integers = (
        {p.Input, p.Constant, p.Blank, p.Iota},
        {p.Compare, p.ArgSort, p.Suppress, p.Assert},
    )
    sizes, gone_by_then = {p.SizeValue, p.DefineSize}, {p.Gradient, p.Tangent, control.Map, p.Pairs}
    without = set(PRIMITIVES.values()) - {*RULES, *REVERSALS, p.Result}
    assert without == leaves | integers | sizes | gone_by_then | {p.StopGradient}


@pytest.mark.parametrize("fn", [fn for fn in p.UNARY if "f" in p.UNARY[fn].kinds])
def test_unary(fn):
    check_two_orders(p.Unary(fn), uniform(5) + (fn == "acosh"))


@pytest.mark.parametrize("fn", [fn for fn in p.BINARY if "f" in p.BINARY[fn].kinds])
def test_binary(fn):
    check_two_orders(p.Binary(fn), [0.7, 2.3, 1.1, 0.4], [1.9, -0.6, 0.3, -1.5])


REPEATED = ops.constant([2, 0, 2, -1, 0])
WITH_ZEROS = [[2, 0, 3, 0.5, 4], [0, 2, 0, 3, 1], [1, 2, 3, 4, 5]]
CASES = {
    "product with zeros": (p.Reduce("mul", (1,)), WITH_ZEROS),
    "product over two axes": (p.Reduce("mul", (0, 1)), [[2, 0], [3, 4]]),
    "cumprod with zeros": (p.Scan("mul", 1), WITH_ZEROS),
    "cummax": (p.Scan("max", 0), uniform(9, 2)),
    "gather": (lambda x: ops.gather(x, REPEATED), uniform(3, 2)),
    "scatter set": (lambda x, u: ops.scatter("set", x, u, REPEATED), uniform(3), uniform(5)),
    "scatter max": (lambda x, u: ops.scatter("max", x, u, REPEATED), uniform(3), uniform(5)),
    "scatter mul": (lambda x, u: ops.scatter("mul", x, u, REPEATED), uniform(3), [0, 2, 3, 0, 0]),
    "overlapping slices": (lambda x: ops.flip(x, [0]) * ops.pad(x, [-1], [1]) + x, uniform(4)),
    "long windows": (p.Windows((20, 2), (2, 1), (1, 2)), uniform(2, 70, 4)),
    "few windows": (p.Windows((5,), (1,), (2,)), uniform(10)),
    "windows with gaps": (p.Windows((2, 2), (4, 2), (2, 1)), uniform(9, 5)),
    "max pool": (p.Pool("max", (3, 2), (2, 2), (1, 2), (1, 0), (1, 1)), uniform(2, 7, 6)),
    "sum pool": (p.Pool("add", (2, 3), (2, 1), (1, 1), (1, -1), (0, 2)), uniform(5, 6)),
    "conv": (
        p.Conv((2, 3), (2, 1), (3, -1), (0, 2), (1, 2), groups=2),
        uniform(2, 4, 8, 5),
        uniform(6, 2, 2, 3),
    ),
    "shared right matrix": (ops.matmul, uniform(2, 3, 4, 5), uniform(3, 5, 2)),
    "shared left matrix": (ops.matmul, uniform(2, 1, 4, 5), uniform(2, 3, 5, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_finite_differences(name):
    check_two_orders(*CASES[name])


TILES = p.Pool("max", (2,), (2,), (1,), (0,), (0,))
CONVENTIONS = {
    "abs at 0": (p.Unary("abs"), [-1, 0, 1], [-1, 1, 1]),
    "max in a tie": (lambda x: ops.binary("max", x, 0), [-1, 0, 1], [0, 0.5, 1]),
    "reduced ties": (p.Reduce("max", (0,)), [3, 1, 3, 3, 3], [0.25, 0, 0.25, 0.25, 0.25]),
    "pooled ties": (TILES, [1, 1, 0, 2], [1, 0, 0, 1]),
    "scattered ties": (
        lambda x: ops.scatter("max", x, x, ops.constant([0, 0])),
        [1, 1],
        [2 / 3, 4 / 3],
    ),
    "x ** x at 0": (lambda x: ops.binary("pow", x, x), [0], [0]),
    "0 ** x": (lambda x: ops.binary("pow", 0, x), [2], [0]),
    "negative base": (lambda x: ops.binary("pow", x, 5), [-2, 0], [80, 0]),
    "hypot at the origin": (lambda x: ops.binary("hypot", x, 0), [0], [0.5]),
    "cumprod past an overflow": (
        p.Scan("mul", 0),
        [1e-300, 1e200, 1e200, 0],
        [np.inf, 1e-100, 1e-100, 1e100],
    ),
    "through half precision": (lambda x: ops.cast(x, "float16") * 3, [0.1], [3]),
    "through an integer": (lambda x: ops.cast(ops.cast(x, "int8"), x.dtype) * x, [2.5], [2]),
    "stopped": (lambda x: x * p.StopGradient()(x), [3], [3]),
    "unused": (lambda x: ops.full_like(x, 1), [3], [0]),
    "empty": (lambda x: ops.reduce("add", x), [], []),
    "third order": (lambda x: grad(lambda y: grad(lambda z: z * z * z * z, y), x), [2], [48]),
    "closed over": (lambda x: x * grad(lambda y: x + y, x), [1], [1]),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_convention(name):
    function, at, wanted = CONVENTIONS[name]
    ((x, value),) = inputs_for([at]).items()
    (result,) = interpret(optimize(Graph([grad(function, x)], [x])), value)
    np.testing.assert_allclose(result, wanted, rtol=1e-12)


def backward_graph(function, *shapes):
    values = inputs_for(uniform(*shape) for shape in shapes)
    return optimize(gradients(case_of([function(*values)], values), seed=0)[2].graph)


def test_gradients_of_one_result_share_a_backward_pass_without_stacks_of_products():
    graph = backward_graph(
        lambda x, a, b: ops.matmul(ops.matmul(x, a), b), (7, 2, 3), (3, 4), (4, 5)
    )
    products = [node.shape for node in graph.nodes if isinstance(node.op, p.MatMul)]
    assert sorted(products) == [(3, 4), (4, 5), (7, 2, 3), (7, 2, 4), (7, 2, 4)]
    assert not any(isinstance(node.op, p.Reduce) for node in graph.nodes)


def test_pooling_over_tiles_needs_no_padding_or_scatter():
    graph = backward_graph(TILES, (3, 8))
    assert not any(isinstance(node.op, p.SetSlice | p.Scatter) for node in graph.nodes)
