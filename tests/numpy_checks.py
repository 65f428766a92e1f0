"""Compare a traced NumPy function with NumPy itself."""

import copy
import warnings

import numpy as np

import fusery as fy
from fusery import trees
from fusery.graph.interpreter import interpret

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}
TOLERANCES |= {"complex64": 2e-5, "complex128": 1e-12}


def in_numpy(function, *args):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*copy.deepcopy(args))


def interpreted(function, *args, passes=lambda graph: graph):
    """The function's results, by way of its graph and the reference interpreter."""
    graph = fy.trace(function, *args)
    results = interpret(passes(graph), *trees.flatten(args)[0])
    return graph.results.unflatten(results) if graph.results else results[0]


def optimized(function, *args):
    """The same after the compiler's passes."""
    from fusery_compiler.passes import optimize

    return interpreted(function, *args, passes=optimize)


def assert_same(ours, expected, exact=False, label=""):
    """The same nesting, shapes, dtypes and values, NaN and infinity included."""
    (leaves, tree), (wanted, nesting) = trees.flatten(ours), trees.flatten(expected)
    assert list(tree.paths()) == list(nesting.paths()), label
    for path, got, want in zip(tree.paths(), map(np.asarray, leaves), map(np.asarray, wanted)):
        where = f"{label} {path}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        if want.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(got, want, where)
            continue
        tolerance = 0 if exact else TOLERANCES[want.dtype.name]
        if want.dtype.kind == "c" and exact:
            got, want = (np.stack([x.real, x.imag]) for x in (got, want))
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        got, want = got.astype(wide), want.astype(wide)
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=where)
        if exact:
            zero = want == 0
            np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(want[zero]), where)


def check(function, *args, exact=False, label=""):
    assert_same(interpreted(function, *args), in_numpy(function, *args), exact, label)


def check_jit(function, *args):
    assert_same(fy.jit(function)(*args), in_numpy(function, *args))
