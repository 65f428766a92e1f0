"""Convolution and pooling of quantised images, arranged so that the images stay bytes."""

from collections.abc import Callable

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.primitives import Conv, Pool
from fusery.graph.spec import FLOAT32, INT32
from fusery.sizes import is_open
from fusery_compiler.ir import narrow
from fusery_compiler.planner.codes import Coded, Decoder


def with_whole_words(op: Conv, x: Node, w: Node, decoder: Decoder) -> tuple[Node, Node]:
    """Pixels that fill whole words are read in place. Those of three bytes would be copied once
    for each tap."""
    if op.groups > 1 or is_open(x.shape[1]) or not (_bytes(x, decoder) and _bytes(w, decoder)):
        return x, w
    after = [-x.shape[1] % narrow.group(8)] + [0] * (x.ndim - 2)
    x, w = (ops.pad(each, [0] * len(after), after) for each in (x, w))
    return x, w


def on_codes(pool: Callable[[Node], Node], op: Pool, x: Node, decoder: Decoder) -> Node | None:
    """The largest value of a window is that of its largest code, or smallest if the scale is
    negative. The lowest code stands for the padding, so no window may be all padding."""
    if op.fn != "max" or x.dtype != FLOAT32 or not (coded := _bytes(x, decoder)):
        return None
    sides = zip(op.window, op.dilations, op.before, op.after)
    if any(step > 1 or any(is_open(n) or n >= size for n in pads) for size, step, *pads in sides):
        return None
    zero = decoder.once(coded.zero) if coded.zero else ops.constant(0, INT32)
    scale = decoder.once(coded.scale) if coded.scale else ops.constant(1, FLOAT32)
    if any(size != 1 for part in (zero, scale) for size in part.shape[-len(op.window) :]):
        return None
    dtype = coded.codes.dtype
    flip = ops.select(ops.compare("lt", scale, 0), ops.constant(~np.zeros((), dtype)), 0)
    codes = ops.binary("xor", pool(ops.binary("xor", coded.codes, flip)), flip)
    return ops.cast(ops.cast(codes, INT32) - (zero + coded.offset), FLOAT32) * scale


def _bytes(x: Node, decoder: Decoder) -> Coded | None:
    coded = decoder.decode(x)
    return None if coded is None or coded.is_float else coded
