"""Calls of jit functions: arguments, results, and when they are traced again."""

import collections.abc
import dataclasses
import functools
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusery as fy
from tests.numpy_checks import assert_same, check, check_jit

X = np.array([1, 2, 3], "f4")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Affine:
    scale: np.ndarray
    shift: float
    name: str = "affine"

    def __call__(self, x):
        return x * self.scale + np.full(3, self.shift, "f4")


def test_it_traces_once_for_each_shape_and_dtype(traces):
    double = fy.jit(lambda x: x * 2)
    for _ in range(2):
        for x in (X, X + 1, X[:2], X.astype("i4")):
            assert_same(double(x), x * 2)
    assert len(traces) == 3


def test_layout_and_byte_order_need_no_new_trace(traces):
    double = fy.jit(lambda x: x * 2)
    for x in (X, np.arange(6, dtype="f4")[::-2], X.astype(">f4"), np.broadcast_to(X[0], 3)):
        assert_same(double(x), x * 2)
    assert len(traces) == 1


def test_buffers_are_arrays():
    assert_same(fy.jit(lambda x: x * 2)(memoryview(X)), X * 2)


def test_numbers_are_inputs(traces):
    scale = fy.jit(lambda x, k: x * k)
    for k in (0.5, -3.0, 2, 5, np.float64(2), np.float64(3)):
        assert_same(scale(X, k), X * k)
    assert len(traces) == 3


def test_static_arguments_strings_and_flags_are_compiled_in(traces):
    @functools.partial(fy.jit, static_argnums=1)
    def f(x, shape, how="sum", negate=False):
        y = getattr(x, how)() * np.ones(shape, "f4")
        return -y if negate else y

    for _ in range(2):
        assert_array_equal(f(X, (2,)), [6, 6])
        assert_array_equal(f(X, shape=1, how="max"), [3])
        assert_array_equal(f(X, (2,), negate=True), [-6, -6])
    assert len(traces) == 3


def test_static_values_that_compare_equal_are_told_apart():
    scale = fy.jit(lambda x, k: x * k, static_argnums=[-1])
    for k in (1, 1.0, 0.0, -0.0):
        assert_same(scale(X.astype("i4"), k), X.astype("i4") * k, exact=True)


def test_nested_arguments_and_results(traces):
    def f(params, pair, nothing):
        total = params["a"][0] + params["a"][1] * pair.second
        return {"sum": total, "rest": [Pair(pair.first, nothing), (), 4]}

    compiled = fy.jit(f)
    for k in (1.0, 2.0):
        args = {"a": [X, X * k]}, Pair(X + k, k), None
        result = compiled(*args)
        assert_same(result, f(*args))
        assert type(result["rest"][0]) is Pair
    assert len(traces) == 1


def test_the_order_of_keys_cannot_swap_arrays():
    subtract = fy.jit(lambda d, **k: d["a"] - d["b"] + k["a"] - k["b"])
    assert_array_equal(subtract({"a": X, "b": X * 0}, a=X, b=X * 0), X * 2)
    assert_array_equal(subtract({"b": X * 0, "a": X}, b=X * 0, a=X), X * 2)


def test_one_array_passed_twice_is_two_inputs():
    subtract = fy.jit(lambda a, b: a - b)
    assert_array_equal(subtract(X, X), [0, 0, 0])
    assert_array_equal(subtract(X, X * 0), X)


def test_dataclasses_go_in_and_out(traces):
    f = fy.jit(lambda layer, x: dataclasses.replace(layer, scale=layer(x)))
    for shift in (1.0, 2.0):
        result = f(Affine(X, shift), X)
        assert type(result) is Affine and result.name == "affine"
        assert_array_equal(result.scale, X * X + shift)
    assert len(traces) == 1


