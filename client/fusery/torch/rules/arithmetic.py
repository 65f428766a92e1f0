"""Elementwise arithmetic, comparisons and logic."""

import math
from typing import Any

import torch

from fusery.array.rules.formulas import isinf, isnan
from fusery.graph import Node, complexes, ops
from fusery.graph.ops import widen
from fusery.graph.primitives import UNARY, Bitcast, StopGradient
from fusery.graph.spec import BOOL
from fusery.torch.call import Call, Scalar, converted, differentiated_as, rule
from fusery.torch.tensors import dtype_of

_BINARY = {
    "mul": "mul",
    "pow": "pow",
    "remainder": "mod",
    "fmod": "fmod",
    "maximum": "max",
    "minimum": "min",
    "hypot": "hypot",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "shr",
    "__lshift__": "shl",
    "__rshift__": "shr",
}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}


@rule(*UNARY.keys() - {"abs", "not", "cbrt", *_ROUNDINGS.values()})
def unary(op: Call, x: Node) -> Node:
    return ops.unary(op.name, op.wide(x))


@rule(*_ROUNDINGS)
def rounded(op: Call, x: Node, decimals: int = 0) -> Node:
    if x.spec.kind != "f":
        return x
    if not decimals:
        return ops.unary(_ROUNDINGS[op.name], x)
    unit = 10.0 ** abs(decimals)
    if decimals > 0:
        return ops.unary("rint", op.wide(x) * unit) / unit
    return ops.unary("rint", op.wide(x) / unit) * unit


def magnitude(x: Node) -> Node:
    """|x|, whose gradient at 0 is 0."""
    if x.spec.kind in "bu":
        return x
    y = complexes.parts(ops.unary("abs", x))[0]
    return differentiated_as(ops.select(ops.compare("eq", x, 0), 0, y), y)


@rule("abs")
def absolute(op: Call, x: Node) -> Node:
    return magnitude(x)


@rule("sign")
def sign(op: Call, x: Node) -> Node:
    """That of NaN is 0."""
    if x.spec.kind == "b":
        return x
    return op.typed(ops.compare("gt", x, 0)) - op.typed(ops.compare("lt", x, 0))


@rule("signbit")
def sign_bit(op: Call, x: Node) -> Node:
    return ops.compare("lt", ops.binary("copysign", 1, widen(x)) if x.spec.kind == "f" else x, 0)


@rule("copysign")
def copy_sign(op: Call, x: Node, other: Scalar) -> Node:
    y = ops.binary("copysign", op.wide(x), op.wide(other))
    return differentiated_as(ops.select(ops.compare("eq", y, 0), 0, y), y)


@rule("reciprocal")
def reciprocal(op: Call, x: Node) -> Node:
    return 1 / op.wide(x)


@rule("rsqrt")
def inverse_root(op: Call, x: Node) -> Node:
    return 1 / ops.unary("sqrt", op.wide(x))


@rule("isnan", "isinf")
def classify(op: Call, x: Node) -> Node:
    return isnan(x) if op.name == "isnan" else isinf(x)


def scaled(x: Node, factor: Scalar) -> Node:
    if not isinstance(factor, Node) and factor == 1:
        return x
    return ops.binary("and" if x.dtype == BOOL else "mul", x, converted(factor, x.dtype))


