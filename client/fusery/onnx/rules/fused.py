"""ONNX Runtime's activations, its products with one fused in, and its variants of ONNX's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusery.array import Tensor, asarray
from fusery.errors import UnsupportedError
from fusery.graph import Node, composites, ops
from fusery.graph.axes import expand_axes
from fusery.graph.ops import widen
from fusery.onnx.call import Call, widened
from fusery.onnx.microsoft import PLAIN_EXPORT, rule
from fusery.onnx.rules import convolution, creation, linear, pooling, quantization, sampling, shapes
from fusery.onnx.rules.activations import NAMED

_WINDOW = dict.fromkeys(["kernel_shape", "strides", "dilations", "pads"], list)
_CONVOLUTION: dict[str, Any] = {**_WINDOW, "auto_pad": "NOTSET", "group": 1}
_TRANSPOSES = dict.fromkeys(["transA", "transB"], 0)

rule("Range")(creation.arange)
rule("Trilu", upper=1)(shapes.triangle)
rule("GridSample", mode="bilinear", padding_mode="zeros", align_corners=0)(sampling.grid_sample)


@rule("Gelu")
@rule("BiasGelu")
@rule("FastGelu")
@widened
def gelu(op: Call, x: Node, bias: Node | None = None) -> Node:
    return composites.gelu(x + bias if bias else x, approximate=op.name == "FastGelu")


@rule("QuickGelu", alpha=1.702)
@widened
def quick_gelu(op: Call, x: Node) -> Node:
    return x * composites.sigmoid(x if op["alpha"] == 1 else x * op["alpha"])


@rule("BiasSplitGelu")
@widened
def gated_gelu(op: Call, x: Node, bias: Node) -> Node:
    value, gate = shapes.cut(x + bias, -1, [x.shape[-1] // 2] * 2)
    return value * composites.gelu(gate)


@rule("BiasAdd")
@widened
def bias_add(op: Call, x: Node, bias: Node, skipped: Node) -> Node:
    return x + bias + skipped


@rule("GemmFastGelu")
def gemm_gelu(op: Call, x: Node, w: Node, bias: Node | None = None) -> Node:
    y = widen(ops.matmul(x, w))
    return ops.cast(composites.gelu(y + widen(bias) if bias else y, approximate=True), x.dtype)


@rule("FusedMatMul", alpha=1.0, transBatchA=0, transBatchB=0, **_TRANSPOSES)
@rule("TransposeMatMul", alpha=1.0, **_TRANSPOSES)
def matmul(op: Call, a: Node, b: Node) -> Node:
    def turned(x: Node, side: str) -> Node:
        if op.get(f"transBatch{side}"):
            x = ops.move_axis(x, 0, -2)
        return ops.move_axis(x, -1, -2) if op[f"trans{side}"] and x.ndim > 1 else x

    y = ops.matmul(turned(a, "A"), turned(b, "B"))
    return y if op["alpha"] == 1 else ops.cast(widen(y) * op["alpha"], y.dtype)


def _activated(op: Call, x: Node, given: Sequence[float | None]) -> Node:
    """`given` are the activation's parameters, in order. None is a default."""
    if (name := op.get("activation", "").lower()) == "":
        return x
    if name not in NAMED:
        raise UnsupportedError(f"its activation is {op['activation']}", hint=PLAIN_EXPORT)
    function, defaults = NAMED[name]
    chosen = {key: value for key, value in zip(defaults, given) if value is not None}
    return ops.cast(function(widen(x), **defaults | chosen), x.dtype)


@rule(
    "FusedGemm",
    alpha=1.0,
    beta=1.0,
    **_TRANSPOSES,
    activation=str,
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
)
def gemm(op: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    second = op.get("activation_beta", op.get("activation_gamma"))
    return _activated(op, linear.gemm(op, a, b, c), [op.get("activation_alpha"), second])


@rule("FusedConv", **_CONVOLUTION, activation=str, activation_params=list[float])
def conv(op: Call, x: Node, w: Node, bias: Node | None = None, skipped: Node | None = None) -> Node:
    y = convolution.conv(op, x, w, bias)
    return _activated(op, y + skipped if skipped else y, op.get("activation_params", []))


@rule("NhwcConv", **_CONVOLUTION)
def channels_last_conv(op: Call, x: Node, w: Node, bias: Node | None = None) -> Node:
    y = convolution.conv(op, ops.move_axis(x, -1, 1), ops.move_axis(w, -1, 1), bias)
    return ops.move_axis(y, 1, -1)


@rule("QLinearConv", **_CONVOLUTION, channels_last=0)
def quantized_conv(op: Call, x: Node, *operands: Node) -> Node:
    axis = -1 if op["channels_last"] else 1
    y = quantization.quantized_conv(op, ops.move_axis(x, axis, 1), *operands)
    return ops.move_axis(y, 1, axis)


@rule("NhwcMaxPool", **_WINDOW, auto_pad="NOTSET", ceil_mode=0)
def channels_last_max_pool(op: Call, x: Node) -> Node:
    return ops.move_axis(pooling.max_pool(op, ops.move_axis(x, -1, 1))[0], 1, -1)


@rule("CDist", metric="sqeuclidean")
def distances(op: Call, a: Node, b: Node) -> Node:
    differences = expand_axes(a, [1]) - b
    squares = ops.reduce("add", differences * differences, [2])
    is_squared = op.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    return squares if is_squared else ops.unary("sqrt", squares)


@rule("Inverse")
@widened
def inverse(op: Call, x: Node) -> Node:
    return asarray(np.linalg.inv(Tensor(x))).node
