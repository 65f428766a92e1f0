"""The loops that np.linalg becomes, judged by what defines each result, on awkward matrices."""

import numpy as np
import pytest

import fusery as fy
from fusery import trees
from fusery.graph.interpreter import interpret
from fusery_compiler.passes import optimize
from fusery_compiler.passes.linalg import lanes
from tests.compiling import program_of
from tests.numpy_checks import assert_same, in_numpy

la = np.linalg
EPS = 2.0**-52


def expanded(function, *args):
    graph = fy.trace(function, *args)
    loops = optimize(graph)
    assert {"factor", "solve"}.isdisjoint(node.op.tag for node in loops.every_node)

    def run(*given):
        results = interpret(loops, *trees.flatten(given)[0])
        return graph.results.unflatten(results) if graph.results else results[0]

    return run


def compiled(function, *args):
    return program_of(fy.trace(function, *args))


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).normal(size=shape)


def awkward(m, n):
    """A stack of them, of which the first `REGULAR` have full rank."""
    a, k = normal(m, n), min(m, n)
    u, _, vt = la.svd(a, full_matrices=False)
    rows, columns, steps = *np.indices((m, n)), np.linspace(0, 1, k)
    eye, shift = np.eye(m, n), np.eye(m, n, 1)
    graded = a * 1e-100 ** ((rows + columns) / n)
    regular = [a, a * 1e150, a * 1e-150, eye, eye[::-1], u @ vt, u * 1e-13**steps @ vt]
    regular += [2 * eye - shift - np.eye(m, n, -1), a * 1e-40 ** (rows / m)]
    regular += [a * 1e-40 ** (columns / n), np.triu(a)[::-1, ::-1] + 9 * eye]
    regular += [u * (1 + 1e-14 * steps) @ vt]
    singular = [0 * a, 1.0 + 0 * a, shift, shift + np.eye(m, n, -1), u * (steps < 0.5) @ vt]
    singular += [1 / (1 + rows + columns), (rows + columns) % 2, a * (columns != 1), a * 1e-310]
    singular += [shift + eye * (rows % 3 != 1), shift + eye * 1e-25, a * 1e300]
    singular += [graded, graded[::-1, ::-1]]
    return np.array(regular + singular)


REGULAR = 12


def size_of(a):
    return abs(a).max((-2, -1), keepdims=True) + 1e-300


def assert_small(error, scale, n):
    assert (worst := (abs(error) / scale).max((-2, -1)) / EPS).max() < 10 * n, worst.round()


def assert_orthonormal(q):
    assert_small(q.mT @ q - np.eye(q.shape[-1]), 1, q.shape[-2])


def check_solve(make, m, n):
    a, b = awkward(n, n)[:REGULAR], normal(n, 3)
    x = make(la.solve, a, b)(a, b)
    assert_small(a @ x - b, size_of(a) * size_of(x), n)


def check_det(make, m, n):
    a = awkward(n, n)[[0, 1, 2, 3, 4, 5, 7, 9, 10, 12, 13, 14, 19]]

    def function(a):
        return la.slogdet(a), la.det(a[3:])

    assert_same(make(function, a)(a), in_numpy(function, a))


def check_cholesky(make, m, n):
    a = awkward(n, n)[:REGULAR]
    a = a @ a.mT + size_of(a) ** 2 * np.eye(n) * 1e-11
    spoiled = np.where(np.tri(n), a, np.nan)
    lower = make(la.cholesky, a)(spoiled)
    assert not np.triu(lower, 1).any() and (la.diagonal(lower) > 0).all()
    assert_small(lower @ lower.mT - a, size_of(a), n)


def check_qr(make, m, n):
    a = awkward(m, n)
    (q, r), raw = make(lambda a: (la.qr(a, "complete"), la.qr(a, "raw")), a)(a)
    assert_orthonormal(q)
    assert not np.tril(r, -1).any()
    assert_small(q @ r - a, size_of(a), m)
    assert_same((q[0], r[0], *(x[0] for x in raw)), (*la.qr(a[0], "complete"), *la.qr(a[0], "raw")))


def check_eigh(make, m, n):
    a = awkward(n, n)
    a = a + a.mT
    values, vectors = make(la.eigh, a)(np.where(np.tri(n), a, np.nan))
    assert_orthonormal(vectors)
    assert_small(vectors * values[:, None] @ vectors.mT - a, size_of(a), n)
    assert_small((values - la.eigvalsh(a))[:, None], size_of(a) * n, n)
    assert_same(vectors[0], interpret(fy.trace(la.eigh, a[0]), a[0])[1])


