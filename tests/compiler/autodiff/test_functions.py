"""Two derivatives of NumPy's functions, at special points and beside values that are left out."""

import numpy as np
import pytest

import fusery as fy
from fusery.graph.interpreter import interpret
from fusery.nn import functional as nn
from fusery_compiler.passes import optimize
from tests.compiler.properties.checks import run_optimized

nan, inf = np.nan, np.inf
HOLES = np.array([[1.0, nan, 3, 0.5], [-2, 0.25, nan, 4], [nan, 2, -1, 7]])
WILD = np.array([[1.0, nan, 3, 0.5], [-2, inf, -inf, 4], [nan, 2, -1, 7]])
TAME = np.array([[0.3, 1.2, -0.7, 2], [1.5, -0.4, 0.9, 0.1], [0.6, -1.1, 1.3, 0.8]])
EDGES = [-1.5, 0.0, 0.5, 2.0]  # outside the domain of a root or a logarithm, at its edge, inside
KEPT, INSIDE = np.isfinite(WILD), np.array([False, False, True, True])


def cut(x):
    y = 1 / (x[:, None] - x)
    np.fill_diagonal(y, 0)
    return y


def copied(x):
    y = np.ones_like(x)
    np.copyto(y, np.log(x), where=INSIDE)
    return y


# Each is smooth at its point, in every direction.
SMOOTH = {
    "sinc": (np.sinc, [0.0, 1e-9, -1e-4, 1 / np.pi, 0.3, 1, 1e30]),
    "logaddexp": (lambda x: np.logaddexp(x[0], x[1]), [[0, 2, -inf, 700], [0, 2, 1, -700]]),
    "logaddexp2": (lambda x: np.logaddexp2(x[0], x[1]), [[1, -inf], [1, 3]]),
    "logaddexp.reduce": (np.logaddexp.reduce, [1, 1, -inf, 0]),
    "hypot": (lambda x: np.hypot(x[0], x[1]), [[0, 3], [2, 0]]),
    "norms": (lambda x: np.linalg.norm(x) + np.linalg.norm(x, 4), [0, 3, -1]),
    "power": (lambda x: x ** np.array([0.0, 1, 2, 3, 5]), np.zeros(5)),
    "prod": (lambda x: np.prod(x) + np.cumprod(x) + np.vander(x)[0], [0, 2, 0, 3]),
    "sigmoid": (lambda x: nn.sigmoid(x) + nn.silu(x) + nn.softplus(x), [0, 800, -800]),
    "gelu": (lambda x: nn.gelu(x) + nn.gelu(x, "tanh"), [0, 40, -40]),
    "huber": (lambda x: nn.huber_loss(x, np.zeros(3)), [0, 0.5, -3]),
    "logits": (lambda x: nn.binary_cross_entropy_with_logits(x, np.ones(2)), [0, -800]),
    "softmax": (lambda x: nn.softmax(x) + nn.log_softmax(x)[0], [1, 1, -inf]),
    "var": (lambda x: np.var(x, where=~np.isnan(x)), HOLES),
    "std": (lambda x: np.std(x, 1, ddof=1, where=KEPT), WILD),
    "var about a mean": (lambda x: np.var(x, where=KEPT, mean=x[:1, :1]), WILD),
    "an empty row": (lambda x: np.nansum(np.nanvar(x, 1)), [[nan, nan], [1, 3]]),
    "nan_to_num": (lambda x: np.nan_to_num(x * WILD, posinf=1, neginf=2), TAME),
    "fmax": (lambda x: np.fmax(x * HOLES, 0.2), TAME),
    "missing targets": (lambda x: np.nanmean((x[0] - HOLES) ** 2), TAME),
    "through views": (lambda x: np.nansum(np.vstack([x * HOLES, x]).T.ravel()), TAME),
    "through a reduction": (lambda x: np.nansum((x * HOLES).max(0)), TAME),
    "ufunc where": (lambda x: np.sqrt(x, out=np.zeros(4), where=INSIDE), EDGES),
    "divide where": (lambda x: np.divide(x[3], x, out=np.ones(4), where=INSIDE), EDGES),
    "copyto": (copied, EDGES),
    "where": (lambda x: np.where(INSIDE, x * np.log(x), x), EDGES),
    "rows": (lambda x: np.where([[0], [1]], x / np.sqrt(x[:, :1]), 0), [[0, 1], [2, 3]]),
    "select": (lambda x: np.select([x > 1, x > 0.1], [(y := np.sqrt(x)), y * y * y]), EDGES),
    "choose": (lambda x: np.choose([0, 0, 1, 1], [x, np.sqrt(x)]), EDGES),
    "piecewise": (lambda x: np.piecewise(x, [x > 0.1], [np.log, lambda t: 1 / (t - 2)]), EDGES),
    "triangles": (lambda x: np.tril(y := 1 / (x[:, None] - x), -1) - np.triu(y, 1), EDGES),
    "fill_diagonal": (cut, EDGES),
    "interp outside": (lambda x: np.interp(x[:2], [0, 1, 2], x[2:]), [-1, 0.5, 1, 2, inf]),
    "ignored labels": (
        lambda x: nn.cross_entropy(x, np.array([1, -100, -100]), label_smoothing=0.1),
        [[1, 2], [nan, 0], [-inf, -inf]],
    ),
}
for name in ["sum", "prod", "mean", "var", "std", "max", "min", "median", "cumsum", "cumprod"]:
    skipping = getattr(np, f"nan{name}")
    SMOOTH[f"nan{name}"] = lambda x, f=skipping: f(x * HOLES, 1), TAME
