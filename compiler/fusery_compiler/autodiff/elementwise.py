"""Gradients of elementwise primitives. Ties and kinks follow JAX."""

import math
from collections.abc import Callable

from fusery.graph import Node, ops
from fusery.graph.primitives import Binary, Bitcast, Cast, Select, StraightThrough, Unary, Watch
from fusery_compiler.autodiff.rules import Cotangents, gradient_of


def _sqrt(x: Node) -> Node:
    return ops.unary("sqrt", x)


def _away_from_zero(grad: Node, x: Node) -> Node:
    return ops.select(ops.compare("ge", x, 0), grad, -grad)


# From the cotangent g of y = f(x), that of x. Step functions have none.
_UNARY: dict[str, Callable[[Node, Node, Node], Node | None]] = {
    "neg": lambda g, x, y: -g,
    "abs": lambda g, x, y: _away_from_zero(g, x),
    "floor": lambda g, x, y: None,
    "ceil": lambda g, x, y: None,
    "trunc": lambda g, x, y: None,
    "rint": lambda g, x, y: None,
    "sqrt": lambda g, x, y: g * (0.5 / y),
    "cbrt": lambda g, x, y: g / (3 * y * y),
    "exp": lambda g, x, y: g * y,
    "exp2": lambda g, x, y: g * (y * math.log(2)),
    "expm1": lambda g, x, y: g * ops.unary("exp", x),
    "log": lambda g, x, y: g / x,
    "log2": lambda g, x, y: g / x / math.log(2),
    "log10": lambda g, x, y: g / x / math.log(10),
    "log1p": lambda g, x, y: g / (x + 1),
    "sin": lambda g, x, y: g * ops.unary("cos", x),
    "cos": lambda g, x, y: -(g * ops.unary("sin", x)),
    "tan": lambda g, x, y: g * (1 + y * y),
    "asin": lambda g, x, y: g / _sqrt((1 - x) * (1 + x)),
    "acos": lambda g, x, y: -g / _sqrt((1 - x) * (1 + x)),
    "atan": lambda g, x, y: g / (1 + x * x),
    "sinh": lambda g, x, y: g * ops.unary("cosh", x),
    "cosh": lambda g, x, y: g * ops.unary("sinh", x),
    "tanh": lambda g, x, y: g * ((1 - y) * (1 + y)),
    "asinh": lambda g, x, y: g / ops.binary("hypot", x, 1),
    "acosh": lambda g, x, y: g / (_sqrt(x - 1) * _sqrt(x + 1)),
    "atanh": lambda g, x, y: g / ((1 - x) * (1 + x)),
    "erf": lambda g, x, y: g * (2 / math.sqrt(math.pi) * ops.unary("exp", -(x * x))),
}


def share_of_extreme(fn: str, grad: Node, x: Node, other: Node) -> Node:
    """What x gets of the cotangent of max(x, other) or min(x, other): half, in a tie."""
    return _extreme(fn, grad, x, other)[0]


def _extreme(fn: str, g: Node, a: Node, b: Node) -> list[Node]:
    tied, wins = ops.select(ops.compare("eq", a, b), g * 0.5, 0), "gt" if fn == "max" else "lt"
    return [ops.select(ops.compare(wins, x, other), g, tied) for x, other in [(a, b), (b, a)]]


def _power(g: Node, a: Node, b: Node, y: Node) -> Cotangents:
    """At a = 0 the plain formulas give 0 * inf where the function is flat."""
    at_zero = ops.compare("eq", a, 0)
    lowered = ops.select(at_zero & ops.compare("eq", b, 0), 1, b - 1)
    logarithm = ops.unary("log", ops.select(at_zero, 1, a))
    return g * (b * ops.binary("pow", a, lowered)), g * (y * logarithm)


def _atan2(g: Node, a: Node, b: Node, y: Node) -> Cotangents:
    length = ops.binary("hypot", a, b)
    return g * (b / length) / length, -g * (a / length) / length


def _hypot(g: Node, a: Node, b: Node, y: Node) -> Cotangents:
    at_origin = ops.compare("eq", y, 0)
    length = ops.select(at_origin, 1, y)
    return [g * ops.select(at_origin, 0.5, x / length) for x in (a, b)]


# From the cotangent g of y = f(a, b), those of a and b.
_BINARY: dict[str, Callable[[Node, Node, Node, Node], Cotangents]] = {
    "add": lambda g, a, b, y: (g, g),
    "sub": lambda g, a, b, y: (g, -g),
    "mul": lambda g, a, b, y: (g * b, g * a),
    "div": lambda g, a, b, y: (g / b, -(g / b * y)),
    "floordiv": lambda g, a, b, y: (),
    "mod": lambda g, a, b, y: (g, -g * ops.binary("floordiv", a, b)),
    "fmod": lambda g, a, b, y: (g, -g * ops.unary("rint", (a - y) / b)),
    "pow": _power,
    "max": lambda g, a, b, y: _extreme("max", g, a, b),
    "min": lambda g, a, b, y: _extreme("min", g, a, b),
    "atan2": _atan2,
    "hypot": _hypot,
    "copysign": lambda g, a, b, y: (_away_from_zero(g, a) * ops.binary("copysign", 1, b),),
}


@gradient_of(Unary)
def unary(op: Unary, grad: Node, out: Node, x: Node) -> Cotangents:
    return (_UNARY[op.fn](grad, x, out),)


@gradient_of(Binary)
def binary(op: Binary, grad: Node, out: Node, a: Node, b: Node) -> Cotangents:
    return _BINARY[op.fn](grad, a, b, out)


@gradient_of(Select)
def select(op: Select, grad: Node, out: Node, condition: Node, a: Node, b: Node) -> Cotangents:
    return None, ops.select(condition, grad, 0), ops.select(condition, 0, grad)


@gradient_of(Cast)
def cast(op: Cast, grad: Node, out: Node, x: Node) -> Cotangents:
    return (ops.cast(grad, x.dtype),)


@gradient_of(Bitcast)
def bitcast(op: Bitcast, grad: Node, out: Node, x: Node) -> Cotangents:
    return (grad if x.dtype == out.dtype else None,)


@gradient_of(StraightThrough)
def straight_through(
    op: StraightThrough, grad: Node, out: Node, x: Node, rounded: Node
) -> Cotangents:
    return grad, None


@gradient_of(Watch)
def watch(op: Watch, grad: Node, out: Node, x: Node) -> Cotangents:
    return (grad,)
