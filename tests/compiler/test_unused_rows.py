"""A product computes only the row that is kept."""

import numpy as np
import pytest

import fusery as fy
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import MatMul
from fusery_compiler.passes.pipeline import optimize
from fusery_compiler.planner.rows import skip_unused_rows
from tests.compiling import check_results

RANDOM = np.random.default_rng(0)
W, STACK, BIAS, X = (RANDOM.normal(size=shape) for shape in [(4, 6), (3, 4, 6), (5, 6), (3, 5, 4)])
N = fy.Dim("n", 9)


@pytest.mark.parametrize(
    ("function", "length", "computed"),
    [
        (lambda x: (x[0] @ W)[-1], N, 6),
        (lambda x: np.tanh(x[:1] @ W + BIAS[0])[:, -1], N, 6),
        (lambda x: (x @ STACK + BIAS)[:, 2], 5, 3 * 6),
        (lambda x: (x @ STACK)[1], 5, 5 * 6),
        (lambda x: (W.T @ x[0].T).T[3], 5, 6),
        (lambda x: np.square(x[0] @ W).reshape(5, 2, 3).swapaxes(0, 2)[..., 1], 5, 6),
        (lambda x: (x[0] @ W)[:, 1], 5, 5 * 6),
        (lambda x: (x[0] @ W).reshape(6, 5)[1], 5, 5 * 6),
        (lambda x: ((y := x[0] @ W)[-1], y), 5, 5 * 6),
    ],
)
def test_one_row_is_computed_if_nothing_needs_the_others(function, length, computed):
    graph = skip_unused_rows(optimize(fy.trace(function, fy.Spec((3, length, 4), X.dtype))))
    assert [node.spec.size for node in graph.nodes if isinstance(node.op, MatMul)] == [computed]
    wanted = function(X)
    check_results(interpret(graph, X), wanted if isinstance(wanted, tuple) else [wanted])
