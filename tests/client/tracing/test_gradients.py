"""How gradients are asked for. The compiler's tests check each primitive's rule."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusery as fy
from tests.numpy_checks import assert_same

X = np.array([1, 2, 3], "f4")


def test_arguments_nest_and_are_chosen_by_argnums():
    def loss(params, x, unused):
        return (params["w"] * x).sum() + params["b"][0] ** 2

    params = {"w": X * 2, "b": [3.0]}
    value, gradients = fy.value_and_grad(loss, (0, -2, 2))(params, X, X)
    assert value == 37
    assert_same(gradients, ({"w": X, "b": [6.0]}, X * 2, X * 0))


def test_a_dataclass_has_a_gradient_for_its_floats():
    @dataclasses.dataclass
    class Line:
        slope: np.ndarray
        offset: float

    gradient = fy.grad(lambda line: (line.slope * X + line.offset).sum())(Line(X, 5.0))
    assert type(gradient) is Line and gradient.offset == 3
    assert_array_equal(gradient.slope, X)


def test_aux():
    def loss(x):
        return (x * x).sum(), {"double": x * 2}

    assert_same(fy.grad(loss, has_aux=True)(X), (2 * X, {"double": 2 * X}))
    assert_same(fy.value_and_grad(loss, has_aux=True)(X), (loss(X), 2 * X))


def test_higher_orders():
    assert_allclose(fy.grad(fy.grad(fy.grad(np.sin)))(0.5), -np.cos(0.5))
    assert_allclose(fy.grad(fy.grad(lambda x: np.logaddexp(0, x)))(0.0), 0.25)


def test_a_captured_value_is_not_the_argument_that_equals_it():
    assert_array_equal(fy.grad(lambda x: (x * X).sum())(X), X)
    assert fy.grad(lambda x: x * fy.grad(lambda y: x + y)(x))(1.0) == 1


def test_stop_gradient():
    assert_array_equal(fy.grad(lambda x: (x * fy.stop_gradient({"x": x})["x"]).sum())(X), X)
    assert fy.stop_gradient(X) is X


def test_inside_jit_it_is_one_program(graphs):
    step = fy.jit(lambda w, rate: w - rate * fy.grad(lambda w: (w * w).sum())(w))
    assert_array_equal(step(X, 0.25), X / 2)
    assert_array_equal(step(X, 0.5), X * 0)
    assert len(graphs) == 1


def test_through_writes_and_repeated_indices():
    def loss(x):
        z = np.zeros(4, "f4")
        z[1:] = x[[0, 0, 2]]
        z[::2] *= 5
        return z.sum()

    assert_array_equal(fy.grad(loss)(X), [6, 0, 1])


def test_an_integer_argument_may_count_a_loop():
    gradient = fy.grad(lambda x, n: sum(x for _ in range(n)).sum())
    assert_array_equal([gradient(X, 2), gradient(X, 3)], [[2] * 3, [3] * 3])


def test_vjp(traces):
    def f(x, y):
        return {"product": x * y, "order": x.argsort(), "sum": x.sum()}

    for k in (1, 2):
        x = X * k
        value, pullback = fy.vjp(f, x, X)
        assert_same(value, f(x, X))
        x[:] = 0  # too late to matter
        assert_same(pullback({"sum": 1.0, "product": X, "order": X}), (X * X + 1, X * X * k))
    assert len(traces) == 2
    assert_array_equal(fy.jit(lambda x: fy.vjp(np.square, x)[1](x)[0])(X), 2 * X * X)


def test_node_by_node():
    w = fy.parameter("w", 3)
    graph = fy.Graph([fy.grad(lambda w: (w * w * X).sum())(w)])
    assert_array_equal(fy.Client().compile(graph).load()(X), 2 * X * X)


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        ("scalar result, not f32.3.*sum it", lambda: fy.grad(lambda x: x)(X)),
        ("float scalar", lambda: fy.grad(lambda x: x.argmax())(X)),
        ("has_aux=True", lambda: fy.grad(lambda x: (x.sum(), x))(X)),
        ("a pair", lambda: fy.grad(lambda x: x.sum(), has_aux=True)(X)),
        ("by 'x', which holds i64", lambda: fy.grad(lambda x: x * 1.0)(2)),
        ("argnums has 1", lambda: fy.grad(lambda x: x.sum(), 1)(X)),
        ("cotangent of shape", lambda: fy.vjp(np.square, X)[1](X[:2])),
        ("must nest", lambda: fy.vjp(np.square, X)[1]([X])),
        ("item", lambda: fy.jit(lambda: fy.grad(lambda x: x.item())(np.float64(1)))()),
    ],
)
def test_bad_use(pattern, call):
    with pytest.raises(fy.FuseryError, match=f"(?s)test_gradients.py.*{pattern}"):
        call()
