"""The gradient of a Fourier transform is the transform that goes the other way."""

from dataclasses import replace

from fusery.graph import Node, ops
from fusery.graph.primitives import Fourier
from fusery_compiler.autodiff.rules import Cotangents, gradient_of

_OPPOSITES = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}


def _weighted(op: Fourier, half: Node, weight: float) -> Node:
    """In half a spectrum, most terms also stand for their mirror images."""
    k = ops.iota([n if axis == op.axis else 1 for axis, n in enumerate(half.shape)], op.axis)
    is_own_mirror = ops.compare("eq", k, 0) | ops.compare("eq", 2 * k, op.size)
    return half * ops.select(is_own_mirror, 1, ops.constant(weight, half.dtype))


@gradient_of(Fourier)
def fourier(op: Fourier, grad: Node, out: Node, x: Node) -> Cotangents:
    opposite = replace(op, fn=_OPPOSITES[op.fn])
    share = opposite(_weighted(op, grad, 0.5) if op.fn == "rfft" else grad)
    return (_weighted(op, share, 2) if op.fn == "irfft" else share,)
