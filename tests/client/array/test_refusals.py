"""What cannot be traced gets an error with the user's line and a way forward."""

import runpy

import numpy as np
import pytest

import fusery as fy

X = np.arange(6, dtype="f4").reshape(2, 3)


CASES = {
    "a branch.*fy.cond": lambda x, n: sorted(x[0]),
    "a branch.* from 'n'.*static_argnums": lambda x, n: [y for y in x if n > 1],
    "np.vectorize.*whole arrays": lambda x, n: np.vectorize(lambda y: y if y > 0 else 0)(x),
    "one element.*np.where": lambda x, n: x > 0 and x < 1,
    "a size, axis.*static_argnums": lambda x, n: [x for _ in range(n)],
    "a size, axis or position.*'n'": lambda x, n: np.stack([x] * n),
    "a size.*i64": lambda x, n: x.argmax() * (1, 2),
    "axis or position.*steps": lambda x, n: x[::n],
    "length of np.arange.*static_argnums": lambda x, n: np.arange(0, 5, n),
    "a size that test_refusals.py.* computes from data": lambda x, n: range(len(x[x > 0])),
    "no modulus": lambda x, n: pow(n, 2, 5),
    "Python float": lambda x, n: list(map(float, x[0])),
    "item.*return it": lambda x, n: x.sum().item(),
    "tolist": lambda x, n: x.tolist(),
    "np.linalg.eig is not supported.*outside": lambda x, n: np.linalg.eig(x),
    "np.unwrap is not supported": lambda x, n: np.unwrap(x),
    "np.spacing is not supported": lambda x, n: np.spacing(x),
    "np.pad takes no function.*outside": lambda x, n: np.pad(x, 1, lambda *_: None),
    "np.matmul.*'axes'.*outside": lambda x, n: np.matmul(x, x, axes=[(0, 1), (1, 0), (0, 1)]),
    "range must be finite": lambda x, n: np.histogram(x, range=(3, 1)),
    "a rule for bins.*the number of bins": lambda x, n: np.histogram(x, "auto"),
    "no .tobytes": lambda x, n: x.tobytes(),
    "strides.*ascontiguousarray": lambda x, n: (x.T + 1).strides,
    "not supported on complex numbers.*abs": lambda x, n: (x * 1j).max(),
    "3 columns against 2 rows.*transpose": lambda x, n: x @ x,
    "do not broadcast": lambda x, n: x + x.T,
    "cannot reshape": lambda x, n: x.reshape(4, -1),
    "axis 2 is out of bounds": lambda x, n: x.sum(2),
    "index 2 is out of range": lambda x, n: x[2],
    "too many indices": lambda x, n: x[0, 0, 0],
    "an index must be an integer": lambda x, n: x[x],
    "maximum of no elements": lambda x, n: x[:0].max(),
    "negative powers": lambda x, n: x.astype(int) ** -1,
    "np.subtract of bool": lambda x, n: (x > 0) - (x > 1),
    "axis 'j' has sizes 3 and 2": lambda x, n: np.einsum("ij,jk", x, x),
    "equal parts.*array_split": lambda x, n: np.split(x, 2, 1),
}


@pytest.mark.parametrize("pattern", CASES)
def test_refusal(pattern):
    with pytest.raises(fy.FuseryError, match=f"(?s){pattern}") as caught:
        fy.trace(CASES[pattern], X, 2)
    assert caught.value.where == f"test_refusals.py:{CASES[pattern].__code__.co_firstlineno}"


@pytest.mark.parametrize("attempt", [lambda x: x[0, 0].item(), lambda x: np.linalg.eig(x)])
def test_a_refusal_stands_when_the_function_catches_it(attempt):
    def guarded(x):
        try:
            return attempt(x)
        except Exception:
            return x * 0

    with pytest.raises(fy.FuseryError, match=f"py:{attempt.__code__.co_firstlineno}: "):
        fy.trace(guarded, X)


def test_an_error_that_numpy_raises_too_may_be_caught():
    def guarded(x):
        try:
            return x @ x
        except ValueError:
            return x @ x.T

    assert fy.trace(guarded, X).outputs[0].shape == (2, 2)


def test_a_refusal_in_a_library_names_the_line_that_calls_it(tmp_path):
    file = tmp_path / "site-packages" / "stats" / "moments.py"
    file.parent.mkdir(parents=True)
    file.write_text("import numpy\ndef mean(x): return numpy.asarray(x).mean()")
    mean = runpy.run_path(str(file))["mean"]

    def centred(x):
        return x - mean(x)

    with pytest.raises(fy.FuseryError, match="call it outside") as caught:
        fy.trace(centred, X)
    assert caught.value.where == f"test_refusals.py:{centred.__code__.co_firstlineno + 1}, in stats"


class Opaque(np.ndarray):
    """Its methods are never rebound."""

    @staticmethod
    def make():
        return np.zeros(3)


def _set_element(x):
    Opaque.make()[0] = x[0, 0]


def _set_slice(x):
    Opaque.make()[:] = x[0]


def _add_in_place(x):
    z = Opaque.make()
    z += x[0]


@pytest.mark.parametrize(
    "escape",
    [_set_element, _set_slice, _add_in_place, lambda x: Opaque.make()[x.argmax(1)]],
)
def test_what_escapes_rebinding_raises(escape):
    with pytest.raises(fy.FuseryError, match=r"(?s)test_refusals.py.*fy\.asarray"):
        fy.trace(escape, X)


def test_asarray_brings_an_escaped_array_into_the_trace():
    def pick(x):
        z = fy.asarray(Opaque.make()).copy()
        z[1:] = x[0, 1:]
        return z[x.argmax(1)]

    np.testing.assert_array_equal(fy.jit(pick)(X), [2, 2])
