"""Factorisations and solvers."""

import numpy as np

from benchmarks.science import program


def definite(random, n):
    a = random.standard_normal((n, n))
    return a @ a.T / n + np.eye(n)


def sparse(random, n, most):
    starts = np.concatenate([[0], np.cumsum(random.integers(1, most, n))])
    return starts, random.integers(0, n, starts[-1]), random.random(starts[-1]), random.random(n)


@program(lambda random: (definite(random, 400),))
def cholesky(A):
    n = A.shape[0]
    L = np.zeros_like(A)
    for i in range(n):
        for j in range(i):
            L[i, j] = (A[i, j] - np.dot(L[i, :j], L[j, :j])) / L[j, j]
        L[i, i] = np.sqrt(A[i, i] - np.dot(L[i, :i], L[i, :i]))
    return L


@program(lambda random: (random.standard_normal((300, 300)),))
def pivoted_lu(A):
    n = len(A)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            row = A[k].copy()
            A[k] = A[p]
            A[p] = row
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= np.outer(A[k + 1 :, k], A[k, k + 1 :])
    return A


@program(lambda random: (np.tril(random.random((2000, 2000))) + 99 * np.eye(2000), np.ones(2000)))
def forward_substitution(L, b):
    x = np.empty_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - L[i, :i] @ x[:i]) / L[i, i]
    return x


@program(lambda random: (random.standard_normal((240, 200)),))
def gram_schmidt(A):
    m, n = A.shape
    Q, R = np.zeros((m, n)), np.zeros((n, n))
    for k in range(n):
        R[k, k] = np.sqrt(np.sum(A[:, k] ** 2))
        Q[:, k] = A[:, k] / R[k, k]
        for j in range(k + 1, n):
            R[k, j] = np.sum(Q[:, k] * A[:, j])
            A[:, j] -= R[k, j] * Q[:, k]
    return R


@program(lambda random: (*(random.random(200_000) + 3 * (i == 1) for i in range(4)),))
def tridiagonal(lower, diagonal, upper, x):
    n = len(x)
    for i in range(1, n):
        factor = lower[i] / diagonal[i - 1]
        diagonal[i] -= factor * upper[i - 1]
        x[i] -= factor * x[i - 1]
    x[-1] /= diagonal[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (x[i] - upper[i] * x[i + 1]) / diagonal[i]
    return x


@program(lambda random: (definite(random, 600), random.random(600)))
def conjugate_gradients(A, b):
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    size = r @ r
    while np.sqrt(size) > 1e-10:
        Ap = A @ p
        alpha = size / (p @ Ap)
        x += alpha * p
        r -= alpha * Ap
        size, last = r @ r, size
        p = r + size / last * p
    return x


@program(lambda random: sparse(random, 30_000, 40))
def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


@program(lambda random: sparse(random, 10_000, 100))
def sparse_rows(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        begin, end = starts[i], starts[i + 1]
        y[i] = values[begin:end] @ x[columns[begin:end]]
    return y


@program(lambda random: (definite(random, 300), random.random((300, 20))))
def library_solve(A, B):
    return np.linalg.solve(A, B)