for name, start in {"sum": 0, "prod": 1, "max": -99, "min": 99}.items():
    reduction = getattr(np, name)
    SMOOTH[f"{name} where"] = (
        lambda x, f=reduction, i=start: f(x * WILD, where=KEPT, initial=i),
        TAME,
    )


def derivatives(function, x, direction):
    """A function from a point to a loss, its gradient, and that gradient's derivative."""

    def loss(x):
        return np.sum(np.sin(function(x) + 0.5))

    def both(x):
        second = fy.grad(lambda x: np.vdot(fy.grad(loss)(x), direction))
        return *fy.value_and_grad(loss)(x), second(x)

    graph = optimize(fy.trace(both, x))
    return lambda x: interpret(graph, x)


@pytest.mark.parametrize("name", SMOOTH)
def test_against_finite_differences(name):
    function, x = SMOOTH[name][0], np.array(SMOOTH[name][1], float)
    direction, step = np.random.default_rng(0).uniform(0.5, 1, x.shape), 1e-6
    at = derivatives(function, x, direction)
    (value, first, second), low, high = at(x), at(x - step * direction), at(x + step * direction)
    assert np.isfinite([value, *first.flat, *second.flat]).all()
    assert not first[~np.isfinite(x)].any() and not second[~np.isfinite(x)].any()
    close = {"rtol": 1e-5, "atol": 1e-6}
    np.testing.assert_allclose(np.vdot(first, direction), (high[0] - low[0]) / 2 / step, **close)
    np.testing.assert_allclose(second, (high[1] - low[1]) / 2 / step, **close)


# At a kink or a jump: the points, and the gradient there.
KINKS = {
    "modf": (lambda x: np.modf(x)[0], [-2, -0.0, 0, 3], [1, 1, 1, 1]),
    "sign": (lambda x: np.sign(x) + np.heaviside(x, 0.5), [0, inf], [0, 0]),
    "heaviside": (lambda x: np.heaviside(np.arange(2.0), x), [3, 3], [1, 0]),
    "clip": (lambda x: np.clip(x, 0, 1), [0, 1, inf], [0.5, 0.5, 0]),
    "interp": (lambda x: np.interp(x, [0, 1, 2], [0, 3, 4]), [-1, 0, 1, 2, 3], [0, 3, 1, 1, 0]),
    "elu": (nn.elu, [0, 800, -inf], [1, 1, 0]),
}


@pytest.mark.parametrize("name", KINKS)
def test_at_kinks(name):
    function, x, wanted = KINKS[name][0], np.array(KINKS[name][1], float), KINKS[name][2]
    graph = fy.trace(fy.grad(lambda x: function(x).sum()), x)
    np.testing.assert_array_equal(run_optimized(graph, x)[0], wanted)


def test_sinc_has_its_derivatives_at_zero():
    second = fy.grad(fy.grad(np.sinc))
    assert second(0.0) == pytest.approx(-3.28987, abs=1e-5)
    graph = fy.trace(fy.grad(fy.grad(second)), np.float32(1e-4))
    assert run_optimized(graph, np.float32(1e-4))[0] == pytest.approx(np.pi**4 / 5)


def test_a_variance_has_gradient_zero_at_what_it_leaves_out():
    gradient = fy.jit(fy.grad(lambda x: np.var(x, where=~np.isnan(x))))
    assert gradient(np.array([1, nan, 3], "f4")).tolist() == [-1, 0, 1]


def test_a_selected_nan_still_shows():
    graph = fy.trace(fy.grad(lambda x: np.sum(np.sqrt(x), where=x != 4)), np.ones(3))
    np.testing.assert_array_equal(run_optimized(graph, np.array([-1.0, 0, 4]))[0], [nan, inf, 0])
