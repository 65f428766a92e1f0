"""Every elementwise primitive, on every dtype that it takes, against its own `evaluate`."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from fusery.errors import DTypeError
from fusery.graph.primitives.elementwise import (
    BINARY,
    COMPARE,
    UNARY,
    Binary,
    Bitcast,
    Cast,
    Compare,
    Select,
    Unary,
)
from fusery.graph.spec import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    REAL_DTYPES,
    as_dtype,
    kind_of,
)
from tests.compiler.elementwise import accuracy
from tests.compiler.elementwise.harness import (
    HOST,
    RUNNABLE,
    Case,
    compile_cases,
    object_of_cases,
)

DTYPES = REAL_DTYPES
HALVES = [FLOAT16, BFLOAT16]


def cases_on(dtype):
    candidates = [
        *(Case(Unary(name), (dtype,)) for name in UNARY),
        *(Case(Binary(name), (dtype, dtype)) for name in BINARY),
        *(Case(Compare(name), (dtype, dtype)) for name in COMPARE),
        Case(Select(), (BOOL, dtype, dtype)),
        *(Case(op(other), (dtype,)) for op in (Cast, Bitcast) for other in DTYPES),
    ]
    return [case for case in candidates if well_typed(case)]


def well_typed(case):
    try:
        return case.result is not None
    except DTypeError:
        return False


def hard_values(dtype):
    rng = np.random.default_rng(0)
    if dtype == BOOL:
        return np.array([False, True])
    if kind_of(dtype) != "f":
        # Beside the ties of each float type too, where rounding twice shows.
        ties = [2**top + 2 ** (top - bits) for top in (11, 30, 62) for bits in (8, 11)]
        points = [0, 3, 6, 10, 65520, *(2**bits for bits in (3, 4, 5, 6, 7, 15, 31, 63)), *ties]
        near = [
            sign * (x + step) % 2**64 for x in points for step in (-1, 0, 1) for sign in (1, -1)
        ]
        noise = np.frombuffer(rng.bytes(16 * dtype.itemsize), dtype)
        return np.unique(np.concatenate([np.array(near, np.uint64).astype(dtype), noise]))
    points = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 255.9, 65504, 65520, 1e22, np.inf, np.nan]
    points += [2.0**bits for bits in (-1074, -149, -133, -25, -24, 7, 8, 15, 31, 32, 63, 64)]
    points += [1 + 2.0**-bits + step for bits in (8, 11) for step in (-(2**-40), 0, 2**-40)]
    points += [2**31 - 128, np.finfo(FLOAT32).max, np.finfo(FLOAT64).max]
    points += list(np.exp2(rng.uniform(-12, 40, 24)))
    with np.errstate(all="ignore"):
        return np.concatenate([points, np.negative(points)], dtype=FLOAT64).astype(dtype)


def check(case, kernel, arguments):
    actual, expected = kernel(*arguments), case.expected(*arguments)
    name = getattr(case.op, "fn", None)
    with np.errstate(all="ignore"):
        if name in accuracy.FUNCTIONS and kind_of(case.result) == "f":
            good = close(actual, expected)
        elif isinstance(case.op, Bitcast) and case.inputs[0] in HALVES:
            good = (actual.view(np.int16) == expected.view(np.int16)) | np.isnan(arguments[0])
            good |= np.isnan(actual) & np.isnan(expected)
        elif kind_of(case.result) == "f" and name not in ("max", "min"):
            good = same(actual, expected) & same_sign(actual, expected)
        else:
            good = same(actual, expected)
    at = int(np.argmin(good))
    assert good.all(), f"{case}: {[x[at] for x in arguments]} gave {actual[at]}, not {expected[at]}"


def same(actual, expected):
    return (actual == expected) | (np.isnan(actual) & np.isnan(expected))


def same_sign(actual, expected):
    return (np.signbit(actual) == np.signbit(expected)) | np.isnan(expected)


def close(actual, expected):
    """A few floats apart at most. test_accuracy holds the bound itself, against wider types."""
    integers = as_dtype(f"int{8 * actual.itemsize}")
    distance = np.abs(actual.view(integers) - expected.view(integers))
    near = (distance <= (1 if actual.dtype in HALVES else 6)) & np.isfinite(actual + 0 * expected)
    return (near | same(actual, expected)) & same_sign(actual, expected)


def check_all(cases, target=HOST, shape=(8,)):
    for case, kernel in zip(cases, compile_cases(cases, target, shape)):
        grids = np.meshgrid(*map(hard_values, case.inputs))
        check(case, kernel, [grid.ravel() for grid in grids])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vectors_agree_with_the_reference(dtype):
    check_all(cases_on(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, (), (1,), (5,), (32,), (3, 8), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_shape_and_target_agrees_with_the_reference(dtype, target, shape):
    check_all(cases_on(dtype), target, shape)


def delicate_cases():
    """One of each thing that has a slow path, or that some CPU has no instruction for."""
    floats = [FLOAT32, FLOAT64]
    return [
        *(Case(Binary(name), (d, d)) for name in ("floordiv", "max") for d in floats),
        *(Case(Unary(name), (FLOAT32,)) for name in ("sin", "log", "rint")),
        *(Case(Binary(name), ("int32", "int32")) for name in ("mod", "pow")),
        *(Case(Cast(half), (d,)) for half in HALVES for d in [*floats, "int64"]),
        *(Case(Cast(as_dtype(d)), (half,)) for half in HALVES for d in ["float64", "uint64"]),
        Case(Binary("add"), (FLOAT16, FLOAT16)),
    ]


@pytest.mark.parametrize("shape", [None, (), (5,), (2, 8), (3, 2)], ids=str)
def test_scalars_and_odd_vectors_on_the_oldest_cpu(shape):
    check_all(delicate_cases(), RUNNABLE[-1], shape)


def imported_symbols(code, folder):
    """What the linker says of the symbols that an object needs; nothing if it needs none."""
    (folder / "kernels.o").write_bytes(code)
    link = ["ld.lld", "-shared", "-z", "defs", "-o", "kernels.so", "kernels.o"]
    done = subprocess.run([sys.executable, "-m", "ziglang", *link], cwd=folder, capture_output=True)
    return done.stderr.decode() if done.returncode else ""


@pytest.mark.parametrize("shape", [None, (8,)], ids=str)
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_delicate_objects_import_nothing(target, shape, tmp_path):
    assert imported_symbols(object_of_cases(delicate_cases(), target, shape), tmp_path) == ""


def test_float_objects_import_nothing_on_the_oldest_cpu(tmp_path):
    code = object_of_cases(cases_on(FLOAT32) + delicate_cases(), "x86-64-v2", (4,))
    assert imported_symbols(code, tmp_path) == ""


@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, (8,)], ids=str)
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_no_object_imports_anything(target, shape, tmp_path):
    cases = [case for dtype in DTYPES for case in cases_on(dtype)]
    assert imported_symbols(object_of_cases(cases, target, shape), tmp_path) == ""


def test_literal_operands():
    exponents = [-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5]
    limits = [0, -np.inf, np.nan]
    check_all(
        [
            *(Case(Binary("pow"), (FLOAT32, np.float32(y))) for y in exponents),
            *(Case(Binary("pow"), (x.dtype, x)) for x in (np.int32(5), np.int8(-3), np.uint8(201))),
            Case(Binary("pow"), ("int64", np.int64(0))),
            *(Case(Binary("max"), (FLOAT32, np.float32(y))) for y in limits),
            *(Case(Binary("min"), (np.float64(y), FLOAT64)) for y in limits),
            *(Case(Binary("floordiv"), ("int32", np.int32(y))) for y in (0, -1, 7)),
            Case(Binary("xor"), ("uint64", np.uint64(2**64 - 2))),
            Case(Binary("and"), (BOOL, np.True_)),
            Case(Binary("mul"), (FLOAT64, np.float64(-0.0))),
            Case(Binary("mul"), (FLOAT16, np.float16(0.1))),
            Case(Binary("add"), (BFLOAT16, BFLOAT16.type(0.1))),
        ]
    )


def test_any_byte_but_zero_is_true():
    (kernel,) = compile_cases([Case(Cast(as_dtype("int32")), (BOOL,))])
    assert kernel(np.array([0, 1, 2, 128, 255], np.uint8).view(BOOL)).tolist() == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(("half", "target"), list(itertools.product(HALVES, RUNNABLE)), ids=str)
def test_every_half_widens_and_every_tie_rounds_to_even(half, target):
    cases = [Case(Cast(FLOAT32), (half,)), *(Case(Cast(half), (d,)) for d in (FLOAT32, FLOAT64))]
    kernels = compile_cases(cases, target)
    every = np.arange(2**16, dtype=np.uint16).view(half)
    check(cases[0], kernels[0], [every])
    with np.errstate(all="ignore"):
        wide = every.astype(FLOAT64)
        ties = (wide[1:] + wide[:-1]) / 2
    for case, kernel in zip(cases[1:], kernels[1:]):
        x = ties.astype(case.inputs[0])
        for beside in (x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)):
            check(case, kernel, [beside])


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_float_remainders_are_exact(dtype, target):
    cases = [Case(Binary(name), (dtype, dtype)) for name in ("fmod", "mod", "floordiv")]
    rng = np.random.default_rng(0)
    b = accuracy.spread(dtype, 20_000, rng)
    with np.errstate(all="ignore"):
        multiples = (b * np.rint(np.exp2(rng.uniform(0, 56, b.size)))).astype(dtype)
        dividends = [rng.permutation(b), multiples, np.nextafter(multiples, 0)]
    for case, kernel in zip(cases, compile_cases(cases, target)):
        for a in dividends:
            check(case, kernel, [a, b])
