"""Convolutions."""

import math

from fusery.graph import Node, ops
from fusery.graph.primitives import Conv, Windows
from fusery.onnx.call import Call, rule, widened
from fusery.onnx.rules.shapes import along
from fusery.onnx.rules.window import Window, auto_pad


def _with_bias(y: Node, bias: Node | None) -> Node:
    return y if bias is None else y + along(bias, 1, y.ndim)


@rule("Conv")
def conv(op: Call, x: Node, w: Node, bias: Node | None = None) -> Node:
    window = Window.over(op, w.shape[2:], x.shape[2:])
    dense = (1,) * len(window.kernel)
    slide = Conv(window.strides, window.dilations, window.before, window.after, dense, op["group"])
    return _with_bias(slide(x, w), bias)


@rule("ConvTranspose")
def conv_transpose(op: Call, x: Node, w: Node, bias: Node | None = None) -> Node:
    """A convolution of the spread-out input with the flipped kernel."""
    channels, filters, *kernel = w.shape
    window, groups, mode = Window.of(op, kernel), op["group"], auto_pad(op)
    extra = op.get("output_padding") or [0] * len(kernel)
    wanted = op.get("output_shape", [])[-len(kernel) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], window.strides)]
    if wanted:
        terms = zip(x.shape[2:], window.strides, window.spans, extra, wanted, strict=True)
        totals = [(n - 1) * stride + span + more - goal for n, stride, span, more, goal in terms]
        window = window.sharing([max(total, 0) for total in totals], mode == "SAME_UPPER")
        extra = [more - min(total, 0) for more, total in zip(extra, totals)]
    before = tuple(span - 1 - a for span, a in zip(window.spans, window.before))
    after = tuple(span - 1 - b + more for span, b, more in zip(window.spans, window.after, extra))
    grouped = ops.reshape(w, (groups, channels // groups, filters, *kernel))
    swapped = ops.move_axis(grouped, 1, 2)
    joined = ops.reshape(swapped, (groups * filters, channels // groups, *kernel))
    slide = Conv((1,) * len(kernel), window.dilations, before, after, window.strides, groups)
    return _with_bias(slide(x, ops.flip(joined, range(2, w.ndim))), bias)


@rule("Col2Im")
@widened
def columns_to_image(op: Call, x: Node, image_shape: Node, block_shape: Node) -> Node:
    """Add each window back where it came from."""
    sizes = op.ints(image_shape, "image_shape")
    window = Window.of(op, op.ints(block_shape, "block_shape"))
    padded = [a + size + b for a, size, b in zip(window.before, sizes, window.after, strict=True)]
    area, block = math.prod(padded), math.prod(window.kernel)
    batch, channels, count = x.shape[0], x.shape[1] // block, x.shape[2]
    slide = Windows(window.kernel, window.strides, window.dilations)
    places = ops.reshape(slide(ops.reshape(ops.iota([area], 0), padded)), (count, block))
    patches = ops.transpose(ops.reshape(x, (batch, channels, block, count)), (3, 2, 0, 1))
    image = ops.scatter("add", ops.full((area, batch, channels), 0, x.dtype), patches, places)
    image = ops.reshape(ops.move_axis(image, 0, -1), (batch, channels, *padded))
    return ops.pad(image, [-a for a in window.before], [-b for b in window.after])
