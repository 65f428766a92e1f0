"""Primitives that work on each element alone."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusery.errors import DTypeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.spec import BOOL, FLOAT64, Array, DType, Spec, accumulator, kind_of


class Function(NamedTuple):
    kinds: str  # the dtype kinds that it takes
    numpy: Callable[..., Any]


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[FLOAT64])(x)


def _divide(a: Array, b: Array) -> Any:
    """True division of floats; division of integers towards zero, with x / 0 = 0."""
    return a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    """NumPy refuses negative integer exponents; we truncate the true result, with 0 for 1/0."""
    if a.dtype.kind in "fc":
        # Contiguous, because NumPy turns a broadcast exponent of 0.5 into sqrt, which differs.
        return np.power(a.ravel(), b.ravel().copy()).reshape(a.shape)
    inverse = np.where(np.abs(a) == 1, np.power(a, b & 1), 0)
    return np.where(b < 0, inverse, np.power(a, np.maximum(b, 0)))


UNARY = {
    "neg": Function("iufc", np.negative),
    "abs": Function("iufc", np.absolute),  # of a complex number, as its real part
    "not": Function("biu", np.invert),
    "floor": Function("f", np.floor),
    "ceil": Function("f", np.ceil),
    "trunc": Function("f", np.trunc),
    "rint": Function("fc", np.rint),
    "sqrt": Function("fc", np.sqrt),
    "cbrt": Function("f", np.cbrt),
    "exp": Function("fc", np.exp),
    "exp2": Function("fc", np.exp2),
    "expm1": Function("fc", np.expm1),
    "log": Function("fc", np.log),
    "log2": Function("fc", np.log2),
    "log10": Function("fc", np.log10),
    "log1p": Function("fc", np.log1p),
    "sin": Function("fc", np.sin),
    "cos": Function("fc", np.cos),
    "tan": Function("fc", np.tan),
    "asin": Function("fc", np.arcsin),
    "acos": Function("fc", np.arccos),
    "atan": Function("fc", np.arctan),
    "sinh": Function("fc", np.sinh),
    "cosh": Function("fc", np.cosh),
    "tanh": Function("fc", np.tanh),
    "asinh": Function("fc", np.arcsinh),
    "acosh": Function("fc", np.arccosh),
    "atanh": Function("fc", np.arctanh),
    "erf": Function("f", _erf),
}
BINARY = {
    "add": Function("iufc", np.add),
    "sub": Function("iufc", np.subtract),
    "mul": Function("iufc", np.multiply),
    "div": Function("iufc", _divide),
    "floordiv": Function("iuf", np.floor_divide),
    "mod": Function("iuf", np.remainder),  # with the sign of the divisor
    "fmod": Function("iuf", np.fmod),  # with the sign of the dividend
    "pow": Function("iufc", _power),
    "max": Function("biuf", np.maximum),
    "min": Function("biuf", np.minimum),
    "atan2": Function("f", np.arctan2),
    "hypot": Function("f", np.hypot),
    "copysign": Function("f", np.copysign),
    "and": Function("biu", np.bitwise_and),
    "or": Function("biu", np.bitwise_or),
    "xor": Function("biu", np.bitwise_xor),
    "shl": Function("iu", np.left_shift),
    "shr": Function("iu", np.right_shift),
}
COMPARE = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}


def _apply(function: Function, *operands: Array) -> Array:
    """Half-precision floats are computed in float32, and rounded after every operation."""
    dtype = operands[0].dtype
    wide = [x.astype(accumulator(dtype), copy=False) for x in operands]
    return np.asarray(function.numpy(*wide)).astype(dtype, copy=False)


class Elementwise(Primitive):
    """A primitive whose operands and result all have one shape."""


@primitive
class Unary(Elementwise):
    fn: str

    def infer(self, x: Spec) -> Spec:
        checks.known(self.fn, UNARY, "unary")
        checks.kinds(self.fn, x, UNARY[self.fn].kinds)
        return x

    def evaluate(self, x: Array) -> Array:
        return _apply(UNARY[self.fn], x)


@primitive
class Binary(Elementwise):
    fn: str

    def infer(self, a: Spec, b: Spec) -> Spec:
        checks.known(self.fn, BINARY, "binary")
        checks.same_dtype(self.fn, a, b)
        checks.same_shape(self.fn, a, b)
        checks.kinds(self.fn, a, BINARY[self.fn].kinds)
        return a

    def evaluate(self, a: Array, b: Array) -> Array:
        return _apply(BINARY[self.fn], a, b)


@primitive
class Compare(Elementwise):
    fn: str

    def infer(self, a: Spec, b: Spec) -> Spec:
        checks.known(self.fn, COMPARE, "comparison")
        checks.same_dtype(self.fn, a, b)
        checks.same_shape(self.fn, a, b)
        if self.fn in ("lt", "le"):
            checks.kinds("a comparison by order", a, "biuf")
        return Spec(a.shape, BOOL)

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(COMPARE[self.fn](a, b))


@primitive
class Select(Elementwise):
    def infer(self, condition: Spec, a: Spec, b: Spec) -> Spec:
        checks.kinds("the condition of select", condition, "b")
        checks.same_dtype("select", a, b)
        checks.same_shape("select", condition, a, b)
        return a

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


@primitive
class Cast(Elementwise):
    """NumPy's `astype`, except that floats saturate into integers and NaN becomes 0."""

    dtype: DType

    def infer(self, x: Spec) -> Spec:
        if self.dtype.kind not in "bc":  # which would silently drop a part
            checks.kinds(f"a conversion to {self.dtype}", x, "biuf")
        return Spec(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        x = x.astype(accumulator(x.dtype), copy=False)
        if kind_of(x.dtype) != "f" or kind_of(self.dtype) not in "iu":
            return x.astype(self.dtype)
        limits, wide = np.iinfo(self.dtype), x.astype(FLOAT64)
        low, high = wide <= float(limits.min), wide >= float(limits.max)
        inside = np.where(low | high | np.isnan(wide), 0, wide).astype(self.dtype)
        lowest, highest = self.dtype.type(limits.min), self.dtype.type(limits.max)
        return np.where(low, lowest, np.where(high, highest, inside))


@primitive
class Bitcast(Elementwise):
    """The same bits as another dtype of the same size."""

    dtype: DType

    def infer(self, x: Spec) -> Spec:
        if x.dtype.itemsize != self.dtype.itemsize or {x.kind, self.dtype.kind} & {"b", "c"}:
            raise DTypeError(f"cannot view the bits of {x} as {self.dtype}")
        return Spec(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype)
