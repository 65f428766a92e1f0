"""Donated arrays are updated in place."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusery as fy

X = np.array([1, 2, 3], "f4")


def test_results_take_over_donated_arrays():
    w, b = X.copy(), X.copy()
    step = fy.jit(lambda w, b, g: (g.sum(), w - g, b + g), donate_argnums=(0, 1))
    for _ in range(2):
        _, new_w, new_b = step(w, b, X)
    assert new_w is w and new_b is b
    assert_array_equal([w, b], [-X, 3 * X])


def test_results_are_matched_by_key_and_by_what_they_come_from():
    params = {"w": X.copy(), "b": X.copy()}
    fy.jit(lambda p: {"b": p["w"] * 2, "w": p["b"] * 3}, donate_argnums=0)(params)
    assert_array_equal([params["w"], params["b"]], [3 * X, 2 * X])
    w = X.copy()
    fy.jit(lambda w, x: (x * 5, w + x), donate_argnums=0)(w, X)
    assert_array_equal(w, 2 * X)


def test_writes_reach_the_caller_and_spare_the_rest():
    class State:
        def __init__(self):
            self.mean, self.rate, self.parts = X.copy(), np.array(2, "f4"), [X.copy(), X.copy()]

    def step(state, x):
        state.mean = state.mean + x
        state.parts[0][1:] = 0
        state.parts[-1] *= state.rate
        return x.sum()  # of the same type as the rate

    state, compiled = State(), fy.jit(step, donate_argnums=0)
    arrays = [state.mean, *state.parts]
    assert compiled(state, X) == compiled(state, X) == 6
    assert_array_equal(arrays, [3 * X, [1, 0, 0], 4 * X])
    assert state.rate == 2


def test_tied_arrays_get_every_update():
    def step(params):
        for p in params:
            p += 1

    w, other, compiled = X.copy(), X.copy(), fy.jit(step, donate_argnums=0)
    compiled([w, w])
    compiled([w, other])
    assert_array_equal([w, other], [X + 3, X + 1])


def test_a_donated_array_keeps_its_type():
    def grow(params):
        params["w"] = np.tile(params["w"], 2)

    with pytest.raises(fy.FuseryError, match="keeps its shape"):
        fy.jit(grow, donate_argnums=0)({"w": X.copy()})
