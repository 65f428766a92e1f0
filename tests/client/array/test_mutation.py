"""Writes to arrays made inside a function, and what their views see."""

import numpy as np
import pytest

import fusery as fy
from fusery.array.layout import Layout
from tests.numpy_checks import check, check_jit

X = np.random.default_rng(1).normal(size=(4, 6)).astype("f4")
IDS = np.array([3, 0, 3, -1])


def slices(x, ids):
    z = np.zeros((5, 6))
    z[1:] = x
    z[0, ::-2] = [1, 2, 3]
    z[1:-1, 1:] += z[:-2, :-1] * 2
    z[2, 3] = x[0, 0]
    z[-1] /= 3
    z[:0] = 7
    z[::-1] = z
    z[None, 3] = x[None, None, 1]
    return z


def casts_as_assignment_does(x, ids):
    z = np.zeros(4, np.int8)
    z[:] = x[:, 0] * 9
    z[0] = 2.9
    y = x.copy()
    y *= np.float64(0.1)
    return z, y


def views_see_writes(x, ids):
    z = x * 2
    row, flipped, flat, diagonal = z[1], z.T[::-1], z.reshape(-1), z.diagonal()
    row += 1
    flipped[0] = 5
    before = flat.sum()
    flat[::5] = 0
    z[1, 1] = -1
    for line in z:
        line -= line.mean()
    left, right = np.split(z, 2, 1)
    left *= right
    np.einsum("ij->ji", z)[0] = 8
    z.view(np.int32)[0] ^= 1
    return z, row, flipped, flat, diagonal, before


def copies_do_not(x, ids):
    z = x + 0
    copies = [z.copy(), z[ids], z.T.reshape(-1), z.flatten(), np.array(z), z.astype("f4"), +z]
    copies += [z[:, ::2].ravel(), np.tile(z, 1), np.concatenate([z]), np.roll(z, 0), np.pad(z, 0)]
    for copy in copies:
        copy += 1
    element = z[0, 0]
    z[...] = 0
    return z, copies, element


def aliases_do(x, ids):
    z = x + 0
    for alias in (np.asarray(z), z.astype("f4", copy=False), z[:, ::2].reshape(-1), z.T.T.ravel()):
        alias += 1
    return z


def scalars_are_immutable(x, ids):
    total = first = ids.sum()
    total += 0.5
    cell = alias = np.zeros(())
    cell += x.sum(dtype="f8")
    return total, first, alias


def masks(x, ids):
    z, w = x.copy(), x.copy()
    z[z < 0] = 0
    z[:, x[0] > 0] = x[0, 0]
    w[x[:, 0] > 0] = x[1]
    w[x[:, 1] > 0, 2] = -1
    w[1][w[2] > 0] = np.inf
    w[np.eye(4, 6, dtype=bool)] = [1, 2, 3, 4]
    np.putmask(z, x > 1, [8, 9])
    np.copyto(w, z, where=x < -1)
    return z, w


def index_arrays(x, ids):
    z, t = x.copy(), np.zeros((4, 2, 6))
    z[ids] += 1
    z[:, ids[:2]] = x[:, :2]
    z[np.arange(4), ids] = 7
    z[ids[0]][:2] = 3
    t[ids[:2], :, ids[:2]] = x[:2, :2]
    np.put_along_axis(z, z.argmax(1, keepdims=True), 0, 1)
    np.put(z, ids[:2], [4, 5])
    return z, t


def scatter(x, ids):
    sums, counts, peaks = np.zeros((4, 6), "f4"), np.zeros(4, int), np.full((4, 6), -np.inf)
    np.add.at(sums, ids, x)
    np.add.at(counts, ids, 1)
    np.subtract.at(sums, (slice(None), ids), x[:, :4])
    np.maximum.at(peaks, (ids, ids), x[0, :4])
    np.multiply.at(counts, [1, 3, 3], 2)
    np.add.at(counts, 0, 5)
    return sums, counts, peaks


def out_arguments(x, ids):
    z, total = np.empty_like(x), np.empty(6, "f4")
    assert np.exp(x, out=z) is z
    np.add(z, 1, z)
    np.divide(1, x, out=z, where=x > 0)
    np.maximum(z[0], 2, out=z[1])
    np.clip(z, 0, 3, out=z)
    np.sum(z, 0, out=total)
    np.cumsum(z, 1, out=z)
    np.matmul(x[:, :4], x, out=z[::-1])
    np.nan_to_num(z, copy=False)
    return z, total


def methods(x, ids):
    z, w = x.copy(), np.empty((3, 3))
    z.sort(0)
    z[0].fill(2)
    np.fill_diagonal(z, 0)
    z.T.flat[1::5] += 3
    w.fill(1)
    np.fill_diagonal(w, x[0, :3])
    return z, w


def a_reshape_of_unknown_layout_can_be_written(x, ids):
    y = (x.T + 1).reshape(-1)
    y += 1
    return y


CASES = [
    *(slices, casts_as_assignment_does, views_see_writes, copies_do_not, aliases_do),
    *(scalars_are_immutable, masks, index_arrays, scatter, out_arguments, methods),
    a_reshape_of_unknown_layout_can_be_written,
]


@pytest.mark.parametrize("case", CASES)
def test_as_numpy(case):
    check(case, X, IDS)


@pytest.mark.parametrize("case", [slices, masks, index_arrays, scatter])
def test_compiled(case):
    check_jit(case, X, IDS)


def test_a_write_that_depends_on_unknown_layout_is_refused():
    def unclear(x):
        y = x.T + 1  # NumPy lays this out by columns, so the reshape copies
        y.reshape(-1)[0] = 0
        return y

    with pytest.raises(fy.FuseryError, match=r"layout(.|\n)*\.copy\(\)"):
        fy.trace(unclear, X)


@pytest.mark.parametrize("view", [lambda z: np.broadcast_to(z, (2, 4, 6)), np.diagonal])
def test_read_only_views_refuse_writes(view):
    with pytest.raises(ValueError, match="read-only"):
        fy.trace(lambda x: view(x + 1).fill(0), X)


def test_an_in_place_operator_keeps_shape_and_kind():
    def add(x, y):
        x = x.copy()
        x += y

    with pytest.raises(fy.FuseryError, match="in place"):
        fy.trace(add, IDS, 0.5)
    with pytest.raises(fy.FuseryError, match="broadcast"):
        fy.trace(add, X[0], X)


def test_a_reshape_is_a_view_exactly_when_numpys_is():
    rng = np.random.default_rng(2)
    base = np.zeros((4, 6, 2, 1), "i1")
    for _ in range(500):
        steps = tuple(slice(None, rng.choice([None, 3]), rng.choice([1, 1, 2, -1])) for _ in "abc")
        view = base[steps].transpose(rng.permutation(4) if rng.random() < 0.5 else range(4))
        divisors = [n for n in range(1, view.size + 1) if view.size % n == 0]
        reshaped = view.reshape(rng.choice(divisors), 1, -1) if view.size else view
        strides = Layout(view.shape, view.strides).reshaped(reshaped.shape)
        assert (strides is not None) == (reshaped.base is base)