@rule("add", "sub")
def add(op: Call, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Node:
    return ops.binary("or" if op.dtype == BOOL else op.name, op.wide(a), scaled(op.wide(b), alpha))


@rule(*_BINARY)
def binary(op: Call, a: Scalar, b: Scalar) -> Node:
    if op.name == "pow" and isinstance(b, float) and abs(b) == 0.5:  # which differs at -inf
        return ops.unary("sqrt", op.wide(a)) if b > 0 else 1 / ops.unary("sqrt", op.wide(a))
    fn = "and" if (op.name, op.dtype) == ("mul", BOOL) else _BINARY[op.name]
    return ops.binary(fn, op.wide(a), op.wide(b))


@rule("div", "true_divide.Tensor")  # which Dynamo writes for a quotient of numbers
def divide(op: Call, a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return floor_divide(op, a, b)
    quotient = op.wide(a) / op.wide(b)
    truncates = rounding_mode and quotient.spec.kind == "f"
    return ops.unary("trunc", op.typed(quotient)) if truncates else quotient


@rule("floor_divide")
def floor_divide(op: Call, a: Scalar, b: Scalar) -> Node:
    return ops.binary("floordiv", op.wide(a), op.wide(b))


@rule("prims::fma")
def multiply_add(op: Call, a: Scalar, b: Scalar, c: Scalar) -> Node:
    """Dynamo's spelling of `addcmul`."""
    return op.wide(a) * op.wide(b) + op.wide(c)


@rule("fmax", "fmin")
def extreme_number(op: Call, a: Node, b: Node) -> Node:
    a, b = op.typed(a), op.typed(b)
    return ops.select(ops.compare("ge" if op.name == "fmax" else "le", a, b) | isnan(b), a, b)


@rule("clamp")
def clamp(op: Call, x: Node, low: Scalar | None, high: Scalar | None) -> Node:
    """On a bound, all the gradient goes to x. Below two equal bounds, none gets any."""
    y = chosen = op.typed(x)
    floor, ceiling = (None if bound is None else op.typed(bound) for bound in (low, high))
    if floor:
        y = ops.binary("max", y, floor)
        if ceiling and isinstance(low, Node):
            floor = ops.select(ops.compare("eq", floor, ceiling), StopGradient()(floor), floor)
        chosen = ops.select(ops.compare("lt", chosen, floor), floor, chosen)
    if ceiling:
        y = ops.binary("min", y, ceiling)
        chosen = ops.select(ops.compare("gt", chosen, ceiling), ceiling, chosen)
    return differentiated_as(chosen, y)


def arc_tangent(y: Node, x: Node) -> Node:
    """With a gradient of 0 at the origin."""
    at_origin = ops.compare("eq", y, 0) & ops.compare("eq", x, 0)
    apart = ops.binary("atan2", ops.select(at_origin, 0, y), ops.select(at_origin, 1, x))
    return differentiated_as(apart, ops.binary("atan2", y, x))


@rule("atan2")
def atan2(op: Call, y: Node, x: Node) -> Node:
    return arc_tangent(op.wide(y), op.wide(x))


@rule("eq", "ne", "lt", "le", "gt", "ge")
def compare(op: Call, a: Node, b: Scalar) -> Node:
    return ops.compare(op.name, *promoted(op, a, b))


def promoted(op: Call, *values: Scalar) -> list[Node]:
    """In the dtype to which the call's first two arguments promote."""
    dtype = dtype_of(torch.result_type(*(_plain(op.example(i)) for i in (0, 1))))
    return [widen(converted(x, dtype)) for x in values]


def _plain(example: Any) -> Any:
    """What promotes as the example does, and has no symbols."""
    if isinstance(example, torch.Tensor):
        return torch.empty([1] * example.ndim, dtype=example.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


@rule("logical_and", "logical_or", "logical_xor")
def logical(op: Call, a: Node, b: Node) -> Node:
    return ops.binary(op.name.removeprefix("logical_"), op.typed(a), op.typed(b))


@rule("logical_not", "bitwise_not")
def invert(op: Call, x: Node) -> Node:
    return ~op.typed(x)


@rule("where.self")
def where(op: Call, condition: Node, a: Scalar, b: Scalar) -> Node:
    return ops.select(ops.cast(condition, BOOL), op.typed(a), op.typed(b))


@rule("masked_fill")
def masked_fill(op: Call, x: Node, mask: Node, value: Scalar) -> Node:
    return where(op, mask, value, x)


@rule("logaddexp", "logaddexp2")
def log_add_exp(op: Call, a: Node, b: Node) -> Node:
    a, b, unit = op.wide(a), op.wide(b), math.log(2) if op.name.endswith("2") else 1
    first = ops.compare("ge", a, b)
    high, low = ops.select(first, a, b), ops.select(first, b, a)
    gap = ops.select(isinf(a) & ops.compare("eq", a, b), 0, low - high)
    return high + ops.unary("log1p", ops.unary("exp", gap * unit)) / unit


@rule("xlogy", "special_xlog1py")
def times_logarithm(op: Call, x: Scalar, y: Scalar) -> Node:
    """0 where x is, unless y is NaN."""
    x, y = ops.broadcast(op.wide(x), op.wide(y))
    fn, pole = ("log", 0) if op.name == "xlogy" else ("log1p", -1)
    unbounded = ops.compare("le", y, pole) | isinf(y)
    return x * ops.unary(fn, ops.select(ops.compare("eq", x, 0) & unbounded, pole + 1, y))


@rule("ldexp.Tensor")
def times_power_of_2(op: Call, x: Node, exponent: Node) -> Node:
    return op.wide(x) * ops.unary("exp2", op.wide(exponent))


@rule("_to_copy", "prims::convert_element_type")
def convert(op: Call, x: Node, *_: Any) -> Node:
    return x


@rule("view.dtype")
def view_bits(op: Call, x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == op.dtype else Bitcast(op.dtype)(x)


@rule("detach")
def detach(op: Call, x: Node) -> Node:
    return StopGradient()(x) if x.spec.kind in "fc" else x
