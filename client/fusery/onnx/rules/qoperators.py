"""ONNX Runtime's operators on bytes: mostly a plain one, between dequantising and quantising."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from fusery.graph import Node, composites, ops
from fusery.graph.spec import FLOAT32
from fusery.onnx.call import Call
from fusery.onnx.microsoft import rule
from fusery.onnx.rules.pooling import average_pool, global_average_pool
from fusery.onnx.rules.quantization import (
    dequantized,
    integer_matmul,
    quantize_dynamically,
    rounded,
    spread,
)

Zero: TypeAlias = Node | None


def _real(op: Call, x: Node, scale: Node, zero: Zero) -> Node:
    return dequantized(op, x, scale, zero, FLOAT32)


def _codes(op: Call, y: Node, scale: Node, zero: Zero, like: Node) -> Node:
    return rounded(op, y / ops.reshape(scale, ()), zero, like.dtype)


def _unary(function: Callable[[Call, Node], Node]) -> Callable[..., Node]:
    def apply(
        op: Call, x: Node, x_scale: Node, x_zero: Zero, scale: Node, zero: Zero = None
    ) -> Node:
        real = _real(op, x, x_scale, x_zero)
        if not op.get("channels_last"):
            return _codes(op, function(op, real), scale, zero, x)
        y = function(op, ops.move_axis(real, -1, 1))
        return _codes(op, ops.move_axis(y, 1, -1), scale, zero, x)

    return apply


def _binary(
    fn: str,
    op: Call,
    a: Node,
    a_scale: Node,
    a_zero: Zero,
    b: Node,
    b_scale: Node,
    b_zero: Zero,
    scale: Node,
    zero: Zero = None,
) -> Node:
    y = ops.binary(fn, _real(op, a, a_scale, a_zero), _real(op, b, b_scale, b_zero))
    return _codes(op, y, scale, zero, a)


def _softmax(op: Call, x: Node) -> Node:
    axis = ops.normalize_axis(op["axis"], x.ndim)
    return composites.softmax(x, [axis] if op["opset"] >= 13 else range(axis, x.ndim))


_WINDOW = {"kernel_shape": list, "strides": list, "pads": list, "auto_pad": "NOTSET"}

rule("QLinearAdd")(partial(_binary, "add"))
rule("QLinearMul")(partial(_binary, "mul"))
rule("QLinearSigmoid")(_unary(lambda op, x: composites.sigmoid(x)))
rule("QLinearLeakyRelu", alpha=0.01)(_unary(lambda op, x: composites.leaky_relu(x, op["alpha"])))
rule("QLinearSoftmax", axis=-1, opset=int)(_unary(_softmax))
rule("QLinearGlobalAveragePool", channels_last=0)(_unary(global_average_pool))
rule("QLinearAveragePool", **_WINDOW, ceil_mode=0, count_include_pad=0, channels_last=0)(
    _unary(average_pool)
)


@rule("QLinearConcat", axis=int)
def concat(op: Call, scale: Node, zero: Node, *parts: Node) -> Node:
    reals = [_real(op, *parts[start : start + 3]) for start in range(0, len(parts), 3)]
    return _codes(op, ops.concat(reals, op["axis"]), scale, zero, zero)


@rule("QLinearWhere")
def where(
    op: Call,
    condition: Node,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    y = ops.select(condition, _real(op, a, a_scale, a_zero), _real(op, b, b_scale, b_zero))
    return _codes(op, y, scale, zero, a)


@rule("QGemm", transA=0, transB=0, alpha=1.0)
def gemm(
    op: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Zero = None,
) -> Node:
    left = ops.move_axis(a, -1, -2) if op["transA"] else a
    right = ops.move_axis(b, -1, -2) if op["transB"] else b
    total = integer_matmul(op, left, right, a_zero, b_zero)
    total = ops.cast(total + bias if bias else total, FLOAT32)
    step: Node = op["alpha"] * spread(a_scale, total, -2) * spread(b_scale, total, -1)
    if scale is None:
        return total * step
    return rounded(op, total * (step / ops.reshape(scale, ())), zero, a.dtype)


@rule("MatMulIntegerToFloat")
def matmul_to_float(
    op: Call,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Node | None = None,
) -> Node:
    total = ops.cast(integer_matmul(op, a, b, a_zero, b_zero), FLOAT32)
    left, right = (ops.cast(scale, FLOAT32) for scale in (a_scale, b_scale))
    y = total * (spread(left, total, -1) * spread(right, total, -1))
    return ops.cast(y + ops.cast(bias, FLOAT32) if bias else y, b_scale.dtype)


@rule("DynamicQuantizeMatMul")
def dynamic_matmul(
    op: Call, a: Node, b: Node, b_scale: Node, b_zero: Zero = None, bias: Node | None = None
) -> Node:
    codes, scale, zero = quantize_dynamically(op, a)
    return matmul_to_float(op, codes, b, scale, b_scale, zero, b_zero, bias)
