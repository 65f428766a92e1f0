"""The primitives' evaluations define them, so they are checked against values worked out apart."""

import numpy as np
import pytest

from fusery.errors import ArgumentError, DTypeError, GraphError, OutOfRangeError, ShapeError
from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from fusery.graph.interpreter import evaluate, interpret
from fusery.graph.node import PRIMITIVES
from tests.compiler.properties.random_graphs import random_case

NAN, INF = np.nan, np.inf


def value_of(op, *operands):
    return evaluate([op(*map(ops.constant, operands))], {})[0]


def test_every_primitive_evaluates_to_the_type_that_it_infers():
    met = {p.Watch, p.StopGradient, p.StraightThrough, p.Gradient, p.Tangent}  # tested apart
    met |= {p.SizeValue, p.DefineSize, p.Require}  # and so have open sizes
    met |= {control.Loop, control.Cond, control.Map, p.Result, p.Blank}  # and loops
    met |= {p.Pairs, p.Fourier}  # and complex numbers
    met |= {p.Assert, p.Factor, p.Solve, p.PseudoInverse}  # and np.linalg
    met |= {p.Suppress}  # which ONNX Runtime judges
    for seed in range(150):
        case = random_case(seed)
        for node, value in zip(case.graph.nodes, evaluate(case.graph.nodes, case.values)):
            assert (value.shape, value.dtype) == (node.shape, node.dtype), node
            met.add(type(node.op))
    assert met == set(PRIMITIVES.values())


@pytest.mark.parametrize(
    ("op", "operands", "wanted"),
    [
        (p.Binary("div"), ([-7, 7, 7, -(2**63)], [2, -2, 0, -1]), [-3, -3, 0, -(2**63)]),
        (p.Binary("pow"), ([2, -1, 1, 0, 3], [-1, -3, -2, -1, 2]), [0, -1, 1, 0, 9]),
        (p.Binary("pow"), ([-INF, -8.0], [0.5, 0.5]), [INF, NAN]),
        (p.Cast(np.dtype("int8")), ([NAN, INF, -300.0, -1.9],), [0, 127, -128, -1]),
        (p.Cast(np.dtype("uint64")), ([2.0**64, -1.0],), [2**64 - 1, 0]),
        (p.Bitcast(np.dtype("int64")), ([-0.0],), [-(2**63)]),
        (p.Slice((4,), (3,), (-2,)), ([0, 1, 2, 3, 4],), [4, 2, 0]),
        (p.SetSlice((3,), (-3,)), ([0, 0, 0, 0], [1, 2]), [2, 0, 0, 1]),
        (p.Reduce("max", (1,)), (np.zeros((1, 0)),), [[-INF]]),
        (p.Scan("max", 0), ([1, NAN, 2],), [1, NAN, NAN]),
        (p.ArgSort(0), ([NAN, 1, 0.0, -0.0, 1],), [2, 3, 1, 4, 0]),
        (p.Gather(), ([[1, 2], [3, 4]], [-1, 0], [0, 1]), [3, 2]),
        (p.Scatter("set"), ([0, 0], [1, 2, 3], [1, 0, -1]), [2, 3]),
        (p.Scatter("add"), ([0, 0], [1, 2, 3], [1, 0, -1]), [2, 4]),
        (p.Windows((2,), (2,), (3,)), (np.arange(6),), [[0, 3], [2, 5]]),
        (p.Pool("max", (2,), (2,), (1,), (1,), (0,)), ([-5, -3, -4],), [-5, -3]),
        (p.Conv((1,), (1,), (1,), (-1,), (2,)), ([[[1, 2, 3]]], [[[1, 10]]]), [[[10, 1, 20, 2]]]),
        (p.Conv((1,), (1,), (0,), (0,), (1,), 2), ([[[1], [2]]], [[[3]], [[4]]]), [[[3], [8]]]),
    ],
    ids=lambda value: getattr(value, "tag", ""),
)
def test_evaluation(op, operands, wanted):
    result = value_of(op, *operands)
    np.testing.assert_array_equal(result, np.array(wanted, result.dtype), strict=True)


@pytest.mark.parametrize(
    ("op", "specs", "error", "words"),
    [
        (p.Unary("sin"), [Spec(2, "int32")], DTypeError, "takes float"),
        (p.Binary("add"), [Spec(2), Spec(3)], ShapeError, "broadcast them"),
        (p.Binary("add"), [Spec(2), Spec(2, "float64")], DTypeError, "one dtype"),
        (p.Reshape((4,)), [Spec(3)], ShapeError, "3 elements against 4"),
        (p.Transpose((0, 0)), [Spec((2, 2))], ShapeError, "each axis"),
        (p.Slice((1,), (2,), (2,)), [Spec(3)], ShapeError, "do not fit"),
        (p.Reduce("add", (1, 0)), [Spec((2, 2))], ShapeError, "ascending"),
        (p.MatMul(), [Spec((2, 3)), Spec((4, 3))], ShapeError, "transpose the right operand"),
        (p.Gather(), [Spec(2), Spec(2, "int32")], DTypeError, "int64"),
        (p.Windows((4,), (1,), (1,)), [Spec(3)], ShapeError, "does not fit"),
        (p.Gradient(), [Spec(2), Spec(2), Spec(3)], GraphError, "cotangent"),
    ],
    ids=lambda value: getattr(value, "tag", ""),
)
def test_a_type_error_names_the_line_and_the_fault(op, specs, error, words):
    with pytest.raises(error, match=words) as caught:
        op(*[p.Input("x", spec)() for spec in specs])
    assert caught.value.where.startswith("test_graph_primitives.py:")


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(OutOfRangeError, match=f"index {index} is out of range"):
        value_of(p.Gather(), [1, 2], [index])


def test_the_interpreter_checks_its_arguments():
    graph = Graph([-p.Input("x", Spec(2))()])
    with pytest.raises(ArgumentError, match=r"must be f32\[2\], not f64\[2\]"):
        interpret(graph, np.zeros(2))
