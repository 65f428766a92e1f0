"""Each elementwise primitive as scalar `arith` and `math` ops, for the body of a `linalg.generic`.

There is no control flow here, so that every body can be vectorised, and nothing depends on the
target. Heavy functions stay one op each; on CPUs `expand` replaces them after vectorisation.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from fusery.errors import CompileError
from fusery.graph.primitives.elementwise import (
    Binary,
    Bitcast,
    Cast,
    Compare,
    Elementwise,
    Select,
    Unary,
)
from fusery.graph.spec import FLOAT64, INT32, DType, accumulator, kind_of
from fusery_compiler.backends.elementwise.number import (
    Number,
    Scope,
    at_least,
    copysign,
    isnan,
    sqrt,
    unsigned,
    where,
)
from fusery_compiler.ir.emitter import Emitter, Value


def apply(
    emit: Emitter,
    op: Elementwise,
    operands: Sequence[Value],
    dtypes: Sequence[DType],
    lanes: int | None = None,
) -> Value:
    """`op` on values in registers, whose dtypes in the graph are `dtypes`."""
    scope = Scope(emit, lanes)
    numbers = [
        Number(scope, value, accumulator(dtype))
        for value, dtype in zip(operands, dtypes, strict=True)
    ]
    match op:
        case Unary(fn=fn) | Binary(fn=fn):
            result = _function(fn, numbers)
            return (result if fn in _EXACT else _rounded(result, dtypes[0])).value
        case Compare(fn=fn):
            return _RULES[fn](*numbers).value
        case Select():
            return where(*numbers).value
        case Cast(dtype=dtype):
            return _cast(numbers[0], dtype).value
        case Bitcast(dtype=dtype):
            return numbers[0].astype(dtypes[0]).view(dtype).astype(accumulator(dtype)).value
    raise CompileError(f"no elementwise rule for {op}")


def _function(name: str, operands: Sequence[Number]) -> Number:
    if name in _RULES:
        return _RULES[name](*operands)
    return operands[0].op(f"math.{name}", *operands[1:])  # MLIR has it under the same name


def _rounded(x: Number, dtype: DType) -> Number:
    """The nearest value of `dtype`, as a register holds it."""
    return x.astype(dtype).astype(accumulator(dtype))


def _cast(x: Number, dtype: DType) -> Number:
    if x.kind == "f" and kind_of(dtype) in "iu":
        return _saturate(x, dtype)
    return _rounded(x, dtype)


def _saturate(x: Number, dtype: DType) -> Number:
    limits = np.iinfo(dtype)
    if dtype.itemsize <= 2:  # its limits are exact as floats, so this takes fewer instructions
        x = where(isnan(x), 0, x) if limits.min else x
        x = where(x > float(limits.min), x, float(limits.min))
        return where(x < float(limits.max), x, float(limits.max)).astype(INT32).astype(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max + 1)
    inside = where(low | high | isnan(x), 0, x).astype(dtype)
    return where(low, limits.min, where(high, limits.max, inside))


def _safe_divisor(a: Number, b: Number) -> Number:
    """1 in place of the integer divisors that trap. MIN / 1 is what MIN / -1 wraps around to."""
    traps = b == 0
    if a.kind == "i":
        traps |= (b == -1) & (a == np.iinfo(a.dtype).min)
    return where(traps, 1, b)


def _divide(a: Number, b: Number) -> Number:
    return a / b if a.kind == "f" else where(b == 0, 0, a / _safe_divisor(a, b))


def _fmod(a: Number, b: Number) -> Number:
    return a % (b if a.kind == "f" else _safe_divisor(a, b))


def _rounded_up(remainder: Number, divisor: Number) -> Number:
    """Whether the division towards zero that left this remainder gave more than the floor."""
    return (remainder != 0) & ((remainder < 0) ^ (divisor < 0))


def _modulo(a: Number, b: Number) -> Number:
    remainder = _fmod(a, b)
    if a.kind == "u":
        return remainder
    result = where(_rounded_up(remainder, b), remainder + b, remainder)
    return copysign(result, b) if a.kind == "f" else result


def _floor_divide(a: Number, b: Number) -> Number:
    if a.kind == "u":
        return _divide(a, b)
    remainder = _fmod(a, b)
    quotient = (a - remainder) / b if a.kind == "f" else _divide(a, b)
    quotient = where(_rounded_up(remainder, b), quotient - 1, quotient)
    if a.kind == "i":
        return quotient
    # The quotient is an integer but for its rounding error. floor(a / b) would be one too large
    # wherever the division rounds up to an integer, as 1 / 0.1 does.
    whole = quotient.op("math.floor")
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    plain = a / b
    return where(b == 0, plain, copysign(whole, plain))


def _power(a: Number, b: Number) -> Number:
    if a.kind == "f":
        return a.op("math.powf", b)
    odd_part = where((b & 1) == 1, a, 1)
    if a.kind == "u":  # math.ipowi would take the top bit of the exponent for a sign
        return (a * a).op("math.ipowi", b >> 1) * odd_part
    inverse = where(abs(a) == 1, odd_part, 0)
    return where(b < 0, inverse, a.op("math.ipowi", at_least(b, 0)))


def _maximum(a: Number, b: Number) -> Number:
    ops = {"f": "arith.maximumf", "i": "arith.maxsi", "u": "arith.maxui", "b": "arith.ori"}
    return a.op(ops[a.kind], b)


def _minimum(a: Number, b: Number) -> Number:
    ops = {"f": "arith.minimumf", "i": "arith.minsi", "u": "arith.minui", "b": "arith.andi"}
    return a.op(ops[a.kind], b)


def _hypot(a: Number, b: Number) -> Number:
    a, b = abs(a), abs(b)
    larger = at_least(a, b)
    # A power of two that keeps the larger square from overflowing or underflowing.
    far = 2.0 ** (400 if a.dtype == FLOAT64 else 50)
    scale = where(larger > far, far**-2, where(larger < 1 / far, far**2, a.like(1)))
    x, y = a * scale, b * scale
    return where((a == math.inf) | (b == math.inf), math.inf, sqrt(x * x + y * y) / scale)


def _shift_count(b: Number) -> tuple[Number, Number]:
    """Whether a count is within the width, and one that surely is. Negative counts are huge."""
    largest = 8 * b.dtype.itemsize - 1
    fits = b.view(unsigned(b.dtype)) <= largest
    return fits, where(fits, b, largest)


def _shift_left(a: Number, b: Number) -> Number:
    fits, count = _shift_count(b)
    return where(fits, a << count, 0)


def _shift_right(a: Number, b: Number) -> Number:
    fits, count = _shift_count(b)
    return a >> count if a.kind == "i" else where(fits, a >> count, 0)


_RULES: dict[str, Callable[..., Number]] = {
    "neg": operator.neg,
    "abs": operator.abs,
    "not": operator.invert,
    "rint": lambda x: x.op("math.roundeven"),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "floordiv": _floor_divide,
    "mod": _modulo,
    "fmod": _fmod,
    "pow": _power,
    "max": _maximum,
    "min": _minimum,
    "hypot": _hypot,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift_left,
    "shr": _shift_right,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
}
# Functions that take half-precision values to half-precision values, and so need no rounding.
_EXACT = {"neg", "abs", "floor", "ceil", "trunc", "rint", "max", "min", "copysign", "fmod"}
