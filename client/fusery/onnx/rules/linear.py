"""Matrix products."""

import numpy as np

from fusery.array import Tensor, asarray
from fusery.graph import Node, ops
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT64
from fusery.onnx.call import Call, rule


@rule("MatMul")
def matmul(op: Call, a: Node, b: Node) -> Node:
    return ops.matmul(a, b)


@rule("Det")
def determinant(op: Call, x: Node) -> Node:
    return ops.cast(asarray(np.linalg.det(Tensor(widen(x)))).node, x.dtype)


@rule("Einsum")
def einsum(op: Call, *operands: Node) -> Node:
    return asarray(np.einsum(op["equation"], *map(Tensor, operands))).node


def _scaled(x: Node, factor: float) -> Node:
    if factor == 1:
        return x
    return (x if x.spec.kind == "f" or factor.is_integer() else ops.cast(x, FLOAT64)) * factor


@rule("Gemm")
def gemm(op: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    left = ops.move_axis(a, -1, -2) if op["transA"] and a.ndim > 1 else a
    right = ops.move_axis(b, -1, -2) if op["transB"] else b
    y = _scaled(ops.matmul(widen(left), widen(right)), op["alpha"])
    if c is not None and op["beta"] != 0:
        term = ops.broadcast_to(_scaled(widen(c), op["beta"]), y.shape)
        y = y + term if y.dtype == term.dtype else ops.cast(y, FLOAT64) + ops.cast(term, FLOAT64)
    return ops.cast(y, a.dtype)
