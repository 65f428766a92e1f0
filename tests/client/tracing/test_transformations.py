"""vmap, jvp, jacobian and hessian against JAX's, alone and in each other."""

import numpy as np
import pytest

import fusery as fy
from fusery import nn, trees
from fusery.errors import ArgumentError, DTypeError, ShapeError, TraceError
from fusery.graph import primitives as p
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


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_against_jax(name):
    import jax

    make, *arguments = CASES[name]
    with jax.enable_x64():
        wanted = jax.tree.leaves(jax.jit(make(jax, jax.numpy))(*arguments))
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


def pendulum(parameters, y, steps):
    def slope(y):
        return np.array([y[1], -parameters[0] * np.sin(y[0]) - parameters[1] * y[1]])

    for _ in range(steps):
        k1 = slope(y)
        k2 = slope(y + 5e-4 * k1)
        k3 = slope(y + 5e-4 * k2)
        y = y + 1e-3 / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + 1e-3 * k3))
    return y @ y


def equilibrium(w, b, tolerance):
    x, change = np.zeros_like(b), 1.0
    while change > tolerance:
        new = np.tanh(w @ x / 8 + b)
        x, change = new, np.abs(new - x).max()
    return np.sum(x**3)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        pytest.param(pendulum, (np.array([9.8, 0.1]), np.array([1.0, 0]), 10_000), id="ode"),
        pytest.param(equilibrium, (normal(6, 6), normal(6), 1e-14), marks=pytest.mark.slow),
    ],
)
def test_long_loops_against_central_differences(function, arguments):
    (x, *rest), value, gradient = arguments, fy.jit(function), fy.grad(function)
    direction = normal(*x.shape)
    high, low = (value(x + step * direction, *rest) for step in (1e-6, -1e-6))
    assert np.vdot(gradient(x, *rest), direction) == pytest.approx((high - low) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_a_hessian_through_a_long_loop():
    x, rest = np.array([9.8, 0.1]), (np.array([1.0, 0]), 10_000)
    gradient = fy.grad(pendulum)
    rows = [(gradient(x + dx, *rest) - gradient(x - dx, *rest)) / 2e-6 for dx in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(fy.hessian(pendulum)(x, *rest), rows, rtol=1e-6)
    twice = fy.grad(lambda x, *rest: gradient(x, *rest)[0])
    np.testing.assert_allclose(twice(x, *rest), rows[0], rtol=1e-6)


@pytest.mark.parametrize("shared", [False, True])
def test_a_branch_gives_no_nan_to_the_examples_that_do_not_take_it(shared):
    def piecewise(x, w):
        return fy.cond(x[0] > 0, lambda: np.sqrt(w if shared else x[0]) * x, lambda: w * x)

    def total(x, w):
        return fy.vmap(piecewise, (0, None))(x, w).sum()

    x, w = np.array([[-4 if shared else 4, 2.0], [-1, 3]]), np.float64(-2)
    by_x, by_w = optimized(fy.grad(total, (0, 1)), x, w)
    assert by_x.tolist() == [[-2, -2] if shared else [3.5, 2], [-2, -2]]
    assert by_w == (0 if shared else 2)


def guarded_root(a, table, i):
    """Each branch fails, or gives NaN, for the examples that do not take it."""
    if a < 0:
        return np.log(-a) * table[i]
    if a == 99:
        raise ValueError("not that one")
    x = a
    while abs(x * x - a) > 1e-13:
        x = (x + a / x) / 2
    return x + np.sqrt(a)


@pytest.mark.slow
def test_each_example_takes_its_own_way():
    a, table, i = np.array([4, -2, 0.25, -1]), np.array([3.0, 5]), np.array([9, 0, 9, 1])
    each = fy.vmap(guarded_root, (0, None, 0))
    np.testing.assert_allclose(each(a, table, i), [4, 3 * np.log(2), 1, 0])
    wanted = [0.5, -1.5, 2, -5]
    np.testing.assert_allclose(fy.grad(lambda a: each(a, table, i).sum())(a), wanted)
    np.testing.assert_allclose(fy.vmap(fy.grad(guarded_root), (0, None, 0))(a, table, i), wanted)
    np.testing.assert_allclose(fy.jvp(lambda a: each(a, table, i), (a,), (np.ones(4),))[1], wanted)
    with pytest.raises(IndexError):
        each(-a, table, i)
    with pytest.raises(ValueError, match="not that one"):
        each(np.array([4, -2, 99, -1.0]), table, i)


@pytest.mark.slow
def test_examples_that_share_a_matrix_converge_at_their_own_pace():
    w, b = normal(6, 6), normal(5, 6) * np.array([[0], [0.1], [1], [3], [9]])
    each = fy.vmap(equilibrium, (None, 0, None))
    np.testing.assert_allclose(each(w, b, 1e-3), [equilibrium(w, row, 1e-3) for row in b])
    alone = [fy.grad(equilibrium)(w, row, 1e-3) for row in b]
    np.testing.assert_allclose(fy.grad(lambda w: each(w, b, 1e-3).sum())(w), sum(alone))
    np.testing.assert_allclose(fy.vmap(fy.grad(equilibrium), (None, 0, None))(w, b, 1e-3), alone)


def test_a_stencil_goes_back_in_one_pass():
    def diffuse(u):
        u = u.copy()
        for _ in range(40):
            u[1:-1] += 0.2 * (u[2:] + u[:-2] - 2 * u[1:-1]) / 3
        return np.sum(u**2)

    graph, u = optimize(fy.trace(fy.grad(diffuse), normal(300))), normal(300)
    backward = [node for node in graph.nodes if node.op.bodies][-1].op.bodies[0]
    assert sum(isinstance(node.op, p.SetSlice) for node in backward.nodes) == 1
    direction = normal(1, 300)[0]
    slope = (diffuse(u + direction) - diffuse(u - direction)) / 2
    assert np.vdot(*interpret(graph, u), direction) == pytest.approx(slope)


def test_a_banded_hessian_is_one_formula():
    def valley(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + np.sin(x[::-2]).sum())

    x = normal(40)
    beside = np.diag(-400 * x[:-1], 1)
    along = np.r_[1200 * x[:-1] ** 2 - 400 * x[1:], 0] + np.r_[0, np.full(39, 200)]
    wanted = beside + beside.T + np.diag(along - 39 * np.sin(x) * (np.arange(40) % 2))
    np.testing.assert_allclose(*optimized(fy.hessian(valley), x), wanted, atol=1e-10)
    graph = optimize(fy.trace(fy.hessian(lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2)), x))
    assert {type(x.op) for x in graph.nodes if x.spec.size > 40}.isdisjoint(
        [p.SetSlice, p.Transpose]
    )


def written(x, *shared):
    (x, *shared)[-1][0] = x[1]
    return x


REFUSED = {
    "numbers of examples differ: 'x' has 5, 'y' has 2": (ShapeError, fy.vmap(pair(np), (0, 1))),
    "axis 2 of 'x'": (ShapeError, fy.vmap(pair(np), 2)),
    "needs an argument": (ArgumentError, fy.vmap(pair(np), None)),
    r"in_axes has \(0,\) where there are 2": (ArgumentError, fy.vmap(pair(np), (0,))),
    "depends on the example": (ArgumentError, fy.vmap(pair(np), out_axes=None)),
    "differ in shape": (ShapeError, fy.vmap(lambda x, y: np.flatnonzero(x))),
    "writes to": (TraceError, fy.vmap(lambda x, y: written(x))),
    "all examples share": (TraceError, lambda x, y: fy.vmap(written, (0, None))(y, x * 2)),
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
