"""Derive the minimax polynomials of Fusery's vector math, by Remez's exchange algorithm.

    python tools/fit_polynomials.py

rewrites compiler/fusery_compiler/backends/elementwise/vector_math/coefficients.py.
"""

import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 80
GRID = 800
OUTPUT = (
    Path(__file__)
    .parents[1]
    .joinpath(
        "compiler", "fusery_compiler", "backends", "elementwise", "vector_math", "coefficients.py"
    )
)
HEADER = '''"""Minimax polynomials, lowest power first. Written by tools/fit_polynomials.py.

Each error is the largest relative error of the formula with these coefficients, in exact
arithmetic.
"""

from fusery.graph.spec import FLOAT32, FLOAT64
'''

# Where P is evaluated, what it should be there, and the formula's relative error per unit of P.
Sample = tuple[mp.mpf, mp.mpf, mp.mpf]


@dataclass(frozen=True)
class Fit:
    name: str
    formula: str
    sample: Callable[[mp.mpf], Sample]
    sizes: dict[str, tuple[int, float]]  # by dtype: the number of coefficients, the largest |x|
    two_sided: bool = False


def exp(x: mp.mpf) -> Sample:
    return x, mp.expm1(x) / x, abs(x) / mp.exp(x)


def expm1(x: mp.mpf) -> Sample:
    return x, (mp.expm1(x) - x) / x**2, x**2 / abs(mp.expm1(x))


def cos(x: mp.mpf) -> Sample:
    return x**2, (mp.cos(x) - 1) / x**2, x**2 / mp.cos(x)


def odd(function: Callable[[mp.mpf], mp.mpf], *leading: mp.mpf) -> Callable[[mp.mpf], Sample]:
    """What is left of an odd function after the leading terms of its series."""

    def sample(x: mp.mpf) -> Sample:
        known = sum(factor * x ** (2 * i + 1) for i, factor in enumerate(leading))
        power = x ** (2 * len(leading) + 1)
        return x**2, (function(x) - known) / power, power / function(x)

    return sample


def log_ratio(x: mp.mpf) -> mp.mpf:
    return mp.log((1 + x) / (1 - x))


def erf(x: mp.mpf) -> Sample:
    slack = 1 - mp.erf(x) ** 2
    u = mp.erf(x) / mp.sqrt(slack)
    return x**2, u / x - 1, x / u * slack


HALF_LN2 = 0.3467
LOG_END = 0.1716  # (√2 - 1) / (√2 + 1)
EIGHTH_TURN = 0.80  # a little over π/4, because the count of turns is itself rounded
FITS = [
    Fit("EXP", "exp(x) = 1 + x P(x)", exp, {"32": (5, HALF_LN2), "64": (11, HALF_LN2)}, True),
    Fit("SHORT_EXP", "The same, for a float32 result", exp, {"64": (7, HALF_LN2)}, True),
    Fit("TABLED_EXP", "The same, near a root", exp, {"32": (2, 0.0109), "64": (6, 0.0217)}, True),
    Fit(
        "EXPM1",
        "exp(x) = 1 + x + x² P(x)",
        expm1,
        {"32": (5, HALF_LN2), "64": (11, HALF_LN2)},
        True,
    ),
    Fit(
        "LOG",
        "log((1 + x) / (1 - x)) = 2x + x³ P(x²)",
        odd(log_ratio, 2),
        {"32": (3, LOG_END), "64": (7, LOG_END)},
    ),
    Fit("SHORT_LOG", "The same, for a float32 result", odd(log_ratio, 2), {"64": (4, LOG_END)}),
    Fit(
        "LONG_LOG",
        "log((1 + x) / (1 - x)) = 2x + 2x³/3 + x⁵ P(x²)",
        odd(log_ratio, 2, mp.mpf(2) / 3),
        {"64": (8, LOG_END)},
    ),
    Fit(
        "SIN",
        "sin(x) = x + x³ P(x²)",
        odd(mp.sin, 1),
        {"32": (3, EIGHTH_TURN), "64": (6, EIGHTH_TURN)},
    ),
    Fit("BROAD_SIN", "The same, over twice the range", odd(mp.sin, 1), {"32": (4, 1.59)}),
    Fit("COS", "cos(x) = 1 + x² P(x²)", cos, {"32": (4, EIGHTH_TURN), "64": (7, EIGHTH_TURN)}),
    Fit(
        "TAN",
        "tan(x) = x + x³ P(x²)",
        odd(mp.tan, 1),
        {"32": (7, EIGHTH_TURN), "64": (15, EIGHTH_TURN)},
    ),
    Fit("ASIN", "asin(x) = x + x³ P(x²)", odd(mp.asin, 1), {"32": (5, 0.5), "64": (12, 0.5)}),
    Fit("ATAN", "atan(x) = x + x³ P(x²)", odd(mp.atan, 1), {"32": (8, 1), "64": (20, 1)}),
    Fit(
        "ERF",
        "erf(x) = u / sqrt(1 + u²), where u = x + x P(x²)",
        erf,
        {"32": (9, 4.0), "64": (28, 6.0)},
    ),
]
ENTRIES = {"32": 32, "64": 16}  # of a table that fills two of AVX-512's registers
# In float32: the function, the step between its pieces, and the coefficients of each.
PIECEWISE = {"TANH": (mp.tanh, 9 / 32, 6), "ERF": (mp.erf, 1 / 8, 5)}


