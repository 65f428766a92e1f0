"""Discrete Fourier transforms, which the planner turns into products."""

import numpy as np

from fusery.errors import GraphError, ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.primitives.pairs import Pairs
from fusery.graph.spec import FLOAT64, Array, Spec


@primitive
class Fourier(Primitive):
    """`scale` times NumPy's transform of that name, without its own scaling, along one axis.

    `size` is the length of the signal. Complex numbers are pairs of floats along a last axis, which
    the operand of `rfft` and the result of `irfft` lack. Their other side has `size // 2 + 1`.
    """

    fn: str
    axis: int
    size: int
    scale: float

    version = 4

    def infer(self, x: Spec) -> Spec:
        checks.known(self.fn, ("fft", "ifft", "rfft", "irfft"), "Fourier")
        checks.kinds(self.fn, x, "f")
        checks.positive(self.fn, size=(self.size,))
        if not np.isfinite(self.scale):
            raise GraphError(f"{self.fn} needs a finite scale, not {self.scale}")
        shape, half = list(x.shape if self.fn == "rfft" else x.shape[:-1]), self.size // 2 + 1
        checks.axis(self.fn, Spec(shape, x.dtype), self.axis)
        length = half if self.fn == "irfft" else self.size
        if shape[self.axis] != length or x.shape[len(shape) :] not in ((), (2,)):
            raise ShapeError(f"{x} is no operand for an {self.fn} of size {self.size}")
        shape[self.axis] = half if self.fn == "rfft" else self.size
        return Spec(shape if self.fn == "irfft" else (*shape, 2), x.dtype)

    def evaluate(self, x: Array) -> Array:
        wide = x.astype(FLOAT64) if self.fn == "rfft" else Pairs().evaluate(x.astype(FLOAT64))
        unscaled = "forward" if self.fn.startswith("i") else "backward"
        result = getattr(np.fft, self.fn)(wide, self.size, self.axis, unscaled)
        floats = result if self.fn == "irfft" else Pairs().evaluate(result)
        return np.asarray(floats * self.scale).astype(x.dtype)
