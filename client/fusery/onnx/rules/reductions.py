"""Reductions and running reductions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.axes import drop_axes
from fusery.graph.ops import widen
from fusery.graph.primitives import Scan, StopGradient, identity
from fusery.graph.spec import FLOAT64
from fusery.onnx.call import Call, rule, widened


def _sum(x: Node, axes: Sequence[int]) -> Node:
    return ops.reduce("add", x, axes, keepdims=True)


def _as_float(x: Node) -> Node:
    return x if x.spec.kind == "f" else ops.cast(x, FLOAT64)


def _mean(x: Node, axes: Sequence[int]) -> Node:
    wide = x if x.spec.kind == "f" else ops.cast(x, f"{x.spec.kind}8")
    return _sum(wide, axes) / math.prod(x.shape[axis] for axis in axes)


def norm(x: Node, axes: Sequence[int], p: int = 2) -> Node:
    return root(_sum(magnitude(_as_float(x), p), axes), p)


def magnitude(x: Node, p: int) -> Node:
    """|x| to the power p."""
    if p == 2:
        return x * x
    return ops.unary("abs", x) if p == 1 else ops.binary("pow", ops.unary("abs", x), p)


def root(x: Node, p: int) -> Node:
    if p == 2:
        return ops.unary("sqrt", x)
    return x if p == 1 else ops.binary("pow", x, 1 / p)


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    x = _as_float(x)
    top = StopGradient()(ops.reduce("max", x, axes, keepdims=True))
    shift = ops.select(ops.compare("lt", ops.unary("abs", top), np.inf), top, 0)
    return ops.unary("log", _sum(ops.unary("exp", x - shift), axes)) + shift


REDUCTIONS: dict[str, Callable[[Node, Sequence[int]], Node]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: ops.reduce("mul", x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: ops.reduce("max", x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: ops.reduce("min", x, axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(magnitude(x, 1), axes),
    "ReduceL2": norm,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceLogSum": lambda x, axes: ops.unary("log", _sum(_as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*REDUCTIONS)
@widened
def reduce(op: Call, x: Node, axes: Node | None = None) -> Node:
    chosen = sorted({ops.normalize_axis(axis, x.ndim) for axis in op.ints(axes, "axes")})
    if not chosen and not op.get("noop_with_empty_axes"):
        chosen = list(range(x.ndim))
    result = REDUCTIONS[op.name](x, chosen)
    return result if op["keepdims"] else drop_axes(result, chosen)


@rule("ArgMax", "ArgMin")
def arg_reduce(op: Call, x: Node) -> Node:
    fn, axis, keep = op.name.removeprefix("Arg").lower(), int(op["axis"]), bool(op["keepdims"])
    if op.get("select_last_index"):
        backwards = ops.arg_reduce(fn, ops.flip(x, [axis]), axis, keep)
        return x.shape[axis] - 1 - backwards
    return ops.arg_reduce(fn, x, axis, keep)


@rule("CumSum", "CumProd")
def running(op: Call, x: Node, along: Node) -> Node:
    fn = "add" if op.name == "CumSum" else "mul"
    axis = ops.normalize_axis(op.scalar(along, "axis"), x.ndim)
    backwards = [axis] if op["reverse"] else []
    terms = ops.flip(widen(x), backwards)
    if op["exclusive"] and x.shape[axis]:
        shift = [int(i == axis) for i in range(x.ndim)]
        terms = ops.pad(terms, shift, [-step for step in shift], identity(fn, terms.dtype))
    return ops.cast(ops.flip(Scan(fn, axis)(terms), backwards), x.dtype)
