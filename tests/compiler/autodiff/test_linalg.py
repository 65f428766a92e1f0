"""Two derivatives of np.linalg, against central differences."""

import numpy as np
import pytest

import fusery as fy
from fusery import trees
from fusery.errors import UnsupportedError
from fusery.graph.interpreter import interpret
from tests.compiler.test_linalg import compiled, expanded, la, normal


def null_space(basis):
    return basis[..., 3:] @ basis[..., 3:].mT, basis[..., :3]


def low_rank(a):
    return a[:, :2] @ a[1:3]


SQUARE = {
    "solve": lambda a: la.solve(a[0], a[1:] ** 2),
    "inv": la.inv,
    "det": la.det,
    "slogdet": la.slogdet,
    "cholesky": lambda a: (la.cholesky(a + 9 * np.eye(3)), la.cholesky(a + 9 * np.eye(3), upper=1)),
    "eigh": lambda a: (la.eigh(a), la.eigvalsh(a, "U")),
    "cond": lambda a: la.cond(a, "fro"),
}
ANY = {
    "qr": la.qr,
    "svd": lambda a: la.svd(a, full_matrices=False),
    "pinv": lambda a: (la.pinv(a), la.pinv(low_rank(a), 1e-9)),
    "lstsq": lambda a: la.lstsq(a, a[:, 0] ** 2)[0],
    "norms": lambda a: (la.norm(a, 2), la.norm(a, "nuc")),
}
CASES = {name: (function, normal(2, 3, 3)) for name, function in SQUARE.items()}
CASES |= {f"{name} {m}": (f, normal(m, 8 - m)) for name, f in ANY.items() for m in (5, 3)}
CASES["complete qr"] = lambda a: null_space(la.qr(a, "complete").Q), normal(5, 3)
CASES["full svd"] = lambda a: null_space(la.svd(a).U), normal(5, 3)
CASES["equal singular values"] = la.pinv, np.eye(4, 3)


@pytest.mark.parametrize(
    "name", [x if x in ("solve", "det") else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_two_orders(name):
    function, a = CASES[name]

    def loss(a):
        return sum(
            np.sin(x.ravel() + np.arange(x.size)).sum() for x in trees.flatten(function(a))[0]
        )

    way, step = np.cos(np.arange(a.size)).reshape(a.shape), 1e-6
    graph, gradient = fy.trace(loss, a), expanded(fy.grad(loss), a)
    curvature = expanded(fy.grad(lambda a: (fy.grad(loss)(a) * way).sum()), a)(a)
    (ahead,), (behind,) = (interpret(graph, a + sign * step * way) for sign in (1, -1))
    np.testing.assert_allclose((gradient(a) * way).sum(), (ahead - behind) / (2 * step), 1e-6)
    change = (gradient(a + step * way) - gradient(a - step * way)) / (2 * step)
    np.testing.assert_allclose(curvature, change, 0, 1e-6 * abs(change).max())


def test_a_singular_matrix_has_the_gradient_of_its_determinant():
    a = np.array([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 3], [0, 5]]])
    cofactors = a[:, ::-1, ::-1] * [[1, -1], [-1, 1]]
    np.testing.assert_allclose(
        expanded(fy.grad(lambda a: la.det(a).sum()), a)(a), cofactors, 0, 1e-13
    )


def test_raw_reflectors_have_no_gradient():
    with pytest.raises(UnsupportedError, match="no gradient in the mode 'raw'"):
        expanded(fy.grad(lambda a: la.qr(a, "raw")[1].sum()), normal(3, 3))


def test_vmap_and_hessian_compose_with_it():
    a, sides = normal(3, 3), normal(4, 3)
    each = fy.vmap(fy.grad(lambda b, a: la.solve(a, b) @ b), in_axes=(0, None))
    np.testing.assert_allclose(
        expanded(each, sides, a)(sides, a), sides @ (la.inv(a) + la.inv(a).T)
    )
    hessian = expanded(fy.hessian(lambda a: la.slogdet(a).logabsdet), a)(a)
    np.testing.assert_allclose(hessian, -np.einsum("jk,li->ijkl", la.inv(a), la.inv(a)))


@pytest.mark.slow
def test_a_solve_in_a_loop_is_differentiated_and_raises_only_if_it_runs():
    def total(a, steps):
        x = np.ones(3)
        for _ in range(steps):
            x = la.solve(a + np.diag(x * x), x)
        return x.sum()

    a, way = normal(3, 3) + 3 * np.eye(3), normal(3, 3).T * 1e-6
    gradient = compiled(fy.grad(total), a, 4)
    change = (total(a + way, 4) - total(a - way, 4)) / 2
    np.testing.assert_allclose((gradient(a, 4) * way).sum(), change, 1e-6)
    assert not gradient(-np.eye(3), 0).any()
    with pytest.raises(la.LinAlgError, match=r"^test_linalg\.py:\d+: Singular matrix"):
        gradient(-np.eye(3), 1)
