"""The one kernel that packs weights of many shapes."""

from itertools import pairwise

import numpy as np
import pytest

import fusery as fy
from fusery import runtime
from fusery_compiler.ir import procedure_text
from fusery_compiler.planner import copies
from tests.compiling import artifact_of, plan_of

WIDTHS = [5, 70, 33, 128, 17, 96, 50]


def chain(widths, dtype="float32"):
    """Its weights lie in rows, in columns and backwards, and end in partial panels."""
    random = np.random.default_rng(0)
    weights = [random.normal(0, 0.2, shape).astype(dtype) for shape in pairwise(widths)]
    weights[1::2] = [np.ascontiguousarray(w.T) for w in weights[1::2]]

    def layers(x):
        for i, w in enumerate(map(fy.asarray, weights)):
            x = x @ (w.T if i % 2 else w[::-1])
        return x

    return fy.trace(layers, fy.Spec((20, widths[0]), dtype))


def kernels_at_load(graph):
    plan = plan_of(graph)
    sources = {plan.kernels[step.kernel] for step in plan.prepare}
    return sorted(map(procedure_text.is_procedure, sources))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_many_shapes_share_one_kernel_that_packs_as_their_own_would(dtype, monkeypatch):
    def prepared():
        return runtime.load(artifact_of(graph), graph.binding, graph.weights).prepared.tobytes()

    graph = chain(WIDTHS, dtype)
    assert kernels_at_load(graph) == [True]
    shared = prepared()
    monkeypatch.setattr(copies, "_ENOUGH_SHAPES", 100)
    assert not any(kernels_at_load(graph))
    assert shared == prepared()


def test_few_shapes_and_large_ones_keep_their_own_kernels():
    assert not any(kernels_at_load(chain(WIDTHS[:2])))
    assert kernels_at_load(chain([*WIDTHS, 4096, 2304])) == [False, True]
