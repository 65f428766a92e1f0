"""Fourier transforms, as products with a table of sines and cosines. They take n² steps."""

import math
import operator

from fusery.graph import Node, ops
from fusery.graph.primitives import Windows
from fusery.graph.spec import FLOAT64
from fusery.onnx.call import Call, rule
from fusery.onnx.rules.shapes import pick, stack
from fusery.onnx.tensors import dtype_of


def _turns(rows: int, columns: int, period: int) -> tuple[Node, Node]:
    """The cosine and sine of 2π · row · column / period, with their zeros exact."""
    steps = ops.binary("mod", ops.iota((rows, columns), 0) * ops.iota((rows, columns), 1), period)
    angle = ops.cast(steps, FLOAT64) * (2 * math.pi / operator.index(period))
    quarters = ops.binary("mod", steps * 4, 2 * period)
    cosine = ops.select(ops.compare("eq", quarters, period), 0, ops.unary("cos", angle))
    return cosine, ops.select(ops.compare("eq", quarters, 0), 0, ops.unary("sin", angle))


def _transform(x: Node, period: int, count: int, inverse: bool) -> Node:
    """The first `count` terms for x [..., samples, 1 or 2], cut or padded to `period` samples."""
    x = ops.slice_axis(ops.cast(x, FLOAT64), -2, 0, period)
    cosine, sine = _turns(x.shape[-2], count, period)
    sine = sine if inverse else -sine
    real = pick(x, -1, 0)
    parts = [ops.matmul(real, cosine), ops.matmul(real, sine)]
    if operator.index(x.shape[-1]) == 2:
        imaginary = pick(x, -1, 1)
        parts = [parts[0] - ops.matmul(imaginary, sine), parts[1] + ops.matmul(imaginary, cosine)]
    return stack(parts, -1) / period if inverse else stack(parts, -1)


@rule("DFT")
def dft(op: Call, x: Node, length: Node | None = None, along: Node | None = None) -> Node:
    axis = op.get("axis", -2) if along is None else op.scalar(along, "axis")
    signal = ops.move_axis(ops.cast(x, FLOAT64), axis, -2)
    samples, inverse, onesided = signal.shape[-2], bool(op["inverse"]), bool(op["onesided"])
    natural = 2 * (samples - 1) if inverse and onesided else samples
    period = natural if length is None else op.scalar(length, "dft_length")
    if inverse and onesided:  # each term stands for its mirror image too, and the result is real
        half = ops.slice_axis(signal, -2, 0, period // 2 + 1)
        own_mirror = ops.compare(
            "eq", ops.binary("mod", ops.iota(half.shape[-2:], 0) * 2, period), 0
        )
        whole = _transform(ops.select(own_mirror, half, half * 2), period, period, inverse)
        result = ops.slice_axis(whole, -1, 0, 1)
    else:
        result = _transform(signal, period, period // 2 + 1 if onesided else period, inverse)
    return ops.cast(ops.move_axis(result, -2, axis), x.dtype)


@rule("STFT")
def stft(
    op: Call, x: Node, step: Node, window: Node | None = None, length: Node | None = None
) -> Node:
    signal = ops.cast(x if x.ndim == 3 else stack([x], -1), FLOAT64)
    period = (
        op.scalar(length, "frame_length") if length else (window or pick(signal, -1, 0)).shape[-1]
    )
    slide = Windows((operator.index(period),), (op.scalar(step, "frame_step"),), (1,))
    frames = slide(ops.move_axis(signal, -1, 0))
    if window is not None:
        frames *= ops.cast(window, FLOAT64)
    count = period // 2 + 1 if op["onesided"] else period
    return ops.cast(_transform(ops.move_axis(frames, 0, -1), period, count, False), x.dtype)


@rule("MelWeightMatrix")
def mel_weights(op: Call, bands: Node, length: Node, rate: Node, *edges: Node) -> Node:
    """Triangles between whole bins, which are evenly spaced in mels."""
    count, period = op.scalar(bands, "num_mel_bins"), op.scalar(length, "dft_length")
    low, high = (ops.unary("log1p", ops.cast(edge, FLOAT64) / 700) for edge in edges)
    mels = low + ops.cast(ops.iota([count + 2], 0), FLOAT64) * ((high - low) / (count + 2))
    hertz = 700 * ops.unary("expm1", mels)
    corners = ops.unary("floor", (period + 1) * hertz / ops.cast(rate, FLOAT64))
    left, top, right = (ops.slice_axis(corners, 0, i, i + count) for i in range(3))
    bins = ops.cast(ops.iota([period // 2 + 1, count], 0), FLOAT64)
    slope = ops.select(
        ops.compare("lt", bins, top), (bins - left) / (top - left), (right - bins) / (right - top)
    )
    weights = ops.select(ops.compare("eq", bins, top), 1, ops.binary("max", slope, 0))
    return ops.cast(weights, dtype_of(op["output_datatype"]))
