"""Fourier transforms of any length, on floats and on pairs of floats."""

import operator

from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.primitives import Fourier


def transform(fn: str, x: Node, axis: int, size: int, scale: float = 1.0) -> Node:
    """`Fourier` of an operand that is first cut, or padded with zeros, to the length it takes."""
    size = operator.index(size)
    length = size // 2 + 1 if fn == "irfft" else size
    x = ops.slice_axis(x, axis, 0, length)
    after = [length - n if i == axis else 0 for i, n in enumerate(x.shape)]
    x = ops.pad(x, [0] * x.ndim, after)
    x = ops.conform(x, [length if i == axis else n for i, n in enumerate(x.shape)])
    return Fourier(fn, axis, size, scale)(x)
