"""Elementwise arithmetic, logic and casts."""

import operator
from functools import reduce

import numpy as np
from onnx import TensorProto

from fusery.graph import Node, ops
from fusery.graph.ops import widen
from fusery.graph.primitives import Bitcast, Compare
from fusery.graph.spec import BOOL, FLOAT64
from fusery.onnx.call import Call, rule, widened
from fusery.onnx.tensors import dtype_of, element_type

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg Not"
UNARY = {name: name.lower() for name in f"{_SAME_NAME} Sin Sinh Sqrt Tan Tanh".split()}
UNARY |= {"BitwiseNot": "not", "Round": "rint"}
BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")}
BINARY |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}
COMPARISONS = {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}


@rule(*UNARY)
def unary(op: Call, x: Node) -> Node:
    return ops.unary(UNARY[op.name], x)


@rule(*BINARY)
def binary(op: Call, a: Node, b: Node) -> Node:
    return ops.binary(BINARY[op.name], a, b)


@rule(*COMPARISONS)
def compare(op: Call, a: Node, b: Node) -> Node:
    return ops.compare(COMPARISONS[op.name], a, b)


@rule("Erf")
def erf(op: Call, x: Node) -> Node:
    exact = x if x.spec.kind == "f" else ops.cast(x, FLOAT64)
    return ops.cast(ops.unary("erf", exact), x.dtype)


@rule("Max", "Min")
def extremum(op: Call, *operands: Node) -> Node:
    return reduce(lambda a, b: ops.binary(op.name.lower(), a, b), operands)


@rule("Sum", "Mean")
@widened
def total(op: Call, first: Node, *rest: Node) -> Node:
    result = sum(rest, first)
    return result / (1 + len(rest)) if op.name == "Mean" else result


@rule("Reciprocal")
def reciprocal(op: Call, x: Node) -> Node:
    return 1 / x


@rule("Mod")
def modulo(op: Call, a: Node, b: Node) -> Node:
    return ops.binary("fmod" if op["fmod"] else "mod", a, b)


@rule("BitShift")
def shift(op: Call, a: Node, b: Node) -> Node:
    return ops.binary("shl" if op.choice("direction", "LEFT", "RIGHT") == "LEFT" else "shr", a, b)


@rule("Pow")
def power(op: Call, x: Node, y: Node) -> Node:
    exponent = op.statics.peek(y) if y.spec.size == 1 else None
    if exponent is not None and exponent.item() in (1, 2, 3):  # how exporters write x * x
        factors = [widen(ops.broadcast(x, y)[0])] * int(op.scalar(y, "exponent"))
        return ops.cast(reduce(operator.mul, factors), x.dtype)
    if x.dtype == y.dtype:
        return ops.binary("pow", x, y)
    common = FLOAT64 if "f" in (x.spec.kind, y.spec.kind) else np.dtype(np.int64)
    return ops.cast(ops.binary("pow", ops.cast(x, common), ops.cast(y, common)), x.dtype)


@rule("Sign")
def sign(op: Call, x: Node) -> Node:
    positive = ops.select(ops.compare("gt", x, 0), 1, x)
    return positive if x.spec.kind == "u" else ops.select(ops.compare("lt", x, 0), -1, positive)


@rule("Clip")
def clip(op: Call, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    for fn, bound in (("max", low or op.get("min")), ("min", high or op.get("max"))):
        if bound is not None:
            x = ops.binary(fn, x, bound)
    return x


@rule("IsNaN")
def is_nan(op: Call, x: Node) -> Node:
    return ops.compare("ne", x, x)


@rule("IsInf")
def is_inf(op: Call, x: Node) -> Node:
    wanted = {np.inf: op["detect_positive"], -np.inf: op["detect_negative"]}
    found = [ops.compare("eq", x, value) for value, detect in wanted.items() if detect]
    return reduce(operator.or_, found) if found else ops.full(x.shape, False, BOOL)


@rule("Where")
def where(op: Call, condition: Node, a: Node, b: Node) -> Node:
    # PyTorch exports attention with its NaNs set to 0, which the planner must see to be 0.
    clears_nans = condition.op == Compare("ne") and condition.operands == (b, b)
    if clears_nans and a.spec.size == 1 and op.statics.peek(a) == 0:
        op.scalar(a, "the value for NaN")
    return ops.select(condition, a, b)


@rule("Cast")
def cast(op: Call, x: Node) -> Node:
    if op.words.holds(x) and op["to"] == TensorProto.STRING:
        return x
    op.words.refuse([x])
    return op.sub_bytes.cast(x, element_type(op["to"]))


@rule("CastLike")
def cast_like(op: Call, x: Node, like: Node) -> Node:
    return op.sub_bytes.cast(x, op.sub_bytes.dtype_of(like))


@rule("BitCast")
def bitcast(op: Call, x: Node) -> Node:
    dtype = dtype_of(op["to"])
    if BOOL in (x.dtype, dtype) and x.dtype.itemsize == dtype.itemsize:
        return ops.cast(x, dtype)
    return Bitcast(dtype)(x)
