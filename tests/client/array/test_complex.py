"""Complex numbers: special values, views, Python's own, gradients and refusals."""

import cmath
import math

import numpy as np
import pytest

import fusery as fy
from fusery.graph import Graph, control, ops
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import UNARY, Input
from fusery_compiler.ir.procedure_text import is_procedure
from fusery_compiler.passes import optimize
from tests.compiling import check_compiled, plan_of
from tests.numpy_checks import assert_same, check, check_jit, in_numpy, optimized

RANDOM = np.random.default_rng(0)
Z = RANDOM.normal(size=(3, 5, 2)).view("c16")[..., 0]
FUNCTIONS = [each.numpy for each in UNARY.values() if "c" in each.kinds]


def grid(values, dtype):
    parts = np.array([*values, *(-x for x in values)], np.finfo(dtype).dtype)
    return np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel()


def finite_grid(dtype):
    limits = np.finfo(dtype)
    extremes = [
        limits.smallest_subnormal,
        limits.tiny,
        limits.tiny**0.5,
        limits.max**0.6,
        limits.max,
    ]
    return grid([0.0, 1e-9, 0.3, 0.8, 1, 1 + 4 * limits.eps, 2.5, 15, 40, 3e9, *extremes], dtype)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_functions_are_accurate_at_any_magnitude_and_on_either_side_of_a_cut(function, dtype):
    z, limits = finite_grid(dtype), np.finfo(dtype)
    if function is np.exp2:  # NumPy rounds z * log(2) too
        z = z[abs(z) < 3]
    ours = optimized(function, z)
    if function is np.log1p:  # which rounds 1 + z
        function, z = np.log, z.copy()
        z.real += 1
    exact = in_numpy(function, z if function is np.expm1 else z.astype(np.clongdouble))
    fits = (abs(exact.real) <= limits.max) & (abs(exact.imag) <= limits.max)
    assert not np.isfinite(ours[~fits]).any()
    error = abs(ours[fits] - exact[fits])
    assert (error <= 6 * limits.eps * abs(exact[fits]) + 4 * limits.smallest_subnormal).all()


@pytest.mark.parametrize("function", [np.sqrt, np.exp, np.log, np.abs, np.angle, np.sign])
def test_special_values_are_numpys(function):
    z = grid([0.0, 2, np.inf, np.nan], "c16")
    ours, expected = optimized(function, z), in_numpy(function, z)
    for got, want in ((ours.real, expected.real), (ours.imag, expected.imag)):
        either_sign = np.isnan(z) | np.isinf(z.imag)
        np.testing.assert_allclose(*(np.where(either_sign, abs(x), x) for x in (got, want)), 1e-15)


def test_arithmetic_has_numpys_special_values_and_division_its_bits():
    z = grid([0.0, 3, 1e-200, 7e200, np.inf, np.nan], "c16")
    for function in (np.add, np.subtract, np.divide, np.equal, np.not_equal):
        assert_same(optimized(function, z[:, None], z), in_numpy(function, z[:, None], z), True)


def test_whole_powers_are_multiplied_out():
    z = np.array([1 + 1j, 2 - 1j, 0, -1])

    def powers(z, n):
        return z**3, z**n, z**0, z ** np.array([2, -2, 1, 99]), np.power(z[:2], -2)

    for got, want in zip(optimized(powers, z, 5), in_numpy(powers, z, 5)):
        np.testing.assert_array_equal(got, want)


def test_a_magnitude_is_compared_without_a_root():
    def tests(z):
        return abs(z) > 2, abs(z) >= 5, abs(z) < 2, abs(z) <= 5

    z = grid([0.0, 2, 3, 4, np.nextafter(2, 3), 1e200, 1e-200, np.inf, np.nan], "c16")
    assert "hypot" not in str(optimize(fy.trace(tests, z)))
    assert_same(optimized(tests, z), in_numpy(tests, z))


def test_parts_are_views():
    def change(z):
        z = z.copy()
        x, floats = z.real, z.view(np.float64)
        z[0] *= 1j
        x[1:] += 2
        z.imag = x[::-1]
        z[2].imag[::2] = 7
        floats[1, 3] = 9
        z[z.real > 1] = z[z.real > 1].conj()
        return z, x, floats.view(complex), z.imag.strides, z.real.ravel()

    check(change, Z)


def test_python_numbers():
    def numbers(x, c, t):
        z = complex(x[0], t) * c + 1
        zeros = np.zeros(2, complex) + x.astype(complex)[:2]
        found = [cmath.exp(z), cmath.sqrt(t), *cmath.polar(z), cmath.rect(t, 2), complex(z, c)]
        return x * z, x * z.real, x * z.conjugate(), zeros, found, isinstance(z, complex), 1j

    check(numbers, Z.real[0].astype("f4"), 0.5 - 1j, -4.0)


def test_a_new_complex_number_needs_no_new_program():
    turn = fy.jit(lambda z, c: z * c)
    for c in (1j, 2 - 3j):
        assert_same(turn(Z.astype("c8"), c), Z.astype("c8") * c)
    assert len(turn._variants) == 1


