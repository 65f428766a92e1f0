"""vmap, jvp, jacobian and hessian against JAX's, alone and in each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusery as fy
from fusery import nn, trees
from fusery.errors import ArgumentError, DTypeError, ShapeError, TraceError
from fusery.graph.interpreter import interpret
from fusery_compiler.passes import optimize


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def optimized(function, *arguments, specs=None):
    graph = fy.trace(function, *(specs or arguments))
    return interpret(optimize(graph), *trees.flatten(arguments)[0])


def loss(xp):
    def of(parameters, x, y):
        hidden = xp.tanh(x @ parameters["a"] + parameters["b"])
        return xp.sum((hidden @ parameters["c"] - y) ** 2)

    return of


def pair(xp):
    return lambda x, y: {"p": xp.cumsum(x * y[0]) ** 2, "q": (xp.sin(x).sum() * y, 2.0 * x[0])}


PARAMETERS = {"a": normal(3, 4), "b": normal(4), "c": normal(4, 2)}
X, Y = normal(5, 3), normal(5, 2)

# From a library and its NumPy, a function; and its arguments.
CASES = {
    "axes": (lambda f, xp: f.vmap(pair(xp), (1, None), {"p": -1, "q": (0, 0)}), X, Y[0]),
    "nested axes": (
        lambda f, xp: f.vmap(loss(xp), ({"a": None, "b": 1, "c": None}, 0, 0)),
        *(PARAMETERS | {"b": normal(4, 5)}, X, Y),
    ),
    "keywords": (lambda f, xp: lambda x, y: f.vmap(pair(xp), None)(x=x, y=y), X, Y),
    "shared results": (lambda f, xp: f.vmap(lambda x, y: (y * 2, y), (0, None), (None, 1)), X, Y),
    "vmap of vmap": (lambda f, xp: f.vmap(f.vmap(pair(xp), (None, 0)), (0, None)), X, Y),
    "a captured example": (lambda f, xp: f.vmap(lambda x: f.vmap(lambda y: x * y)(x[:2])), X),
    "per-example gradients": (
        lambda f, xp: f.vmap(f.value_and_grad(loss(xp)), (None, 0, 0)),
        *(PARAMETERS, X, Y),
    ),
    "grad of vmap of grad": (
        lambda f, xp: f.grad(lambda *a: f.vmap(f.grad(loss(xp)), (None, 0, 0))(*a)["a"].var()),
        *(PARAMETERS, X, Y),
    ),
    "vmap of a pullback": (lambda f, xp: lambda x: f.vmap(f.vjp(xp.cumprod, x[0])[1])(x), X),
    "jvp": (lambda f, xp: lambda x, y: f.jvp(pair(xp), (x[0], y[0]), (x[1], y[1])), X, Y),
    "jvp of jvp": (
        lambda f, xp: (
            lambda x: f.jvp(lambda a: f.jvp(lambda b: a * xp.sin(b), (a,), (a,))[1], (x,), (x,))
        ),
        X,
    ),
    "grad of jvp": (lambda f, xp: f.grad(lambda x: f.jvp(xp.prod, (x,), (x * x,))[1]), X),
    "complex jvp": (lambda f, xp: lambda z: f.jvp(lambda z: z * abs(z), (z,), (z * z,)), X + 1j),
    "columns": (lambda f, xp: f.jacobian(pair(xp), (0, 1)), X[0], Y[0]),
    "rows": (lambda f, xp: f.jacobian(lambda x, y: [x[0] * y.sum(), x[1, 1]], (1, 0)), X, Y),
    "aux": (lambda f, xp: f.hessian(lambda x: (xp.prod(x), x * 2), has_aux=True), X[0]),
    "hessian": (lambda f, xp: f.hessian(loss(xp), (0, 1)), PARAMETERS, X, Y),
    "mixed": (lambda f, xp: f.jacobian(f.grad(loss(xp), 1), 2), PARAMETERS, X, Y),
    "vmap of hessian": (
        lambda f, xp: f.vmap(f.hessian(loss(xp), 1), (None, 0, 0)),
        PARAMETERS,
        X,
        Y,
    ),
    "jacobian of vmap": (lambda f, xp: f.jacobian(f.vmap(f.jit(pair(xp)))), X, Y),
}
QUICK = ("axes", "per-example gradients", "jvp", "columns", "rows", "aux")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_against_jax(name):
    make, *arguments = CASES[name]
    with jax.enable_x64():
        wanted = jax.tree.leaves(jax.jit(make(jax, jnp))(*arguments))
    for found, each in zip(optimized(make(fy, np), *arguments), wanted, strict=True):
        np.testing.assert_allclose(found, each, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", ["axes", "per-example gradients", "rows", "jacobian of vmap"])
def test_open_sizes(name):
    make, *arguments = CASES[name]
    n, function = fy.Dim("n", 64), make(fy, np)
    specs = [fy.Spec((n, x.shape[1]), x.dtype) if x is X or x is Y else x for x in arguments]
    found = optimized(function, *arguments, specs=specs)
    for each, wanted in zip(found, optimized(function, *arguments), strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-12, strict=True)


def test_they_are_compiled_when_called():
    x = np.float32([1, 2, 3])
    assert fy.hessian(lambda x: np.sum(x**3))(x).tolist() == np.diag(6 * x).tolist()
    assert fy.vmap(fy.grad(lambda a, k: a**k), (0, None))(x, 2).tolist() == [2, 4, 6]
    assert fy.jvp(lambda a: (a * a, a), (3.0,), (2.0,), has_aux=True) == (9, 12, 3)


def test_a_module_has_a_gradient_for_each_example():
    model, x = nn.GraphModule(fy.trace(nn.Linear(3, 1), fy.Spec(3))), X.astype("float32")
    each = fy.vmap(fy.grad(lambda model, row: model(row).sum()), (None, 0))
    assert any(
        np.array_equal(found, x[:, None]) for found in optimized(lambda x: each(model, x), x)
    )


def test_an_example_may_slice_at_its_own_place():
    window = fy.vmap(fy.grad(lambda x, i: np.sum(x[i : i + 2] ** 2)))
    (found,) = optimized(window, np.ones((2, 3)), np.array([1, 0]))
    assert found.tolist() == [[0, 2, 2], [2, 2, 0]]


def written(x):
    x[0] = 1
    return x


REFUSED = {
    "numbers of examples differ: 'x' has 5, 'y' has 2": (ShapeError, fy.vmap(pair(np), (0, 1))),
    "axis 2 of 'x'": (ShapeError, fy.vmap(pair(np), 2)),
    "needs an argument": (ArgumentError, fy.vmap(pair(np), None)),
    r"in_axes has \(0,\) where there are 2": (ArgumentError, fy.vmap(pair(np), (0,))),
    "depends on the example": (ArgumentError, fy.vmap(pair(np), out_axes=None)),
    "differ in shape": (ShapeError, fy.vmap(lambda x, y: np.flatnonzero(x))),
    "writes to": (TraceError, fy.vmap(lambda x, y: written(x))),
    "tuple of arguments": (ArgumentError, lambda x, y: fy.jvp(np.sin, x, x)),
    "cannot have a tangent": (ShapeError, lambda x, y: fy.jvp(np.sin, (x,), (y,))),
    "tangent must nest": (ShapeError, lambda x, y: fy.jvp(np.sin, (x,), (x, x))),
    "capture it": (DTypeError, lambda x, y: fy.jvp(np.sin, (x > 0,), (x,))),
    "real float results": (DTypeError, fy.jacobian(lambda x, y: x > 0)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    error, function = REFUSED[message]
    with pytest.raises(error, match=message):
        fy.trace(function, X, Y)
