"""Each elementwise ufunc as primitives, over operands that have its loop's dtypes already."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusery.errors import ArgumentError
from fusery.graph import complexes, ops
from fusery.graph.node import Node
from fusery.graph.primitives import Bitcast, Constant
from fusery.graph.spec import BOOL, FLOAT16, FLOAT64, INT64, accumulator

Formula = Callable[..., Any]


def _unary(fn: str, unchanged: str = "") -> Formula:
    """A primitive, which does nothing to the dtype kinds in `unchanged`."""
    return lambda x: x if x.spec.kind in unchanged else ops.unary(fn, x)


def _binary(fn: str, on_bools: str | None = None) -> Formula:
    return lambda a, b: ops.binary(on_bools if on_bools and a.dtype == BOOL else fn, a, b)


def _logical(fn: str) -> Formula:
    return lambda a, b: ops.binary(fn, ops.cast(a, BOOL), ops.cast(b, BOOL))


def _rounded_once(formula: Formula) -> Formula:
    """A formula of several steps, which half-precision floats go through in float32."""

    def apply(*operands: Node) -> Node:
        wide = list(map(ops.widen, operands))
        return ops.cast(formula(*wide), operands[0].dtype)

    return apply


def _compare(fn: str) -> Formula:
    def apply(a: Node, b: Node) -> Node:
        if a.dtype == b.dtype:
            return ops.compare(fn, a, b)
        # int64 against uint64: a negative value is below every unsigned one.
        signed = a if a.dtype == INT64 else b
        order = (-1, 0) if signed is a else (0, -1)
        if_negative = ops.compare(fn, ops.constant(order[0]), ops.constant(order[1]))
        unsigned = ops.compare(fn, ops.cast(a, np.uint64), ops.cast(b, np.uint64))
        return ops.select(ops.compare("lt", signed, 0), if_negative, unsigned)

    return apply


def isnan(x: Node) -> Node:
    return ops.compare("ne", x, x)


def _magnitude_is(fn: str) -> Formula:
    """The comparison of |x| with infinity."""

    def apply(x: Node) -> Node:
        if x.spec.kind == "c":
            return ops.binary("and" if fn == "lt" else "or", *map(apply, complexes.parts(x)))
        if x.spec.kind != "f":
            return ops.full(x.shape, fn == "lt", BOOL)
        return ops.compare(fn, ops.unary("abs", x), math.inf)

    return apply


isinf, isfinite = _magnitude_is("eq"), _magnitude_is("lt")


def _absolute(x: Node) -> Node:
    if x.spec.kind == "c":
        return complexes.parts(ops.unary("abs", x))[0]
    return x if x.spec.kind in "bu" else ops.unary("abs", x)


def _direction(z: Node) -> Node:
    """z / |z|, in which a single infinite part counts as 1 and the other as 0."""
    length, (x, y) = _absolute(z), complexes.parts(z)

    def scaled(part: Node, other: Node) -> Node:
        finite = ops.select(ops.compare("eq", length, 0), 0, part / length)
        infinite = ops.select(isinf(part), ops.binary("copysign", 1, part), finite)
        return ops.select(
            isinf(other), ops.select(isinf(part), math.nan, ops.full_like(part, 0)), infinite
        )

    return complexes.from_parts(scaled(x, y), scaled(y, x))


def _sign(x: Node) -> Node:
    if x.spec.kind == "c":
        return _direction(x)
    sign = ops.cast(ops.compare("gt", x, 0), x.dtype) - ops.cast(ops.compare("lt", x, 0), x.dtype)
    return ops.select(isnan(x), math.nan, sign) if x.spec.kind == "f" else sign


def _signbit(x: Node) -> Node:
    return ops.compare("lt", ops.binary("copysign", 1, x), 0)


def _power(base: Node, exponent: Node) -> Node:
    """Small literal exponents become products, and 0.5 a square root, as in NumPy."""
    if not isinstance(exponent.op, Constant):
        return ops.binary("pow", base, exponent)
    values, is_float = exponent.op.evaluate(), base.spec.kind == "f"
    if base.spec.kind == "c":  # whose whole powers the compiler multiplies out
        is_root = not values.shape and values == 0.5
        return ops.unary("sqrt", base) if is_root else ops.binary("pow", base, exponent)
    if not is_float and (values < 0).any():
        raise ArgumentError("integers cannot be raised to negative powers", hint="use floats")
    match values.item() if not values.shape else None:
        case 1:
            return base
        case 2:
            return base * base
        case 3:
            return base * base * base
        case 4:
            square = base * base
            return square * square
        case 0.5:
            return ops.unary("sqrt", base)
        case -1:
            return 1 / base
    return ops.binary("pow", base, exponent)


def _power_rounded_once(base: Node, exponent: Node) -> Node:
    wide = accumulator(base.dtype)
    if isinstance(exponent.op, Constant):
        exponent = ops.constant(exponent.op.evaluate(), wide)
    return ops.cast(_power(ops.cast(base, wide), ops.cast(exponent, wide)), base.dtype)


def _ignoring_nan(fn: str) -> Formula:
    return lambda a, b: ops.select(isnan(a), b, ops.select(isnan(b), a, ops.binary(fn, a, b)))


def _log_of_sum(exp: str, scale: float) -> Formula:
    def apply(a: Node, b: Node) -> Node:
        # Selecting, unlike max and abs, keeps every derivative right where a equals b.
        first = ops.compare("gt", a, b)
        high, low = ops.select(first, a, b), ops.select(first, b, a)
        gap = ops.select(ops.compare("eq", a, b) & isinf(a), 0, low - high)
        return high + ops.unary("log1p", ops.unary(exp, gap)) * scale

    return _rounded_once(apply)


def _heaviside(x: Node, at_zero: Node) -> Node:
    return ops.select(ops.compare("eq", x, 0), at_zero, ops.binary("max", _sign(x), 0))


def _modf(x: Node) -> tuple[Node, Node]:
    whole = ops.unary("trunc", x)
    # A fraction of 0 has the sign of x. By copysign, its gradient would have that sign too.
    fraction = ops.select(_signbit(x), -(whole - x), x - whole)
    return ops.select(isinf(x), ops.binary("copysign", 0, x), fraction), whole


def _ldexp(x: Node, exponent: Node) -> Node:
    rest, factors = ops.cast(exponent, INT64), []
    for _ in range(3):  # a float64 spans 2,098 powers of two, and one factor at most 1,023
        step = ops.binary("min", ops.binary("max", rest, -1022), 1023)
        factors.append(Bitcast(FLOAT64)(ops.binary("shl", step + 1023, 52)))
        rest = rest - step
    scaled = functools.reduce(Node.__mul__, reversed(factors), ops.cast(x, FLOAT64))
    return ops.cast(scaled, x.dtype)


def _frexp(x: Node) -> tuple[Node, Node]:
    wide = ops.cast(x, FLOAT64)
    subnormal = ops.compare("lt", ops.unary("abs", wide), 2.0**-1022)
    bits = Bitcast(INT64)(ops.select(subnormal, wide * 2.0**64, wide))
    exponent = (ops.binary("shr", bits, 52) & 0x7FF) - 1022 - ops.cast(subnormal, INT64) * 64
    exponent = ops.select(isfinite(x) & ops.compare("ne", x, 0), exponent, 0)
    return _ldexp(x, -exponent), ops.cast(exponent, np.int32)


def _nextafter(x: Node, towards: Node) -> Node:
    integer = np.dtype(f"i{x.dtype.itemsize}")
    outwards = ops.compare("eq", ops.compare("lt", x, towards), ops.compare("gt", x, 0))
    bits = Bitcast(integer)(x)
    stepped = Bitcast(x.dtype)(ops.select(outwards, bits + 1, bits - 1))
    smallest = ops.binary("copysign", Bitcast(x.dtype)(ops.constant(1, integer)), towards)
    stepped = ops.select(ops.compare("eq", x, 0), smallest, stepped)
    if_equal = x if x.dtype == FLOAT16 else towards  # which differ in the sign of zero
    stepped = ops.select(ops.compare("eq", x, towards), if_equal, stepped)
    return ops.select(isnan(x) | isnan(towards), math.nan, stepped)


def _magnitude(x: Node) -> Node:
    return ops.cast(ops.unary("abs", x), f"u{x.dtype.itemsize}")


def _gcd(a: Node, b: Node) -> Node:
    x, y = _magnitude(a), _magnitude(b)
    for _ in range(12 * a.dtype.itemsize + 1):  # Euclid takes at most 1.44 steps a bit
        x, y = ops.select(ops.compare("eq", y, 0), x, y), ops.binary("mod", x, y)
    return ops.cast(x, a.dtype)


def _lcm(a: Node, b: Node) -> Node:
    return ops.cast(_magnitude(a) / _magnitude(_gcd(a, b)) * _magnitude(b), a.dtype)


def _bitwise_count(x: Node) -> Node:
    magnitude = _magnitude(x)
    bits = [ops.binary("shr", magnitude, i) & 1 for i in range(8 * x.dtype.itemsize)]
    return ops.cast(functools.reduce(Node.__add__, bits), np.uint8)


_FLOAT_FUNCTIONS = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh rint"""
_TO_RADIANS = _rounded_once(lambda x: x * (x.dtype.type(math.pi) / 180))
_TO_DEGREES = _rounded_once(lambda x: x * (180 / x.dtype.type(math.pi)))

