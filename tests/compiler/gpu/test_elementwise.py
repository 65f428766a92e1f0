"""Every elementwise primitive on GPUs, at the values that are hard for each dtype."""

import numpy as np
import pytest

import fusery as fy
from fusery.graph import Graph, Spec
from fusery.graph.primitives import Input
from fusery.graph.spec import REAL_DTYPES, accumulator, kind_of
from tests import gpus
from tests.compiler.elementwise import accuracy
from tests.compiler.elementwise.test_primitives import cases_on, check, hard_values
from tests.compiling import check_results

QUICK = ("int8", "uint64", "bool", "float32")


def grid_for(cases, dtype):
    """The arguments of each case: every hard value, or every pair of them."""
    values = hard_values(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    by_arity = {1: [values], 2: [x, y], 3: [np.arange(x.size) % 3 == 0, x, y]}
    return [by_arity[len(case.inputs)] for case in cases]


def without_subnormals(case, given):
    """Those arguments that a device gets right though it flushes subnormals, as Vulkan's may."""
    kept = np.ones(given[0].shape, bool)
    for x in (*given, case.expected(*given)):
        if kind_of(x.dtype) == "f":
            held = x.astype(accumulator(x.dtype))
            info = np.finfo(held.dtype)  # a function of what is nearly one may pass through one
            kept &= ~((held != 0) & (np.abs(held) < info.tiny / info.eps))
    return given if kept.all() else [x[kept] for x in given]


def fair(device, cases, arguments):
    return list(map(without_subnormals, cases, arguments)) if device[0] == "vulkan" else arguments


def run_cases(on_gpu, cases, arguments):
    """The result of each case on its own arguments, all from one program."""
    inputs = {}
    for array in (array for each in arguments for array in each):
        name = f"x{len(inputs)}"
        inputs.setdefault(id(array), (Input(name, Spec(array.shape, array.dtype))(), array))
    outputs = [case.op(*(inputs[id(x)][0] for x in each)) for case, each in zip(cases, arguments)]
    nodes, arrays = zip(*inputs.values())
    return on_gpu(Graph(outputs, nodes), arrays)


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(d, marks=[] if d.name in QUICK else pytest.mark.slow) for d in REAL_DTYPES],
    ids=str,
)
def test_agrees_with_the_reference(device, on_gpu, dtype):
    cases = cases_on(dtype)
    arguments = fair(device, cases, grid_for(cases, dtype))
    for case, given, result in zip(cases, arguments, run_cases(on_gpu, cases, arguments)):
        check(case, lambda *_, result=result: result, given)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_the_oldest_driver_reads_the_ptx(dtype):
    cases = cases_on(dtype)
    run_cases(lambda graph, _: gpus.check_oldest_driver_reads(graph), cases, grid_for(cases, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_functions_are_within_four_ulp(device, on_gpu, dtype):
    rng, names = np.random.default_rng(0), accuracy.FUNCTIONS
    arguments = [accuracy.arguments_for(name, dtype, 5000, rng) for name in names]
    cases = [accuracy.case_of(name, dtype) for name in names]
    arguments = fair(device, cases, arguments)
    results = run_cases(on_gpu, cases, arguments)
    errors = {
        name: accuracy.worst(name, [lambda *_, result=result: result], given)
        for name, given, result in zip(names, arguments, results)
    }
    assert {name: error for name, error in errors.items() if error[0] > 4} == {}


def test_a_widened_integer_is_compared_with_its_sign(on_gpu):
    def compared(x):
        wide = x.astype("int64")
        return wide, wide < 0, wide < 5, wide >= 1, 7 % (wide | 1)

    x = np.array([-(2**31), -40, -1, 0, 1, 5, 2**31 - 1], "int32")
    check_results(on_gpu(fy.trace(compared, x), [x]), compared(x))