def test_compiled():
    def mixed(z, x):
        w = np.where(z == z[0], 0, np.log(z) ** 1.5) @ z.conj().T
        return w, x @ z, z.cumsum(1)[[2, 0]], z.prod(0), np.vdot(z, z), z, z.real

    check_jit(mixed, Z, Z.real.T.copy())


def test_a_donated_array_is_updated():
    def turn(z):
        z[1:] *= 1j
        z.real[0] = z.imag[2]

    ours, expected = Z.copy(), Z.copy()
    fy.jit(turn, donate_argnums=0)(ours)
    turn(expected)
    assert_same(ours, expected)


def test_open_sizes():
    def totals(z):
        return z.prod(0), z.cumprod(0), z.mean(0), z[z.real > 0].sum()

    graph = optimize(fy.trace(totals, fy.Spec((fy.Dim("n", max=6), 5), "c16")))
    for rows in (1, 3):
        assert_same(interpret(graph, Z[:rows]), list(totals(Z[:rows])))


def escape_time():
    c = Input("c", fy.Spec((), "c16"))()

    def step(index, count, z, last):
        (z,) = control.cond(ops.compare("eq", index, 1), lambda: [z * c], lambda: [z * z + c])
        return (abs(fy.Tensor(z)) <= 2).node, count + 1, z, index

    zero = ops.constant(0)
    return Graph(control.loop(step, [zero, ops.constant(0j), zero], 50))


def test_loops_and_branches_carry_the_parts():
    graph, c = escape_time(), np.array(0.4 + 0.5j)
    split = optimize(graph)
    assert "c128" not in "".join(str(body) for node in split.nodes for body in node.op.bodies)
    assert_same(interpret(split, c), interpret(graph, c))


def central_gradient(loss, z, step=1e-6):
    """By JAX's convention, the derivative by the imaginary part is negated."""
    moves = np.eye(z.size).reshape(-1, *z.shape) * step
    x, y = ([loss(z + move) - loss(z - move) for move in moves * unit] for unit in (1, 1j))
    return (np.array(x) - 1j * np.array(y)).reshape(z.shape) / (2 * step)


LOSSES = {
    **{function.__name__: function for function in FUNCTIONS},
    "divide": lambda z: (z + 2) / z,
    "powers": lambda z: z**3 + z**1.5 + (z + 1) ** z + 3**z,
    "products": lambda z: np.outer(z, z.conj()) @ z + z.prod() + z.cumprod(),
    "angle": np.angle,
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_hold_on_the_axes_too(name):
    z = np.array([0.3 - 0.7j, -1.2 + 0.4j, 0.6, 0.7j, 0.6 + 0.6j, 2 + 1j])
    z = np.append(z, 2) if name == "powers" else np.delete(z, 2) if name == "arccosh" else z

    def loss(z):
        return (LOSSES[name](z) * (1 + 2j)).real.sum()

    np.testing.assert_allclose(optimized(fy.grad(loss), z), central_gradient(loss, z), 1e-6, 1e-7)


@pytest.mark.slow
def test_gradients_follow_jax():
    import jax

    def pulled(vjp, xp, z, x, seed):
        return vjp(lambda z, x: xp.exp(1j * x) * z.conj() + abs(z), z, x)[1](seed)

    z, x, seed = np.append(Z[0], 0).astype("c8"), np.arange(6, dtype="f4"), np.full(6, 1 - 2j, "c8")
    ours = optimized(lambda *args: pulled(fy.vjp, np, *args), z, x, seed)
    assert_same(ours, tuple(map(np.asarray, pulled(jax.vjp, jax.numpy, z, x, seed))))


def _store_in_floats(z):
    np.zeros(5)[:] = z[0]


@pytest.mark.parametrize(
    "attempt",
    [np.sort, np.argmax, np.cov, lambda z: z < 1, lambda z: math.sin(z[0, 0]), _store_in_floats],
)
def test_refusals(attempt):
    with pytest.raises(fy.FuseryError, match=r"(?s)not supported on complex numbers.*\.real"):
        fy.trace(lambda z: attempt(z), Z)


def test_a_loss_must_be_real():
    with pytest.raises(fy.FuseryError, match=r"(?s)float scalar.*\.real"):
        fy.grad(np.sum)(Z)


def test_float_type_reaches_both_parts():
    graph = fy.trace(lambda z: np.sqrt(z) * np.exp(z) + np.log(z), Z)
    check_compiled(graph, Z, options={"float_type": "float32"})


def test_an_escape_time_loop_is_one_kernel():
    graph = escape_time()
    assert sum(map(is_procedure, plan_of(graph).kernels.values())) == 1
    check_compiled(graph, np.array(0.4 + 0.5j))


def _orbits(z, n):
    total, w, counts = 0, 1.0, np.zeros(len(z), int)
    out = np.zeros((len(z), 2), complex)
    for i in range(n):
        c, point = complex(z[i].real, z[i].imag / 2), 0j
        while abs(point) <= 2 and counts[i] < 20:
            point = point * point + c
            counts[i] += 1
        total += z[i] * cmath.exp(1j * i)
        if total.imag > 0:
            w = w * 1j
        out[i] = point, w
        out.imag[i, 0] += abs(total)
    return total, w, counts, out


def test_python_loops_widen_their_state():
    assert_same(optimized(_orbits, Z.ravel(), 12), _orbits(Z.ravel(), 12))
