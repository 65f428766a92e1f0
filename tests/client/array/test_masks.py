"""Updates under a mask that is only known at run time, against NumPy."""

import numpy as np
import pytest

import fusery as fy
from fusery import nn
from fusery.errors import SizeError
from tests.compiler.properties.checks import run_optimized
from tests.numpy_checks import check, check_jit, interpreted

rng = np.random.default_rng(0)
ARGUMENTS = {
    "a": rng.normal(size=(3, 4)),
    "b": rng.normal(size=(3, 4)),
    "t": rng.normal(size=(3, 4, 3)),
    "i": rng.integers(-9, 9, (3, 4)),
    "k": np.array([[2, 0, 99, 1], [-99, 3, 0, 2], [1, 2, 0, 3]]),  # unfit as a divisor or index
    "rows": np.array([True, False, True]),
    "j": 1,
}


def program(statements):
    names = {"np": np, "nn": nn}
    start = "a, t, i = a.copy(), t.copy(), i.copy(); m = (k > 0) & (k < 4); v = b.ravel()"
    exec(f"def f({', '.join(ARGUMENTS)}): {start}; {statements}; return a, t, i", names)
    return names["f"]


UPDATES = [
    *(f"a[a > 0] {op}= 2" for op in ["+", "-", "*", "/", "//", "%", "**"]),
    *(f"i[m] {op}= k[m]" for op in ["+", "-", "*", "//", "%", "**", "<<", ">>", "&", "|", "^"]),
    "a[a > 0] = a[a > 0] * 2; a[~m] = b[~m]; i[m] = a[m] * 9",
    "a[m] = np.where(a[m] > b[m], np.sqrt(k[m]), np.clip(b[m], 0, a[m]).round(1))",
    "a[m] = np.select([a[m] > 1, a[m] < 0], [1, 2], b[m]) + divmod(a[m], 0.3)[1]",
    "a[m] = np.float32(a[m]).astype(int) + np.zeros_like(a[m]) + np.maximum(0, b[m])",
    "s = a[m]; u = s; a += 1; s *= 2; np.exp(s, out=s); a[m] += u",
    "a[m] = np.sinc(i[m]) + np.polyval([1, 2], a[m].real) + np.isclose(np.fix(a[m]), 0)",
    "a[m] = np.interp(a[m], [0, 1], v[:2]) + np.searchsorted([0, 1], b[m]) + np.isin(i[m], k)",
    "s = a[m]; s -= 1",
    "a[m] -= b.mean(); a.T[m.T] += 1; a[1:][m[1:]] /= 2; a.ravel()[m.ravel()] += b[m]",
    "a[rows] += b[0]; a[rows] *= [1, 2, 3, 4]; t[m] -= 1; t[rows] = t[rows] * b[rows, :, None]",
    "a[rows] /= b[:, 0][rows][:, None]; a[rows, 0] = b[rows][..., 1]",
    "a[rows, 1] += 1; a[rows, 1:] *= 2; a[:, m[0]] -= b[:, :1]; a[..., m[1]] **= 2",
    "a[rows, j] += 1; a[j, m[0]] = b[0, m[0]]; t[j, :, rows] += b[rows]; t[0, :, rows] = b[0]",
    "t[:, m.T] += 1; t[rows, ..., 0] -= b[rows]; t[None, rows, ::-1] *= 2",
    "a[j > 0] += 1; a[j > 5] += 1; a[0, 0, j > 0] += 1; a[:0][m[:0]] += 1",
    "a[m] = v[k[m]]; t[m] += b.T[k[m]]; t[m] *= b[:, k[m]][0][:, None]",
    "a[rows, k[rows, 0]] -= 1; a[rows, [0]] += 1; i[0, k[m]] += 1; a[:, k[m]] = b[m]",
    "np.add.at(a, (0, k[m]), b[m]); np.add.at(a, m, 1); a[m] = np.take(v, k[m])",
]


@pytest.mark.parametrize("statements", UPDATES)
def test_as_numpy(statements):
    check(program(statements), *ARGUMENTS.values())


def test_an_activation_is_elementwise_too():
    def bend(a):
        y = a.copy()
        y[y < 0] = nn.functional.leaky_relu(y[y < 0], 0.5)
        return y

    assert interpreted(bend, np.array([-2.0, 3])).tolist() == [-1, 3]


def test_compiled():
    def lower(a):
        a[a > 1] -= 1

    a = np.array([0.5, 1, 2, 3.5], "f4")
    fy.jit(lower, donate_argnums=0)(a)
    assert a.tolist() == [0.5, 1, 1, 2.5]
    check_jit(program("i[m] //= k[m]; a[m] = v[k[m]]; i[0, k[m]] += 1"), *ARGUMENTS.values())


GATHERED = [
    "a[m] -= a[m].mean(); a[m] = np.cumsum(a[m]); a[m] = a[m][::-1]; a[m] += a[m].shape[0]",
    "a[m] = np.interp(a[m], np.sort(b[m]), b[m]); i[m] = np.isin(i[m], k[m])",
    "a[m] = v[:7]; a[m] += v[5:]; a[m] = b.T[m.T]; a[rows] = a[rows] @ b.T @ b",
    "a[rows, :2] = b[rows, 0]; a[rows, m[0]] += 1; a[rows, [0, 1]] += 1; a.ravel()[:7] = b[m]",
    "s = a[m]; m = m[::-1]; a[m] = s; a = a[m] * 2",
    "s = a[m]; u = s[:, None]; s[0] = 5; s *= 2; u += s[-1]; a = s[s > 0]",
]


@pytest.mark.parametrize("statements", GATHERED)
def test_work_that_needs_the_size(statements):
    check(program(statements), *ARGUMENTS.values())


def test_elementwise_work_needs_no_size():
    assert not fy.trace(program("a[a > 1] -= 1; a[m] = b[m] * 2"), *ARGUMENTS.values()).dims


@pytest.mark.parametrize("statements", ["a[m] = v", "a[m] += v", "a[m] = b[~m]"])
def test_sizes_that_disagree(statements):
    with pytest.raises(SizeError, match="the program needs"):
        interpreted(program(statements), *ARGUMENTS.values())


def test_what_is_not_selected_stays_out_of_the_gradient():
    def total(w, x):
        y, z = x.copy(), np.zeros(4)
        y[x > 0] = w * np.log(y[x > 0])
        z[np.arange(4)[x > 0]] = fy.erf(np.sqrt(x[x > 0]) * w * 0)
        return y.sum() + z.sum()

    arguments = np.array(3.0), np.array([-1, 0, 1, 2.0])
    by_w, by_x = run_optimized(fy.trace(fy.grad(total, (0, 1)), *arguments), *arguments)
    assert by_w == pytest.approx(np.log(2)) and by_x.tolist() == [1, 1, 3, 1.5]
