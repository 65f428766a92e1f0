"""The transcendental functions, against the same functions in a wider type."""

import functools

import numpy as np
import pytest
from mlir import ir

from fusery.graph.spec import FLOAT32, FLOAT64
from fusery_compiler.backends.elementwise import expand
from tests.compiler.elementwise import accuracy
from tests.compiler.elementwise.harness import HOST, RUNNABLE, Loaded, compile_cases, object_of

both_widths = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


@functools.cache
def library(dtype, target):
    cases = [accuracy.case_of(name, dtype) for name in accuracy.FUNCTIONS]
    return dict(zip(accuracy.FUNCTIONS, compile_cases(cases, target, shape=(4,))))


def kernels(name, dtype):
    return [library(dtype, target)[name] for target in RUNNABLE]


@both_widths
@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_within_four_ulp(name, dtype):
    count = 4_000 if (name, dtype) == ("erf", FLOAT64) else 40_000
    arguments = accuracy.arguments_for(name, dtype, count, np.random.default_rng(0))
    error, at = accuracy.worst(name, kernels(name, dtype), arguments)
    assert error <= 4, at


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_floats_nearest_to_multiples_of_a_right_angle(name):
    nearest = {FLOAT32: 16367173 * 2.0**72, FLOAT64: 6381956970095103 * 2.0**797}
    for dtype, x in nearest.items():
        angles = np.append(np.arange(1, 700_000) * (np.pi / 2), [x, 2 * x]).astype(dtype)
        error, at = accuracy.worst(name, kernels(name, dtype), [angles])
        assert error <= 4, at


@both_widths
def test_results_that_people_expect_to_be_exact(dtype):
    whole = np.arange(1.0, 11.0)
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    facts = [
        ("pow", [bases, exponents], bases**exponents),
        ("pow", [whole**2, whole * 0 + 0.5], whole),
        ("exp2", [[-149, -1, 0, 127]], [2.0**-149, 0.5, 1, 2.0**127]),
        ("log2", [[2.0**-149, 0.5, 1, 2.0**127]], [-149, -1, 0, 127]),
        ("log10", [[10**k for k in range(11)]], range(11)),
        ("cbrt", [-(whole**3)], -whole),
        ("exp", [[0, -1e4, -1e9]], [1, 0, 0]),
        ("cos", [[0, 1e-9, np.pi, 2 * np.pi]], [1, 1, -1, 1]),
        ("sin", [[np.pi / 2, -np.pi / 2]], [1, -1]),
        ("cosh", [[0]], [1]),
        ("tanh", [[20, -np.inf]], [1, -1]),
        ("erf", [[6, -np.inf]], [1, -1]),
        ("hypot", [[3, 5], [4, 12]], [5, 13]),
    ]
    for name, arguments, expected in facts:
        for kernel in kernels(name, dtype):
            actual = kernel(*(np.array(x, dtype) for x in arguments))
            np.testing.assert_array_equal(actual, expected, err_msg=name)


@both_widths
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_never_pass_one(name, dtype):
    rng = np.random.default_rng(0)
    peaks = rng.integers(0, 1000, 200_000) * (np.pi / 2) + rng.uniform(-1e-3, 1e-3, 200_000)
    x = np.concatenate([peaks, np.linspace(0, 1e-3, 50_000), np.linspace(3, 20, 200_000)])
    for kernel in kernels(name, dtype):
        assert np.abs(kernel(x.astype(dtype))).max() == 1


@both_widths
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "log", "log2"])
def test_a_slow_lane_does_not_change_its_neighbours(name, dtype):
    x = np.random.default_rng(0).uniform(0, 100, 4000).astype(dtype)
    mixed = x.copy()
    mixed[::2] = np.inf
    for kernel in kernels(name, dtype):
        np.testing.assert_array_equal(kernel(mixed)[1::2], kernel(x)[1::2])


@both_widths
@pytest.mark.parametrize("shape", [None, (3,), (41,)], ids=str)
def test_a_result_does_not_depend_on_the_length_of_its_vector(shape, dtype):
    names, x = ["exp", "tanh", "erf"], accuracy.spread(dtype, 800, np.random.default_rng(0))
    cases = [accuracy.case_of(name, dtype) for name in names]
    for name, kernel in zip(names, compile_cases(cases, shape=shape)):
        np.testing.assert_array_equal(kernel(x), library(dtype, HOST)[name](x))


def test_lanes_past_the_end_hold_zero_rather_than_poison():
    text = """
    func.func @tail(%in: memref<5xf32>) -> vector<8xf32> {
      %0 = arith.constant 0 : index
      %padding = ub.poison : f32
      %x = vector.transfer_read %in[%0], %padding : memref<5xf32>, vector<8xf32>
      return %x : vector<8xf32>
    }"""
    with ir.Context():
        module = ir.Module.parse(text)
        expand(module, fma=True, features=frozenset())
        *_, read, _ = module.body.operations[0].entry_block.operations
        assert module.operation.verify()
        assert read.padding.owner.attributes["value"].value == 0


REDUCE = """
func.func @{kind}(%in: memref<{lanes}xf32>, %out: memref<2xf32>) {{
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %x = vector.load %in[%0] : memref<{lanes}xf32>, vector<{lanes}xf32>
  %start = memref.load %out[%1] : memref<2xf32>
  %alone = vector.reduction <{kind}f>, %x : vector<{lanes}xf32> into f32
  %joined = vector.reduction <{kind}f>, %x, %start : vector<{lanes}xf32> into f32
  memref.store %alone, %out[%0] : memref<2xf32>
  memref.store %joined, %out[%1] : memref<2xf32>
  return
}}"""


@pytest.mark.parametrize("lanes", [1, 7, 32])
@pytest.mark.parametrize("kind", ["maximum", "minimum"])
def test_reductions_see_every_lane_and_keep_nan(kind, lanes):
    loaded = Loaded([object_of(REDUCE.format(kind=kind, lanes=lanes), RUNNABLE[0])])
    reduce = getattr(np, kind).reduce
    for position in range(lanes + 1):
        for odd_one in (np.nan, np.inf, -np.inf):
            values = np.random.default_rng(position).standard_normal(lanes + 1).astype(FLOAT32)
            values[position] = odd_one
            out = np.array([0, values[-1]], FLOAT32)
            loaded.call(kind, values, out)
            np.testing.assert_array_equal(out, [reduce(values[:-1]), reduce(values)])
