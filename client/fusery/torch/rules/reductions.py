"""Reductions and running reductions."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from fusery.array.rules.formulas import isinf, isnan
from fusery.graph import Node, complexes, ops
from fusery.graph.axes import drop_axes
from fusery.graph.ops import widen
from fusery.graph.primitives import Scan, StopGradient
from fusery.graph.spec import BOOL
from fusery.torch.call import (
    Call,
    Scalar,
    axes_of,
    converted,
    differentiated_as,
    rule,
    with_an_axis,
)
from fusery.torch.rules.arithmetic import magnitude

Axes: TypeAlias = int | Sequence[int] | None

_COMBINERS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min", "max": "max", "min": "min"}
_COMBINERS |= {"any": "max", "all": "min", "cumsum": "add", "cumprod": "mul"}


def _combiner(op: Call) -> str:
    return ops.combiner(_COMBINERS[op.name], op.dtype)


@rule("sum", "prod", "amax", "amin", "max.default", "min.default")
def reduce(op: Call, x: Node, dims: Axes = None, keepdim: bool = False) -> Node:
    return ops.reduce(_combiner(op), op.wide(x), axes_of(x, dims), keepdim)


@rule("any", "all")
def logical(op: Call, x: Node, dims: Axes = None, keepdim: bool = False) -> Node:
    axes = [] if dims == [] else axes_of(x, dims)
    return ops.reduce(_combiner(op), ops.cast(x, BOOL), axes, keepdim)


@rule("mean")
def mean(op: Call, x: Node, dims: Axes = None, keepdim: bool = False) -> Node:
    return ops.mean(op.wide(x), axes_of(x, dims), keepdim)


def _root(x: Node, p: float) -> Node:
    """With a gradient of 0 at 0."""

    def root(y: Node) -> Node:
        return ops.unary("sqrt", y) if p == 2 else ops.binary("pow", y, 1 / p)

    zero = ops.compare("eq", x, 0)
    return differentiated_as(ops.select(zero, 0, root(ops.select(zero, 1, x))), root(x))


@rule("var", "std", "var_mean", "std_mean")
def spread(op: Call, x: Node, dims: Axes, correction: Scalar | None, keepdim: bool) -> Any:
    x, axes = widen(x), axes_of(x, dims)
    centre = ops.mean(x, axes, keepdims=True)
    squares = ops.reduce("add", complexes.squared_magnitude(x - centre), axes, keepdim)
    count = ops.constant(math.prod(x.shape[axis] for axis in axes), squares.dtype)
    freedom = count - converted(1 if correction is None else correction, squares.dtype)
    y = squares / ops.binary("max", freedom, 0)
    y = _root(y, 2) if op.name.startswith("std") else y
    return (y, ops.reshape(centre, y.shape)) if op.name.endswith("mean") else y


def norm(x: Node, axes: Sequence[int], p: float, keepdim: bool = False) -> Node:
    if p == 2:
        return _root(ops.reduce("add", complexes.squared_magnitude(x), axes, keepdim), 2)
    sizes = magnitude(x)
    if math.isinf(p):
        extreme = ops.reduce("max" if p > 0 else "min", sizes, axes, keepdim)
        return ops.binary("max", extreme, -math.inf if p < 0 or sizes.spec.size != 0 else 0)
    if p in (0, 1):
        terms = sizes if p else ops.cast(ops.compare("ne", sizes, 0), sizes.dtype)
        return ops.reduce("add", terms, axes, keepdim)
    return _root(ops.reduce("add", ops.binary("pow", sizes, p), axes, keepdim), p)


@rule("linalg_vector_norm")
def vector_norm(op: Call, x: Node, p: float, dims: Axes, keepdim: bool) -> Node:
    return norm(x if x.spec.kind == "c" else op.wide(x), axes_of(x, dims), p, keepdim)


@rule("logsumexp")
def log_sum_exp(op: Call, x: Node, dims: Axes, keepdim: bool) -> Node:
    x, axes = op.wide(x), axes_of(x, dims)
    peaks = StopGradient()(ops.reduce("max", complexes.parts(x)[0], axes, keepdims=True))
    shift = ops.cast(ops.select(isinf(peaks), 0, peaks), x.dtype)
    y = ops.unary("log", ops.reduce("add", ops.unary("exp", x - shift), axes, keepdim))
    return y + ops.reshape(shift, y.shape)


@rule("argmax", "argmin")
def arg_reduce(op: Call, x: Node, dim: int | None, keepdim: bool) -> Node:
    if dim is None or not x.ndim:
        x, dim = ops.ravel(x), 0
    return ops.arg_reduce(op.name.removeprefix("arg"), x, dim, keepdim)


@rule("max.dim", "min.dim")
def extreme(op: Call, x: Node, dim: int, keepdim: bool) -> list[Node]:
    """The first of equal extremes gets all the gradient."""
    x = with_an_axis(x)
    places = ops.arg_reduce(op.name, x, dim, keepdims=True)
    first = ops.compare("eq", ops.iota(x.shape, ops.normalize_axis(dim, x.ndim)), places)
    values = ops.reduce(op.name, x, [dim], keepdims=True)
    if x.spec.kind == "f":
        values = differentiated_as(ops.reduce("add", ops.select(first, x, 0), [dim], True), values)
    return [y if keepdim else drop_axes(y, [dim]) for y in (values, places)]


@rule("cumsum", "cumprod")
def running(op: Call, x: Node, dim: int) -> Node:
    x = with_an_axis(op.wide(x))
    return Scan(_combiner(op), ops.normalize_axis(dim, x.ndim))(x)


@rule("cummax", "cummin")
def running_extreme(op: Call, x: Node, dim: int) -> tuple[Node, Node]:
    """Each place is that of the last of the equal extremes so far."""
    x = with_an_axis(x)
    axis = ops.normalize_axis(dim, x.ndim)
    reached = ops.compare("eq", x, Scan(op.name.removeprefix("cum"), axis)(x)) | isnan(x)
    places = Scan("max", axis)(ops.select(reached, ops.iota(x.shape, axis), 0))
    return ops.take_along(x, places, axis), places
