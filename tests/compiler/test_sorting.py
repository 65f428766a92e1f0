"""The CPU's sorting network, and the radix sort behind it."""

import math

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.ir import dialect

RNG = np.random.default_rng(0)
LENGTHS = [1, 2, 31, 32, 33, 64, 65, 97, 129, 700, 1024, 2100, 8200, 65_536, 65_537]


def keys(dtype, length):
    if dtype == "int64":
        limits = np.iinfo(dtype)
        yield RNG.integers(-3, 3, length)
        yield RNG.integers(limits.min, limits.max, length)
        yield RNG.choice([limits.min, -1, 0, 1, 2, limits.max - 1, limits.max], length)
    else:
        yield RNG.standard_normal(length).astype(dtype)
        yield RNG.choice([-np.inf, -1, -0.0, 0, 1e-40, np.inf, np.nan], length).astype(dtype)
        yield np.append(1 + RNG.random(length - 1) * 1e-13, -1e30).astype(dtype)  # low bits alone


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64"])
def test_every_length_is_sorted_stably(dtype):
    graph = fy.trace(np.argsort, fy.Spec((fy.Dim("n", max=70_000),), dtype))
    run = fy.Client().compile(graph).load()
    for length in LENGTHS:
        for x in keys(dtype, length):
            np.testing.assert_array_equal(run(x), np.argsort(x, kind="stable"))


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (actual, expected)))


@pytest.mark.parametrize("target", [x for x in targets.runnable() if x not in targets.EXTENDED])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_values_alone_keep_the_order_of_zeros_and_nans(dtype, target):
    graph = fy.trace(np.sort, fy.Spec((fy.Dim("n", max=70_000),), dtype))
    run = fy.Client().compile(graph, target).load()
    for length in LENGTHS:
        for x in keys(dtype, length):
            x[::3] *= -1
            assert_same_bits(run(x), np.sort(x, kind="stable"))


@pytest.mark.parametrize("shape", [(2**16 + 1,), (2, 100_003)])
def test_threads_sort_the_parts_of_a_long_row(shape):
    graph = fy.trace(np.sort, fy.Spec(shape))
    assert len(driver.plan_graph(graph, targets.host(), Options()).kernels) > 1
    run = fy.Client().compile(graph).load()
    for x in keys("float32", math.prod(shape)):
        for rows in (x.reshape(shape), np.sort(x).reshape(shape), -np.sort(x).reshape(shape)):
            assert_same_bits(run(rows), np.sort(rows, kind="stable"))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("float64", (3, 150), 1),
        ("float16", (37, 5), 0),
        ("bool", (2, 3, 4), 1),
        ("int8", (1, 20), 1),
        ("uint32", (4, 2), 1),
        ("uint64", (2, 9), 1),
    ],
)
def test_any_dtype_is_sorted_along_any_axis(dtype, shape, axis):
    x = RNG.integers(-99, 99, shape).clip(0 if dtype == "bool" else None).astype(dtype)
    assert_same_bits(fy.jit(lambda x: np.sort(x, axis))(x), np.sort(x, axis))


@pytest.mark.parametrize(
    ("function", "needs_indices"),
    [
        (np.sort, False),
        (lambda x: np.median(x, 0), False),
        (lambda x: np.take_along_axis(x, np.argsort(-x), 1), True),
        (lambda x: x[np.arange(6), np.argsort(x)], True),
    ],
)
def test_indices_are_left_out_only_for_an_array_in_its_own_order(function, needs_indices):
    plan = driver.plan_graph(fy.trace(function, fy.Spec((6, 6))), targets.host(), Options())
    stages = [stage for text in plan.kernels.values() for stage in dialect.read(text).stages]
    assert [not stage.fn for stage in stages if stage.kind == "sort"] == [needs_indices]
