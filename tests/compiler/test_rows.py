"""Maps and row programs on a CPU: extremes, pipelines, and results written past the cache."""

import re

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.backends.cpu.nests import nest_of
from fusery_compiler.backends.cpu.phases import phases_of
from fusery_compiler.ir import dialect
from tests.compiling import plan_of

RNG = np.random.default_rng(0)
RUNNABLE = [target for target in targets.runnable() if target not in targets.EXTENDED]


def assembly(function, *specs, target="x86-64-v4", **knobs):
    texts = []
    for source in driver.plan_graph(fy.trace(function, *specs), target, Options()).kernels.values():
        driver.compile_kernel(source, target, Options(), knobs, lambda *seen: texts.append(seen))
    return "".join(text for name, text in texts if name == "assembly")


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_extremes_of_a_row_show_a_nan_from_any_place(dtype, target):
    x = RNG.standard_normal((600, 300)).astype(dtype)
    x[np.arange(300), np.arange(300)] = np.nan
    x[np.arange(300, 600), np.arange(300)] = RNG.choice([-np.inf, np.inf, 9, -9], 300)
    run = fy.Client().compile(fy.trace(lambda x: (x.max(1), x.min(1)), x), target).load()
    np.testing.assert_array_equal(run(x), (x.max(1), x.min(1)))


def softmax(x):
    terms = np.exp(x - x.max(1, keepdims=True))
    return terms / terms.sum(1, keepdims=True)


def with_a_lasting_local(x):
    y = np.sin(x)
    for _ in range(3):
        x = x - (x * x).mean(1, keepdims=True) / 8
    return x * y + y.min(1, keepdims=True)


def with_results_on_the_way(x):
    y = x * np.cos(x[:, :1] / 64) + x[:1]
    top = y.max(1, keepdims=True)
    return y, top, y < top, (y - top).min(1)


def with_locals_in_registers(x):
    a, b = x / (x * x + 1), np.sqrt(np.abs(x))
    c, d = a * b + a, a - b
    total = np.abs(c * d).sum(1, keepdims=True)
    return c / total, d / total


def in_groups(x):
    groups = x.reshape(-1, 3, 260) + x[0].reshape(3, 260)
    return [groups - groups.mean(2, keepdims=True)]


def in_integers(x):
    return (x * x).argmax(1), x - x.sum(1, keepdims=True, dtype=x.dtype)


@pytest.mark.parametrize(
    ("function", "dtype", "length"),
    [
        (softmax, "float32", 256),
        (softmax, "float64", 263),
        (softmax, "float16", 300),
        (softmax, "float32", 17_001),
        (in_groups, "float32", 3 * 260),
        (with_a_lasting_local, "float32", 257),
        (with_locals_in_registers, "float32", 1024),
        (with_results_on_the_way, "float32", 319),
        (in_integers, "int32", 275),
    ],
)
def test_the_phases_of_a_row_program_work_on_different_rows(function, dtype, length):
    graph = fy.trace(function, fy.Spec((fy.Dim("rows", max=999), length), dtype))
    kernels = driver.plan_graph(graph, targets.host(), Options()).kernels.values()
    assert any(phases_of(dialect.read(source), 32) for source in kernels)
    run = fy.Client().compile(graph).load()
    for rows in (1, 2, 3, 211):
        x = (RNG.standard_normal((rows, length)) * (99 if dtype == "int32" else 1)).astype(dtype)
        if dtype != "int32":
            x[-1, -1] = np.nan
        tolerance = 1e-2 if dtype == "float16" else 1e-4
        for actual, expected in zip(run(x), function(x), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 100)


def test_the_totals_of_a_long_row_are_sums_of_sums():
    x = np.full((4, 2**20 + 5), 0.1, "float32")
    assert np.abs(fy.jit(lambda x: x - x.mean(1, keepdims=True))(x)).max() < 1e-6


@pytest.mark.parametrize(("shape", "dtype"), [((2, 1001, 3), "uint8"), ((1, 997, 21), "float16")])
def test_short_lines_meet_what_they_all_share(shape, dtype):
    def normalised(x, means):
        return (x - means[:, ::-1][:, :1]) * np.arange(shape[-1]).astype(dtype) + means[0, 0, 0]

    x, means = (RNG.integers(0, 99, s).astype(dtype) for s in (shape, (shape[0], 2, shape[2])))
    np.testing.assert_array_equal(fy.jit(normalised)(x, means), normalised(x, means))


@pytest.mark.parametrize(("length", "dtype"), [(5, "float32"), (6, "uint8"), (7, "float64")])
def test_short_rows_are_reduced_side_by_side(length, dtype):
    def summary(x):
        return x.sum(1), x.max(1), x.argmin(1), x[::-1, 1:].min(1)

    x = RNG.integers(0, 9, (1001, length)).astype(dtype)
    np.testing.assert_equal(fy.jit(summary)(x), summary(x))
    kernel = dialect.read(*plan_of(fy.trace(lambda x: x.max(1), x)).kernels.values())
    assert nest_of(kernel.stages[0], kernel.stages[0].sizes).form == "columns"


@pytest.mark.parametrize("donated", [(), (0,)])
def test_a_large_row_program_may_write_over_its_operand(donated):
    x = np.arange(8192 * 528, dtype="float32").reshape(8192, 528)
    centred = fy.jit(lambda x: x - x.max(1, keepdims=True), donate_argnums=donated)(x)
    assert (centred == np.arange(-527, 1)).all()


@pytest.mark.parametrize(
    ("target", "rows", "streams"),
    [("x86-64-v3", 8192, True), ("x86-64-v4", 8192, True), ("x86-64-v4", 1024, False)],
)
def test_only_a_large_result_is_written_past_the_cache(target, rows, streams):
    text = assembly(lambda x: x - x.max(1, keepdims=True), fy.Spec((rows, 1024)), target=target)
    assert ("movnt" in text) == ("sfence" in text) == streams


@pytest.mark.parametrize(("rows", "stream"), [(8192, 0), (1024, 1)])
def test_a_knob_overrules_whether_a_result_goes_past_the_cache(rows, stream):
    text = assembly(np.negative, fy.Spec((rows, 1024)), stream=stream)
    assert ("movnt" in text) == stream


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "float32"])
def test_the_end_of_an_open_row_is_read_under_its_mask(dtype):
    text = assembly(np.min, fy.Spec((fy.Dim("n", 2000),), dtype))
    assert re.search(r"\(%r\w+,%r\w+(,\d)?\), %[xyz]mm\d+ \{%k", text)


@pytest.mark.parametrize("donated", [(), (0,)])
def test_large_results_are_whole_wherever_they_start(donated):
    def shifted(x, y):
        return x + y[:, None], np.concatenate([y[:1], (x * 2).ravel()])

    x = np.arange(4099 * 1040 + 1, dtype="float32")[1:].reshape(4099, 1040)
    y = np.arange(4099, dtype="float32")
    expected = shifted(x, y)
    for actual, wanted in zip(fy.jit(shifted, donate_argnums=donated)(x, y), expected):
        assert np.array_equal(actual, wanted)