def errors(coefficients: list[mp.mpf], samples: list[Sample]) -> list[mp.mpf]:
    return [weight * (mp.polyval(coefficients[::-1], t) - ideal) for t, ideal, weight in samples]


def level(reference: list[Sample]) -> list[mp.mpf]:
    """The polynomial whose errors at these points are equal in size and alternate in sign."""
    terms = len(reference) - 1
    rows = [
        [*(t**power for power in range(terms)), (-1) ** i / weight]
        for i, (t, _, weight) in enumerate(reference)
    ]
    return list(mp.lu_solve(rows, [ideal for _, ideal, _ in reference]))[:terms]


def peaks(error: list[mp.mpf], count: int) -> list[int]:
    """Where the error is largest in each stretch over which it keeps its sign."""
    stretches = itertools.groupby(range(len(error)), key=lambda i: error[i] > 0)
    found = [max(stretch, key=lambda i: abs(error[i])) for _, stretch in stretches]
    while len(found) > count:
        found.pop(0 if abs(error[found[0]]) < abs(error[found[-1]]) else -1)
    return found


def remez(samples: list[Sample], terms: int) -> list[mp.mpf]:
    reference = [len(samples) * (2 * i + 1) // (2 * terms + 2) for i in range(terms + 1)]
    while True:
        coefficients = level([samples[i] for i in reference])
        previous, reference = reference, peaks(errors(coefficients, samples), terms + 1)
        if reference == previous:
            return coefficients


def table(fit: Fit) -> Iterator[str]:
    yield f"# {fit.formula}"
    yield f"{fit.name} = {{"
    for bits, (terms, end) in fit.sizes.items():
        span = mp.pi if fit.two_sided else mp.pi / 2
        samples = [fit.sample(end * mp.cos(span * (i + 0.5) / GRID)) for i in range(GRID)]
        rounded = [np.dtype(f"float{bits}").type(float(c)) for c in remez(samples, terms)]
        worst = max(map(abs, errors([mp.mpf(float(c)) for c in rounded], samples)))
        yield f"    FLOAT{bits}: (  # |x| <= {end}, error {float(worst):.1e}"
        yield from (f"        {float(c)!r}," for c in rounded)
        yield "    ),"
    yield "}"


def listed(numbers: Iterable[mp.mpf], bits: str, label: str = "") -> Iterator[str]:
    text = ", ".join(str(np.dtype(f"float{bits}").type(float(x))) for x in numbers)
    yield from textwrap.wrap(
        f"{label}({text}),", 100, initial_indent=" " * 4, subsequent_indent=" " * 5
    )


def roots() -> Iterator[str]:
    yield "# 2 to the power of each fraction"
    yield "ROOTS_OF_TWO = {"
    for bits, count in ENTRIES.items():
        yield from listed([mp.root(2**i, count) for i in range(count)], bits, f"FLOAT{bits}: ")
    yield "}  # fmt: skip"


def piecewise(name: str) -> Iterator[str]:
    """The first piece is exact at 0, and the last is 1."""
    function, step, terms = PIECEWISE[name]
    first = [*mp.chebyfit(lambda r: function(r) / r, [0, step / 2], terms - 1), 0]
    others = [
        mp.chebyfit(lambda r, i=i: function(i * step + r), [-step / 2, step / 2], terms)
        for i in range(1, ENTRIES["32"] - 1)
    ]
    yield f"# {name.lower()}(i step + x) = Pᵢ(x) in float32: for each power, a table by i"
    yield f"{name}_STEP = {step}"
    yield f"{name}_PIECES = ("
    for coefficients in reversed(list(zip(first, *others, [0] * (terms - 1) + [1]))):
        yield from listed(coefficients, "32")
    yield ")  # fmt: skip"


if __name__ == "__main__":
    parts = [*map(table, FITS), roots(), *map(piecewise, PIECEWISE)]
    OUTPUT.write_text(HEADER + "".join("\n" + "\n".join(part) + "\n" for part in parts))