FORMULAS: dict[np.ufunc, Formula] = {
    **{getattr(np, name): _unary(name) for name in _FLOAT_FUNCTIONS.split()},
    **{getattr(np, name): _unary(name, unchanged="biu") for name in ("floor", "ceil", "trunc")},
    np.negative: _unary("neg"),
    np.positive: lambda x: x,
    np.conjugate: complexes.conjugate,
    np.absolute: _absolute,
    np.fabs: _unary("abs"),
    np.invert: _unary("not"),
    np.sign: _sign,
    np.signbit: _signbit,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.deg2rad: _TO_RADIANS,
    np.radians: _TO_RADIANS,
    np.rad2deg: _TO_DEGREES,
    np.degrees: _TO_DEGREES,
    np.isnan: isnan,
    np.isinf: isinf,
    np.isfinite: isfinite,
    np.modf: _modf,
    np.frexp: _frexp,
    np.bitwise_count: _bitwise_count,
    np.add: _binary("add", on_bools="or"),
    np.subtract: _binary("sub"),
    np.multiply: _binary("mul", on_bools="and"),
    np.divide: _binary("div"),
    np.floor_divide: _binary("floordiv"),
    np.remainder: _binary("mod"),
    np.fmod: _binary("fmod"),
    np.divmod: lambda a, b: (ops.binary("floordiv", a, b), ops.binary("mod", a, b)),
    np.power: _power_rounded_once,
    np.float_power: _binary("pow"),
    np.maximum: _binary("max"),
    np.minimum: _binary("min"),
    np.fmax: _ignoring_nan("max"),
    np.fmin: _ignoring_nan("min"),
    np.arctan2: _binary("atan2"),
    np.hypot: _binary("hypot"),
    np.copysign: _binary("copysign"),
    np.logaddexp: _log_of_sum("exp", 1),
    np.logaddexp2: _log_of_sum("exp2", 1 / math.log(2)),
    np.heaviside: _heaviside,
    np.ldexp: _ldexp,
    np.nextafter: _nextafter,
    np.gcd: _gcd,
    np.lcm: _lcm,
    np.bitwise_and: _binary("and"),
    np.bitwise_or: _binary("or"),
    np.bitwise_xor: _binary("xor"),
    np.left_shift: _binary("shl"),
    np.right_shift: _binary("shr"),
    np.logical_and: _logical("and"),
    np.logical_or: _logical("or"),
    np.logical_xor: _logical("xor"),
    np.logical_not: lambda x: ~ops.cast(x, BOOL),
    np.equal: _compare("eq"),
    np.not_equal: _compare("ne"),
    np.less: _compare("lt"),
    np.less_equal: _compare("le"),
    np.greater: _compare("gt"),
    np.greater_equal: _compare("ge"),
}
