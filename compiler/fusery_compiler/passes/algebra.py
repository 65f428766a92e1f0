"""Elementwise identities. Each holds for every input: inf, NaN, -0 and wrap-around included."""

import math

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.primitives import Binary, Bitcast, Cast, Select, Unary, identity
from fusery.graph.spec import BOOL, DType, accumulator, kind_of
from fusery_compiler.passes.constants import is_splat, splat_value, stored_constant
from fusery_compiler.passes.rewriting import on

_SYMMETRIC = {"add", "mul", "max", "min", "and", "or", "xor"}
_ROUNDING = {"floor", "ceil", "trunc", "rint"}


def _neutral(fn: str, dtype: DType) -> object:
    """The y for which fn(x, y) is always x, or None."""
    is_float = kind_of(dtype) == "f"
    match fn:
        case "add":
            return -0.0 if is_float else 0
        case "sub" | "or" | "xor" | "shl" | "shr":
            return 0
        case "mul" | "div" | "pow":
            return 1
        case "floordiv" if not is_float:
            return 1
        case "and":
            return ~dtype.type(0)
        case "max" | "min":
            return identity(fn, dtype)
    return None


def _absorbing(fn: str, dtype: DType) -> object:
    """The y for which fn(x, y) is always y, or None. NaN leaves floats without one."""
    if fn in ("mul", "and") and kind_of(dtype) != "f":
        return 0
    return ~dtype.type(0) if fn == "or" else None


@on(Binary)
def drop_trivial_operands(node: Node) -> Node | None:
    match node:
        case Node(Binary("max" | "min" | "and" | "or"), [a, b]) if a is b:
            return a
        case Node(Binary(fn), [a, b]):
            for x, y in [(a, b), (b, a)] if fn in _SYMMETRIC else [(a, b)]:
                if stored_constant(y) is None:
                    continue
                for value, result in (_neutral(fn, y.dtype), x), (_absorbing(fn, y.dtype), y):
                    if value is not None and is_splat(y, value):
                        return result
    return None


@on(Binary)
def divide_by_multiplying(node: Node) -> Node | None:
    """Only by a power of two, whose reciprocal is exact."""
    match node:
        case Node(Binary("div"), [x, y]) if x.spec.kind == "f":
            divisor = splat_value(y)
            if divisor is not None and abs(math.frexp(float(divisor))[0]) == 0.5:
                with np.errstate(all="ignore"):
                    reciprocal = x.dtype.type(1 / float(divisor))
                if float(reciprocal) * float(divisor) == 1:
                    return x * float(reciprocal)
    return None


@on(Binary)
def expand_powers(node: Node) -> Node | None:
    match node:
        case Node(Binary("pow"), [x, y]) if (exponent := splat_value(y)) is not None:
            if exponent == 0:
                return ops.full_like(x, 1)
            if x.spec.kind != "f":
                return _by_squaring(x, int(exponent)) if exponent > 0 else None
            power = _float_power(ops.cast(x, accumulator(x.dtype)), float(exponent))
            return power and ops.cast(power, x.dtype)
        case Node(Binary("pow"), [x, y]) if x.spec.kind == "f" and is_splat(x, 2):
            return ops.unary("exp2", y)
    return None


def _float_power(x: Node, exponent: float) -> Node | None:
    """None of these rounds more than three times, or overflows before its result does."""
    if exponent in (2, 3, 4):
        return _by_squaring(x, int(exponent))
    if exponent in (-1, -2):
        return _by_squaring(1 / x, int(-exponent))
    if exponent in (0.5, -0.5):  # pow differs from sqrt at -0 and at -inf
        root = ops.select(ops.compare("eq", x, -math.inf), math.inf, ops.unary("sqrt", x + 0.0))
        return root if exponent > 0 else 1 / root
    return None


def _by_squaring(x: Node, exponent: int) -> Node:
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = result * result
        if bit == "1":
            result = result * x
    return result


@on(Unary)
def merge_unaries(node: Node) -> Node | None:
    match node:
        case Node(Unary(outer), [Node(Unary(inner), [x]) as operand]):
            if outer == inner and outer in ("neg", "not"):
                return x
            if outer == inner == "abs" or {outer, inner} <= _ROUNDING:
                return operand
    return None


def _widens(source: DType, target: DType) -> bool:
    """Whether a cast keeps every value, and also how a further cast treats it."""
    kinds = kind_of(source) + kind_of(target)
    wider = target.itemsize > source.itemsize
    return source == BOOL or (wider and kinds in ("ff", "ii", "uu", "ui"))


@on(Cast, Bitcast)
def merge_casts(node: Node) -> Node | None:
    match node:
        case Node(_, [x]) if x.dtype == node.dtype:
            return x
        case Node(Cast(dtype), [Node(Cast(middle), [x])]) if _widens(x.dtype, middle):
            return ops.cast(x, dtype)
        case Node(Bitcast(), [Node(Bitcast(), [x])]) if x.spec.kind != "f":  # no gradient to let by
            return node.op(x)
    return None


@on(Select)
def resolve_selects(node: Node) -> Node | None:
    condition, a, b = node.operands
    if a is b:
        return a
    if (value := splat_value(condition)) is not None:
        return a if value else b
    if condition.op == Unary("not"):
        return Select()(condition.operands[0], b, a)
    return None