def test_results_alias_nothing():
    f = fy.jit(lambda x: (x, x, x[:]))
    arrays = [X, *f(X), *f(X)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_an_array_that_is_only_measured_is_still_checked():
    size = fy.jit(lambda x: len(x))
    assert (size(X), size(X[:2]), size(X)) == (3, 2, 3)


def test_methods(traces):
    class Layer:
        def __init__(self, w):
            self.w = w

        @fy.jit
        def apply(self, x):
            return self.w * x

    assert_array_equal(Layer(X).apply(X), X * X)
    assert_array_equal(Layer(-X).apply(x=X), -X * X)
    assert_array_equal(Layer(2 * X).apply(X), 2 * X * X)
    assert len(traces) == 2


def test_other_jit_functions_are_inlined(graphs):
    inner = fy.jit(lambda x: np.array([x[1], x[0]]))
    assert_array_equal(fy.jit(lambda x: inner(x) + inner(x * 2))(X), [6, 3])
    assert len(graphs) == 1


def test_functions_are_arguments_like_any_other(traces):
    apply = fy.jit(lambda f, x: f(x))
    for w in (X, X + 1):
        assert_array_equal(apply(lambda x, w=w: x * w, X), X * w)
    assert len(traces) == 1
    assert_array_equal(apply(np.negative, X), -X)


def test_it_keeps_its_name_and_shows_its_graph_and_program():
    @fy.jit(options={"fuse": False})
    def wave(x):
        """A docstring."""
        return np.sin(x) + 1

    assert (wave.__name__, wave.__doc__) == ("wave", "A docstring.")
    assert "sin" in str(wave.graph(X))
    assert len(wave.program(X).manifest.run) == 2
    assert_same(wave(X), np.sin(X) + 1)


def test_it_compiles_with_the_given_client(service, tmp_path):
    assert_array_equal(fy.jit(lambda x: x * 7, client=service.client(tmp_path))(X), X * 7)
    assert any(tmp_path.iterdir())


def test_many_threads_and_shapes():
    double = fy.jit(lambda x: x * 2)
    arrays = [X[: 2 + i % 2] + i for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(arrays, pool.map(double, arrays)):
            assert_array_equal(result, x * 2)


def test_an_index_out_of_range_raises_and_the_function_lives_on():
    pick = fy.jit(lambda x, i: x[i])
    with pytest.raises(IndexError, match="index 3"):
        pick(X, 3)
    assert pick(X, -1) == 3


def test_ordinary_numerical_code():
    def attention(q, k, v):
        scores = q @ k.T / np.sqrt(q.shape[-1]).astype(q.dtype)
        scores = np.where(np.tril(np.ones(scores.shape, bool)), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return weights @ v

    check_jit(attention, *np.random.default_rng(0).normal(size=(3, 5, 8)).astype("f4"))


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        ("expected a function", lambda: fy.jit(3)),
        ("both static and donated", lambda: fy.jit(abs, 0, 0)),
        ("static_argnums has 2", lambda: fy.jit(lambda x: x, static_argnums=2)(X)),
        ("positions", lambda: fy.jit(abs, static_argnums="x")),
        (
            "argument 'x'.*datetime",
            lambda: fy.jit(lambda x: x)(X.astype("i8").view("datetime64[s]")),
        ),
        ("MaskedArray", lambda: fy.jit(lambda x: x)(np.ma.masked_less(X, 2))),
        ("cannot return a set", lambda: fy.jit(lambda x: {1})(X)),
        ("not a Spec", lambda: fy.jit(lambda x: -x)(fy.Spec(3))),
        ("no option", lambda: fy.jit(abs, options={"fast": True})),
    ],
)
def test_bad_use(pattern, call):
    with pytest.raises(fy.FuseryError, match=pattern):
        call()


@pytest.mark.parametrize("first", [-1.5, 0.25, 7, np.nan])
@pytest.mark.parametrize("rate", [0.5, 2.0])
def test_built_in_max_min_and_round_take_traced_scalars(first, rate):
    def limited(x, rate):
        return x * min(rate, 1.0), x / max(x[0], 0.5), max([x[1], x[0], x[2]]), round(x[0], 1)

    check(limited, np.array([first, 2, 3], "f4"), rate)


def test_vectorized_math_functions_take_arrays():
    erf = np.vectorize(math.erf)
    check(lambda x: erf(x) + np.vectorize(math.atan2)(x, 2), X)


@fy.jit
def doubled(x):
    return x * 2


def test_a_jit_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    total = fy.jit(np.sum, static_argnums=1)
    assert total(X, 0) == pickle.loads(pickle.dumps(total))(X, 0) == 6


def test_scipys_sigmoid_is_traced():
    from scipy.special import expit

    x = np.array([-np.inf, -200, -1, 0, 3, 200, np.nan], "f4")
    check(lambda x, n: (expit(x), expit(n)), x, np.arange(3))
    assert fy.grad(lambda x: expit(x).sum())(x[[1, 3, 5]]).tolist() == [0, 0.25, 0]


def test_a_number_answers_questions_as_a_number():
    def asks(x, n):
        return [
            x * answer
            for value in (x, n, x.sum())
            for answer in (
                hasattr(value, "__len__"),
                hasattr(value, "numpy"),
                getattr(value, "ndim", 5),
                np.iterable(value),
                isinstance(value, collections.abc.Iterable),
                n == (3, 3),
            )
        ]

    check(asks, np.ones(2, "f4"), 3)


def test_a_quantile_outside_0_to_1_is_an_error():
    quantile = fy.jit(lambda x, q: np.quantile(x, q))
    assert quantile(np.arange(5.0), np.array([0.25])) == 1
    with pytest.raises(IndexError):
        quantile(np.arange(5.0), np.array([-0.25]))
