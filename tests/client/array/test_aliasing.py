"""Whether a function gives a view or a copy: a write must reach what it does in NumPy."""

import copy

import numpy as np
import pytest

import fusery as fy
from tests.numpy_checks import assert_same, check, in_numpy, interpreted

X = np.arange(1.0, 28).reshape(3, 3, 3)

# Ways to lay a copy of x out. NumPy's choice for the last is not known while tracing.
LAYOUTS = {
    "rows": lambda x: x.copy(),
    "columns": lambda x: x.copy("F"),
    "mixed": lambda x: x.transpose(1, 0, 2).copy().transpose(1, 0, 2),
    "strided": lambda x: x.repeat(2, 2)[..., ::2],
    "reversed": lambda x: x.copy()[::-1],
    "unknown": lambda x: x.T + 0,
}

ORDERED = """
a.astype(a.dtype, order, copy=False); a.astype(a.dtype, order); a.astype("f4", order, copy=False)
np.asarray(a, order=order); np.asarray(a, "f4", order); np.array(a, order=order, ndmin=4)
np.array(a, copy=None, order=order); a.copy(order); a.ravel(order); a.flatten(order)
np.ones_like(a, order=order); a[0].ravel(order)
"""
PLAIN = """
a.reshape(9, 3); a.reshape(3, 9, order="F"); a.reshape(-1, order="A"); a.reshape(-1, copy=True)
np.ascontiguousarray(a); np.asfortranarray(a); np.ascontiguousarray(a[0, 0]); a[0, 0].ravel()
a[:1].squeeze(); np.atleast_3d(a[0]); np.split(a, 3, 1)[1]; np.rot90(a, 0); a.real; a.conj()
a.view(); np.float64(a); np.float32(a); copy.copy(a); copy.deepcopy(a); a[0, 0, 0, ...]
a.flat[2:9]; a.flat.copy(); np.einsum("ijk->kij", a); np.einsum("iij->ji", a); np.diff(a, 0)
np.nan_to_num(a); np.nan_to_num(a, copy=False); np.linalg.matrix_power(a, 1)
np.linalg.matrix_power(a, 0); np.array(np.broadcast_to(a[0, 0], (3, 3)))
np.histogram(a, a[0, 0])[1]
"""
# New arrays in a layout of NumPy's choice, for which a refusal will do.
COMPUTED = """
np.conj(a); np.diff(a); np.round(a); np.stack([a, a], 1).swapaxes(0, 1) @ a; np.delete(a, [0], 1)
np.cross(a, a, axis=0); np.apply_along_axis(np.sort, 0, a); np.linspace(a, 1, 2); a[:, [0, 2]]
np.logspace(a[0, 0], 1, 2, axis=1); np.unravel_index(a.astype(int), (9, 9))[0]
"""


def expressions(text):
    return [part for line in text.strip().splitlines() for part in line.split("; ")]


CASES = [*expressions(PLAIN), *expressions(COMPUTED)] + [
    f"(lambda order: {case})({order!r})" for case in expressions(ORDERED) for order in "CFAK"
]


def program(case, arrange, target):
    function = eval(f"lambda a: {case}", {"np": np, "copy": copy})

    def write_and_look(x):
        chain = [a := arrange(x), b := function(a), b.ravel()]
        chain[target] *= -2
        return chain

    return write_and_look


def agrees(program, x):
    """True, or False if it is refused for a layout that is not known."""
    try:
        result = interpreted(program, x)
    except fy.FuseryError as error:
        assert "layout" in error.message
        return False
    assert_same(result, in_numpy(program, x))
    return True


@pytest.mark.parametrize("case", CASES)
def test_a_write_reaches_what_it_does_in_numpy_or_is_refused(case):
    for name, arrange in LAYOUTS.items():
        answered = [agrees(program(case, arrange, target), X) for target in range(3)]
        assert all(answered) or name == "unknown" or case in expressions(COMPUTED), name


def test_astype_gives_the_same_array_if_its_order_suits():
    @fy.jit
    def written(x):
        a = x + 1
        a.astype(a.dtype, order="C", copy=False)[0] = 9
        return a

    assert written(np.zeros(2, "f4")).tolist() == [9, 1]


@pytest.mark.parametrize("first", ["rows", "columns"])
def test_the_layout_of_an_argument_is_checked_on_each_call(first):
    def update(a, model):
        a += 1
        a.ravel()[0] = -1
        np.asfortranarray(a)[1] = -2
        (like := np.ones_like(model)).ravel()[0] = 5
        return a.ravel("K").copy(), like

    jitted = fy.jit(update, donate_argnums=0)
    for name in [first, *LAYOUTS]:
        for model in X, X.T:
            ours, theirs = LAYOUTS[name](X), LAYOUTS[name](X)
            assert_same((jitted(ours, model), ours), (update(theirs, model), theirs), label=name)


def test_the_order_of_memory_is_that_of_each_argument():
    jitted = fy.jit(lambda a: a.ravel("K"))
    for a in X, X.T, X.copy():
        assert jitted(a).tolist() == X.ravel().tolist()


@pytest.mark.parametrize("name", ["rows", "columns", "strided", "reversed"])
def test_as_strided_follows_the_strides_of_its_argument(name):
    def windows(a):
        return np.lib.stride_tricks.as_strided(a, (2, 2, 3, 2, 2), a.strides + a.strides[:2])

    assert_same(interpreted(windows, LAYOUTS[name](X)), windows(LAYOUTS[name](X)))


WITHOUT_AXES = """
np.where(z > 0, z, 0); np.select([z > 0], [z]); np.roll(z, 1); np.pad(z, 0); np.tile(z, ())
np.tensordot(z, z, 0); np.resize(z, ()); z.T; z.reshape(()); z.squeeze(); z.view(); z.real
z.copy(); np.copy(z); z.astype("f8", copy=False); np.asarray(z); z[...]; z[()]; np.float64(z); +z
np.nan_to_num(z); np.einsum("", z); np.clip(z, 0, 9); np.cov(np.stack([z, -z]))
"""


@pytest.mark.parametrize("case", expressions(WITHOUT_AXES))
def test_an_array_without_axes_changes_in_place_and_a_scalar_does_not(case):
    function = eval(f"lambda z: {case}", {"np": np})

    def add(z):
        result = alias = function(z)
        result += 1
        return z, alias, result

    check(lambda x: (add(x.sum()), add(np.array(x.sum()))), X)


OVERLAPS = """
a[1:] += a[:-1]; a += a.T; a[::-1] = a; a -= a[0]; a @= a; a[[2, 0, 1]] = a
np.add(a[:-1], a[1:], out=a[1:]); np.cumsum(a, 0, out=a[::-1]); np.divmod(a, 4, out=(a.T, a + 0))
np.logical_not(m, out=m, where=m); np.add.at(a, [1, 1, 0], a); np.copyto(a, a.T, where=m)
"""


@pytest.mark.parametrize("statement", expressions(OVERLAPS))
def test_operands_are_read_before_what_overlaps_them_is_written(statement):
    names = {"np": np}
    exec(f"def f(x): a, m = x.copy(), x % 2 > 0; {statement}; return a, m", names)
    check(names["f"], X)
