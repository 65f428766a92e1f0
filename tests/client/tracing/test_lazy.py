"""Lazy tensors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusery as fy
from fusery.graph import topological

X = np.array([1, -2, 3], "f4")


def test_nothing_runs_or_is_read_until_it_is_asked_for(graphs):
    a = X.copy()
    result = (fy.Tensor(a) + fy.Tensor(X)).relu()
    assert isinstance(result, fy.Tensor) and result.shape == (3,) and not graphs
    a[0] = 9
    assert_array_equal(result.numpy(), [10, 0, 6])
    assert_array_equal(result, [10, 0, 6])
    assert len(graphs) == 1 and fy.Tensor(a).numpy() is a


def test_numpy_and_python_take_them():
    t = fy.Tensor([1.0, -2.0, 3.0])
    assert float(np.sum(X * t)) == 14 and t.max() > 2 and f"{t.sum():.1f}" == "2.0"
    assert t[t > 0].tolist() == [1, 3]
    array = X.copy()
    array += t
    assert_array_equal(array, 2 * X)


def test_a_bad_index_fails_only_the_tensor_that_has_it():
    t = fy.Tensor(X) * 2
    bad = t[np.array([3])]
    assert_array_equal(t.numpy(), 2 * X)
    with pytest.raises(IndexError):
        bad.numpy()


def test_writes_are_recorded_and_spare_the_array():
    t = fy.Tensor(X)
    t[1:] += 1
    assert_array_equal([t.numpy(), X], [[1, -1, 4], [1, -2, 3]])


def test_a_loop_neither_recompiles_nor_grows(graphs):
    t, expected = fy.Tensor(X), X
    for step in range(1, 20):
        t, expected = t * 0.5 + fy.Tensor(X * step) / step, expected * 0.5 + X
        assert_allclose(t.numpy(), expected, rtol=1e-6)
    assert len(set(graphs)) == 1 and len(topological([t.node])) == 1


def test_nor_does_state_that_is_never_asked_for(graphs):
    w, expected = fy.Tensor(X), X
    for _ in range(20):
        loss = (w * w).sum()
        w = w - 0.25 * w
        assert_allclose(loss.numpy(), (expected * expected).sum(), rtol=1e-5)
        expected = expected * 0.75
        assert len(topological([w.node])) < 10
    assert len(set(graphs)) <= 2


def test_jit_and_grad_take_and_capture_them():
    t = fy.Tensor(X) * 2
    assert_array_equal(fy.grad(lambda x: (x * x).sum())(t).numpy(), 4 * X)
    f = fy.jit(lambda x: x + t)
    assert_array_equal(f(X), 3 * X)
    t = fy.Tensor(X) * 3
    assert_array_equal(f(X), 4 * X)


def test_evaluating_leaves_a_graph_under_construction_alone():
    doubled = fy.parameter("w", 3, value=X) * 2
    assert_array_equal(doubled.numpy(), 2 * X)
    assert list(fy.Graph([doubled]).weights) == ["w"]


def test_numpy_never_computes_for_them():
    with pytest.raises(fy.FuseryError, match=r"np\.unwrap is not supported"):
        np.unwrap(fy.Tensor(X))
