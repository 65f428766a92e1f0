"""Primitives that combine many elements. Their results keep the operand's dtype."""

from typing import Any

import numpy as np

from fusery.errors import ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.primitives.elementwise import BINARY
from fusery.graph.spec import (
    COMPLEX128,
    FLOAT64,
    INT64,
    Array,
    DType,
    Shape,
    Spec,
    accumulator,
    kind_of,
)

COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def identity(fn: str, dtype: DType) -> Any:
    """What a reduction with `fn` gives for no elements."""
    if fn in ("add", "mul"):
        return dtype.type(fn == "mul")
    checks.kinds(fn, Spec((), dtype), "biuf")
    match kind_of(dtype):
        case "b":
            return np.bool_(fn == "min")
        case "f":
            return dtype.type(np.inf if fn == "min" else -np.inf)
    return dtype.type(np.iinfo(dtype).max if fn == "min" else np.iinfo(dtype).min)


def widened(x: Array) -> Array:
    """Floats as float64, so that the reference is more exact than what it judges."""
    return x.astype({"f": FLOAT64, "c": COMPLEX128}.get(kind_of(x.dtype), x.dtype), copy=False)


def check_combiner(fn: str, x: Spec) -> None:
    checks.known(fn, COMBINERS, "reduction")
    checks.kinds(fn, x, BINARY[fn].kinds)


@primitive
class Reduce(Primitive):
    """Combine along `axes`, in any order. They stay in the shape, with size 1."""

    fn: str
    axes: Shape

    def infer(self, x: Spec) -> Spec:
        check_combiner(self.fn, x)
        if list(self.axes) != [axis for axis in range(x.ndim) if axis in self.axes]:
            raise ShapeError(f"{self.axes} must be different axes of {x}, in ascending order")
        return Spec([1 if i in self.axes else n for i, n in enumerate(x.shape)], x.dtype)

    def evaluate(self, x: Array) -> Array:
        wide = widened(x)
        start = identity(self.fn, wide.dtype)
        total = COMBINERS[self.fn].reduce(wide, self.axes, wide.dtype, keepdims=True, initial=start)
        return np.asarray(total).astype(x.dtype)


@primitive
class Scan(Primitive):
    """The running combination along an axis, each element included."""

    fn: str
    axis: int

    def infer(self, x: Spec) -> Spec:
        check_combiner(self.fn, x)
        checks.axis("scan", x, self.axis)
        return x

    def evaluate(self, x: Array) -> Array:
        wide = widened(x)
        return COMBINERS[self.fn].accumulate(wide, self.axis, wide.dtype).astype(x.dtype)


@primitive
class ArgSort(Primitive):
    """The int64 indices that sort an axis ascending. Ties keep their order, and NaNs come last."""

    axis: int

    def infer(self, x: Spec) -> Spec:
        checks.axis("sort", x, self.axis)
        checks.kinds("sorting", x, "biuf")
        return Spec(x.shape, INT64)

    def evaluate(self, x: Array) -> Array:
        return np.argsort(x.astype(accumulator(x.dtype)), self.axis, kind="stable").astype(INT64)


@primitive
class MatMul(Primitive):
    """[..., m, k] times [..., k, n], with equal leading axes."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        checks.same_dtype("matmul", a, b)
        checks.kinds("matmul", a, "iufc")
        if min(a.ndim, b.ndim) < 2 or a.shape[:-2] != b.shape[:-2]:
            raise ShapeError(f"cannot multiply {a} by {b}: they must be equal stacks of matrices")
        columns, rows = a.shape[-1], b.shape[-2]
        if columns != rows:
            raise ShapeError(
                f"cannot multiply {a} by {b}: {columns} columns against {rows} rows",
                hint="transpose the right operand" if b.shape[-1] == columns else None,
            )
        return Spec((*a.shape[:-1], b.shape[-1]), a.dtype)

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(widened(a) @ widened(b)).astype(a.dtype)
