"""Maps and row programs on a CPU: long extremes, and results that are written past the cache."""

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.options import Options
from fusery_compiler import driver

RNG = np.random.default_rng(0)
RUNNABLE = [target for target in targets.runnable() if target not in targets.EXTENDED]


def assembly(function, *specs, target="x86-64-v4"):
    texts = []
    for source in driver.plan_graph(fy.trace(function, *specs), target, Options()).kernels.values():
        driver.compile_kernel(source, target, Options(), {}, lambda *seen: texts.append(seen))
    return "".join(text for name, text in texts if name == "assembly")


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_extremes_of_a_row_show_a_nan_from_any_place(dtype, target):
    x = RNG.standard_normal((600, 300)).astype(dtype)
    x[np.arange(300), np.arange(300)] = np.nan
    x[np.arange(300, 600), np.arange(300)] = RNG.choice([-np.inf, np.inf, 9, -9], 300)
    run = fy.Client().compile(fy.trace(lambda x: (x.max(1), x.min(1)), x), target).load()
    np.testing.assert_array_equal(run(x), (x.max(1), x.min(1)))


@pytest.mark.parametrize(
    ("target", "rows", "streams"),
    [("x86-64-v3", 8192, True), ("x86-64-v4", 8192, True), ("x86-64-v4", 1024, False)],
)
def test_only_a_large_result_is_written_past_the_cache(target, rows, streams):
    text = assembly(lambda x: x - x.max(1, keepdims=True), fy.Spec((rows, 1024)), target=target)
    assert ("movnt" in text) == ("sfence" in text) == streams


@pytest.mark.parametrize("donated", [(), (0,)])
def test_large_results_are_whole_wherever_they_start(donated):
    def shifted(x, y):
        return x + y[:, None], np.concatenate([y[:1], (x * 2).ravel()])

    x = np.arange(4099 * 1040 + 1, dtype="float32")[1:].reshape(4099, 1040)
    y = np.arange(4099, dtype="float32")
    expected = shifted(x, y)
    for actual, wanted in zip(fy.jit(shifted, donate_argnums=donated)(x, y), expected):
        assert np.array_equal(actual, wanted)
