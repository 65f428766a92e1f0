"""Where compilers are known to go wrong, through `fy.jit`, against NumPy on the same function."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import fusery as fy
from fusery.errors import OutOfRangeError
from tests.compiler.properties.reference import SIGN, distance

LENGTH = 67  # whole vectors of any width, and then a tail of 3
NAN, INF = np.nan, np.inf
FLOATS = [np.float32, np.float64]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def specials(dtype):
    info = ml_dtypes.finfo(dtype)
    values = [0, 1, 0.1, 2, 3, 7.5, INF, NAN, info.max, info.tiny, info.smallest_subnormal]
    return np.array([*values, *(-value for value in values)], dtype)


def pairs(values):
    return np.array(list(itertools.product(values, values)), values.dtype).T


def everywhere(*columns):
    """Arguments of one length in which every row of the columns visits the body and the tail."""
    for start in range(0, len(columns[0]), 3):
        yield [np.resize(np.roll(column, -start), LENGTH) for column in columns]


def assert_matches(function, calls, ulps=0, signed_zeros=True):
    compiled = fy.jit(function)
    for arguments in calls:
        results, wanted = compiled(*arguments), function(*arguments)
        for index, (ours, theirs) in enumerate(zip(results, wanted, strict=True)):
            ours, theirs = np.asarray(ours), np.asarray(theirs)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {index}"
            slack = np.where((theirs != theirs) | (not signed_zeros), SIGN, 0)
            if ulps:
                slack = np.fmax(slack, ulps * np.abs(np.spacing(theirs)))
            wrong = distance(ours, theirs) > slack
            assert not wrong.any(), f"result {index}: {ours[wrong]} is not {theirs[wrong]}"


@pytest.mark.parametrize("dtype", [*FLOATS, np.float16, ml_dtypes.bfloat16])
def test_arithmetic_gives_numpys_bits(dtype):
    def f(x, y):
        return x + y, x - y, x * y, x / y, np.sqrt(x), x * y + x, x < y, x == y, x != y, x >= y

    noise = np.random.default_rng(0).normal(size=(2, 60)).astype(dtype)
    assert_matches(f, everywhere(*np.concatenate([pairs(specials(dtype)), noise], 1)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_rewrite_loses_inf_nan_or_minus_zero(dtype):
    def f(x):
        cancelled = x + 0, 0 - x, x * 0, x - x, x / x, 0 / x, (x + 1) - 1, x * 2 / 2, x == x
        return *cancelled, x * 1, x / 3, x / 4, np.sqrt(x * x), np.sqrt(x) ** 2, 1 / (1 / x)

    assert_matches(f, everywhere(specials(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_passes_through_max_and_relu(dtype):
    def f(x, y):
        return (
            np.maximum(x, y),
            np.minimum(x, y),
            np.maximum(x, 0),
            np.clip(x, -1, 1),
            np.fmax(x, y),
        )

    assert_matches(f, everywhere(*pairs(specials(dtype))), signed_zeros=False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_ties_in_reductions_at_every_place(dtype):
    def f(x):
        along = [fn(x, axis) for fn in (np.max, np.argmax, np.argmin) for axis in (0, 1)]
        return (
            *along,
            x.min(),
            x.argmax(),
            np.maximum.accumulate(x, 1),
            np.argsort(x, kind="stable"),
        )

    upper, steps = np.triu(np.ones((LENGTH, LENGTH), bool)), np.arange(LENGTH) % 5 + 1
    planted = [np.where(np.eye(LENGTH), NAN, steps), np.where(upper, NAN, steps)]
    planted += [np.where(upper, 9, steps), np.where(upper, -INF, -INF)]
    assert_matches(f, [[x.astype(dtype)] for x in planted])


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("length", [3, LENGTH, 1031])
def test_masked_and_hugely_scaled_softmax(length):
    def f(x, mask, v):
        weights = softmax(np.where(mask, x, -INF))
        return weights, weights @ v, softmax(x * 1e30), softmax(x + (mask - 1) * np.float32(3e38))

    numbers = np.random.default_rng(length)
    x = numbers.normal(size=(6, length)).astype(np.float32) * np.float32([[1, 1, 1, 1, 1e4, 1]]).T
    mask = numbers.random(x.shape) < 0.5
    mask[0], mask[1], mask[2] = False, np.arange(length) == length - 1, np.arange(length) == 0
    x[5, -1], mask[3:, -1] = INF, True
    v = numbers.random((length, 5), np.float32)
    for ours, theirs in zip(fy.jit(f)(x, mask, v), f(x, mask, v)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-30, strict=True)


@pytest.mark.parametrize("length", [LENGTH, 100_003])
def test_variance_around_a_large_mean(length):
    def f(x):
        return x.var(1), x.std(), x.T.var(0, ddof=1)

    x = (np.random.default_rng(0).normal(size=(3, length)) + 1e4).astype(np.float32)
    for ours, exact in zip(fy.jit(f)(x), f(x.astype(np.float64))):
        np.testing.assert_allclose(ours, exact, rtol=1e-4)


def test_very_long_sums_stay_accurate():
    def f(x):
        return x.sum(), x.mean(), x.reshape(-1, 3).sum(0), x @ x, np.linalg.norm(x)

    count, tenth = 30_000_003, float(np.float32(0.1))
    exact = count * tenth, tenth, count / 3 * tenth, count * tenth**2, count**0.5 * tenth
    for ours, wanted in zip(fy.jit(f)(np.full(count, tenth, np.float32)), exact):
        np.testing.assert_allclose(ours, wanted, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    results = fy.jit(lambda x: (x.sum(), (x @ x).astype(dtype), np.cumsum(x)[-1]))(
        np.ones(4099, dtype)
    )
    assert [float(result) for result in results] == [float(dtype(4099))] * 3


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_divide_shift_and_wrap_around(dtype):
    def f(x, y):
        by_literals = x // 4, x % 4, x // 7, x % 7
        return x // y, x % y, np.fmod(x, y), *by_literals, x * y + x, abs(x), x << y, x >> y

    info = np.iinfo(dtype)
    values = [n for n in (0, 1, -1, 2, 7, -7, 8, 64, info.min, info.max) if n >= info.min]
    assert_matches(f, everywhere(*pairs(np.array(values, dtype))))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floor_division_and_remainder_of_floats(dtype):
    def f(x, y):
        return x // y, x % y, np.fmod(x, y)

    assert_matches(f, everywhere(*pairs(specials(dtype))))


def test_casts_to_integers_saturate():
    cast = fy.jit(lambda x: (x.astype(np.int8), x.astype(np.uint32), x.astype(np.int64)))
    values = np.float32([NAN, INF, -INF, -1.9, 300, 2**32, 2**63])
    wanted = [
        [0, 127, -128, -1, 127, 127, 127],
        [0, 2**32 - 1, 0, 0, 300, 2**32 - 1, 2**32 - 1],
        [0, 2**63 - 1, -(2**63), -1, 300, 2**32, 2**63 - 1],
    ]
    for x, *exact in everywhere(values, *wanted):
        assert [ours.tolist() for ours in cast(x)] == [column.tolist() for column in exact]


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_of_negative_bases(dtype):
    def f(x, y):
        return x**y, x**2, x**3, x**-1, x**-2, x**5, x**1.5, (-2) ** y

    values = np.array([-2, -1, -0.5, -0.0, 0, 1, 3, -3, 2.5, 1e10, INF, -INF, NAN], dtype)
    assert_matches(f, everywhere(*pairs(values)), ulps=4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_sine_and_cosine_of_huge_arguments(dtype):
    def f(x):
        return np.sin(x), np.cos(x), np.tan(x)

    huge = np.array([1e5, -1e9, 1e22, 1e30, 2.0**100, np.pi, 2**24 * np.pi, 1e-20], dtype)
    assert_matches(f, everywhere(np.concatenate([huge, specials(dtype)])), ulps=4)


def test_negative_indices_count_from_the_end_and_others_raise():
    def f(x, i):
        counts = np.zeros_like(x)
        np.add.at(counts, i, 1)
        return x[i], x[-1], x[[-1, 0, -2]], x[-2::-3], np.take_along_axis(x, i, 0), counts

    x, i = np.arange(LENGTH, dtype=np.float32), np.arange(LENGTH) * 2 - LENGTH
    assert_matches(f, [(x, i)])
    compiled = fy.jit(f)
    for place, index in itertools.product([0, -1], [LENGTH, -LENGTH - 1, 2**32, -(2**63)]):
        outside = i.copy()
        outside[place] = index
        with pytest.raises(OutOfRangeError):
            compiled(x, outside)


def test_empty_arrays():
    def f(x, y):
        reduced = x.sum(), x.prod(0), x.mean(0), x.max(1), (x > 0).all(), (x > 0).any(0)
        return *reduced, x + y, x.T @ x, np.cumsum(x, 0), np.concatenate([x, y]), np.sort(x, 0)

    assert_matches(f, [(np.zeros((0, LENGTH), np.float32), np.ones((1, LENGTH), np.float32))])
    with pytest.raises(ValueError, match=r"(?i)empty|zero-size|no elements"):
        fy.jit(lambda x: x.max())(np.zeros(0))


def test_gradients_with_repeated_indices_ties_and_zeros():
    def loss(table, level, bent, factors, running, ids):
        kinks = np.maximum(bent, 0).sum() + abs(bent).sum()
        products = factors.prod(1).sum() + np.cumprod(running).sum()
        return table[ids].sum() + level.max() + kinks + products

    places = np.arange(LENGTH)
    ids, bent = places % 3 - 1, (places % 3 - 1).astype(np.float32)
    factors = np.ones((3, LENGTH), np.float32)
    factors[:, 0], factors[1:, -1], factors[2, 1] = 2, 0, 0
    running, tied = (places != 65).astype(np.float32), places % 22 == 0
    arguments = np.zeros(5, np.float32), tied.astype(np.float32), bent, factors, running, ids
    table, level, bent, factors, running = fy.jit(fy.grad(loss, (0, 1, 2, 3, 4)))(*arguments)
    assert table.tolist() == [22, 22, 0, 0, 23]
    assert level.tolist() == (tied / 4).tolist()
    assert bent.tolist() == np.resize([-1, 1.5, 2], LENGTH).tolist()
    assert factors.tolist() == [[1] + [2] * 66, [0] * 66 + [2], [0] * 67]
    assert running.tolist() == [*range(65, 0, -1), 2, 0]


def test_outputs_alias_neither_inputs_nor_each_other():
    x = np.arange(LENGTH, dtype=np.float32)
    f = fy.jit(lambda x: (x, x * 1, x.reshape(1, -1), x + 1, x + 1))
    arrays = [x, *f(x), *f(x)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_bfloat16_values_are_moved_without_a_support_library():
    def f(a, b, row):
        product = a * b
        wide = np.broadcast_to(np.maximum(b, product), (13, 24))
        return (np.concatenate([product * row, wide], 1),)

    numbers = np.random.default_rng(0)
    shapes = (13, 1), (13, 1), (1, 513)
    assert_matches(f, [[numbers.normal(size=s).astype(ml_dtypes.bfloat16) for s in shapes]])