def check_svd(make, m, n):
    a, k = awkward(m, n), min(m, n)
    u, s, vt = make(la.svd, a)(a)
    assert_orthonormal(u), assert_orthonormal(vt)
    assert_small(u[..., :k] * s[:, None] @ vt[:, :k] - a, size_of(a), max(m, n))
    assert_small((s - la.svdvals(a))[:, None], size_of(a) * m, n)
    assert_same(u[0, :, :k], interpret(fy.trace(la.svd, a[0]), a[0])[0][:, :k])


SQUARE, ANY = [check_solve, check_det, check_cholesky, check_eigh], [check_qr, check_svd]


@pytest.mark.parametrize("check", SQUARE + ANY)
@pytest.mark.parametrize(("m", "n"), [(1, 1), (5, 3), pytest.param(7, 9, marks=pytest.mark.slow)])
def test_small_matrices(check, m, n):
    check(expanded, m, n)


@pytest.mark.slow
@pytest.mark.parametrize("check", SQUARE + ANY)
def test_blocks_of_two(check, monkeypatch):
    monkeypatch.setattr(lanes, "BLOCK", 2)
    check(expanded, 6, 5)


@pytest.mark.slow
@pytest.mark.parametrize("check", SQUARE + ANY)
@pytest.mark.parametrize(("m", "n"), [(9, 8), (75, 70)])
def test_compiled(check, m, n):
    check(compiled, m, n)


def with_element(value, n=4):
    a = np.eye(n) * 3 + 1
    a[-1, 0] = value
    return np.array([np.eye(n), a])


@pytest.mark.parametrize(
    ("function", "a", "words"),
    [
        (la.inv, np.array([np.eye(3), [[1, 2, 3], [0, 1, 5], [2, 4, 6]]]), "Singular matrix"),
        (lambda a: la.solve(la.qr(a, "r"), a[0]), np.diag([1.0, 0]), "Singular matrix"),
        (la.cholesky, with_element(9), "not positive definite"),
        (la.cholesky, np.ones((2, 2)), "not positive definite"),
        (la.svdvals, with_element(np.nan), "SVD did not converge"),
        (la.eigvalsh, with_element(np.nan), "Eigenvalues did not converge"),
    ],
)
def test_a_matrix_that_does_not_suit_raises_at_the_line(function, a, words):
    with pytest.raises(la.LinAlgError, match=rf"^test_linalg\.py:\d+: .*{words}"):
        expanded(lambda a: function(a), a)(a)


@pytest.mark.parametrize("block", [32, 2])
def test_what_is_not_finite_spoils_only_its_own_matrix(block, monkeypatch):
    def function(a, b):
        return la.inv(a), la.det(a), la.cholesky(a), la.eigvalsh(a[:, 1:, :2]), la.svdvals(b)

    monkeypatch.setattr(lanes, "BLOCK", block)
    arguments = with_element(np.nan, 3), with_element(np.inf, 2)
    assert_same(expanded(function, *arguments)(*arguments), in_numpy(function, *arguments))


def test_a_stack_and_its_right_hand_sides_may_be_open():
    specs = fy.Spec((fy.Dim("n", 9), 1, 3, 3), "f8"), fy.Spec((2, 3, fy.Dim("k", 9)), "f8")
    a, b = normal(5, 1, 3, 3), normal(2, 3, 4)
    assert_same(expanded(la.solve, *specs)(a, b), la.solve(a, b))


def loops_in(function, *args):
    return sum(node.op.tag == "loop" for node in optimize(fy.trace(function, *args)).nodes)


def test_a_matrix_is_factorised_once():
    a, b = normal(4, 4), normal(4)
    assert loops_in(lambda a, b: (la.solve(a, b), la.slogdet(a)), a, b) == 3
    assert loops_in(fy.grad(lambda a, b: la.solve(a, b).sum()), a, b) == 5
    assert loops_in(lambda a, b: la.solve(la.cholesky(a).T, b), a, b) == 2


def test_the_graph_does_not_grow_with_the_matrix():
    def count(n):
        return len(list(optimize(fy.trace(la.inv, fy.Spec((n, n)))).every_node))

    assert count(100) == count(4100)
