"""Errors in units of the last place, and arguments that are likely to show them.

`python -m tests.compiler.elementwise.accuracy` prints the table of docs/numbers.md.
"""

import math

import mpmath
import numpy as np

from fusery.graph.primitives.elementwise import BINARY, UNARY, Binary, Unary
from fusery.graph.spec import FLOAT32, FLOAT64
from tests.compiler.elementwise.harness import RUNNABLE, Case, compile_cases

FUNCTIONS = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "pow", "atan2", "hypot"),
]
# Where the functions that networks use most are tried on every float32.
EXHAUSTED = {
    "exp": [(2**-12, 128), (-(2**-12), -128)],
    "log": [(2**-4, 2**4)],
    "erf": [(2**-14, 8)],
    "tanh": [(2**-14, 16)],
    "sin": [(2**-12, 2**19)],
    "cos": [(2**-12, 2**19)],
}


def case_of(name, dtype):
    return Case(Unary(name), (dtype,)) if name in UNARY else Case(Binary(name), (dtype, dtype))


def true_values(name, *arguments):
    """In a wider type. On macOS, long double is only float64, which adds libm's own error."""
    wide = np.longdouble if arguments[0].dtype == FLOAT64 else FLOAT64
    with np.errstate(all="ignore"):
        if name == "erf" and wide is np.longdouble:
            return np.array([_long_erf(float(x)) for x in arguments[0]], wide)
        return (UNARY | BINARY)[name].numpy(*(x.astype(wide) for x in arguments))


def _long_erf(x):
    rough = math.erf(x)
    if not 1e-300 < abs(x) < 7:
        return np.longdouble(rough)
    with mpmath.workprec(80):
        return np.longdouble(rough) + float(mpmath.erf(x) - rough)


def ulps(actual, true):
    """Infinite for a wrong NaN, infinity or sign of zero."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = true.astype(actual.dtype)
        exponent = np.frexp(np.maximum(np.abs(true), info.tiny))[1]
        error = np.abs(actual - true) / np.ldexp(true.dtype.type(1), exponent - info.nmant - 1)
    special = ~np.isfinite(rounded) | ~np.isfinite(actual)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    error = np.where(special, np.where(same, 0, np.inf), error)
    return np.where((np.signbit(actual) != np.signbit(true)) & ~np.isnan(true), np.inf, error)


def edges(dtype):
    """Special values, the ends of each range, and the floats on either side of them."""
    info = np.finfo(dtype)
    points = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 4, 6, 10, 40]
    points += [info.max, np.inf, np.nan, 2.0**info.nmant, 2.0**18, 2.0**20, 2.0**30]
    points += [math.pi * k / 4 for k in (1, 2, 4, 6)]
    points += [math.log(x) for x in (info.tiny, info.smallest_subnormal)]
    points += [math.log(info.max) + 1e-4, math.log(info.max) - 1e-4, math.log(info.max) + 0.69]
    points = np.array(points, dtype)
    with np.errstate(all="ignore"):
        around = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([around, -around])


def spread(dtype, count, rng):
    """About `count` floats: any bits at all, and crowds where functions bend or cancel."""
    part = count // 8
    signs = rng.choice([-1, 1], part)
    groups = [
        np.frombuffer(rng.bytes(part * dtype.itemsize), dtype),
        rng.uniform(-1, 1, part),
        rng.uniform(-7, 7, part),
        rng.uniform(-1.1, 1.1, part) * math.log(np.finfo(dtype).max),
        signs * np.exp2(rng.uniform(-30, 32, part)),
        signs * np.exp2(rng.uniform(-6, 3, part)),
        signs + np.exp2(rng.uniform(-54, 0, part)) * rng.choice([-1, 1], part),
        np.rint(np.exp2(rng.uniform(0, 24, part))) * (math.pi / 2),
    ]
    return np.concatenate([group.astype(dtype) for group in groups])


def arguments_for(name, dtype, count, rng):
    x, special = spread(dtype, count, rng), edges(dtype)
    if name in UNARY:
        return [np.concatenate([special, x])]
    y = rng.permutation(x)
    with np.errstate(all="ignore"):
        if (
            name == "pow"
        ):  # exponents that take the result anywhere in its range, some of them whole
            reach = rng.uniform(-1.1, 1.1, x.size) * math.log(np.finfo(dtype).max)
            related = (reach / np.log(np.abs(x))).astype(dtype)
            related = np.where(x < 0, np.rint(related), related)
        else:
            related = (x * rng.uniform(-3, 3, x.size)).astype(dtype)
    first, second = (grid.ravel() for grid in np.meshgrid(special, special))
    return [np.concatenate([first, x, x]), np.concatenate([second, y, related])]


def worst(name, kernels, arguments):
    """The largest error of any of the kernels, and the arguments that gave it."""
    true = true_values(name, *arguments)
    errors = np.max([ulps(kernel(*arguments), true) for kernel in kernels], axis=0)
    at = int(np.argmax(errors))
    return float(errors[at]), [x[at] for x in arguments]


def on_each_target(name, dtype):
    return [compile_cases([case_of(name, dtype)], target)[0] for target in RUNNABLE]


def exhaust(name, low, high):
    """The largest error on every float32 in a range, against our own float64, which is quick."""
    kernels = on_each_target(name, FLOAT32)
    (wide,) = compile_cases([case_of(name, FLOAT64)])
    first, last = np.array([low, high], FLOAT32).view(np.uint32).tolist()
    largest = 0
    for start in range(first, last, 2**14):
        x = np.arange(start, start + 2**14, dtype=np.uint32).view(FLOAT32)
        true = wide(x.astype(FLOAT64))
        largest = max(largest, *(ulps(kernel(x), true).max() for kernel in kernels))
    return largest


def sweep(name, dtype, rounds):
    """The largest error on any target, over `rounds` million arguments."""
    rng, kernels = np.random.default_rng(0), on_each_target(name, dtype)
    count = 20_000 if (name, dtype) == ("erf", FLOAT64) else 1_000_000  # mpmath is slow
    batches = (arguments_for(name, dtype, count, rng) for _ in range(rounds))
    return max(worst(name, kernels, arguments)[0] for arguments in batches)


if __name__ == "__main__":
    print(f"On {', '.join(RUNNABLE)}:\n\n| Function | float32 | float64 |\n|---|---|---|")
    for name in FUNCTIONS:
        ranges = [exhaust(name, *ends) for ends in EXHAUSTED.get(name, [])]
        single, double = max([sweep(name, FLOAT32, 4), *ranges]), sweep(name, FLOAT64, 2)
        print(f"| `{name}` | {single:.2f} | {double:.2f} |", flush=True)
