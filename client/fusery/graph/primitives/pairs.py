"""Between complex numbers and the floats that they are stored as."""

import numpy as np

from fusery.errors import ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.spec import COMPLEX_OF, FLOAT_OF, Array, Spec


@primitive
class Pairs(Primitive):
    """Complex numbers as floats, with a last axis for the real and the imaginary part; or back."""

    version = 4

    def infer(self, x: Spec) -> Spec:
        if x.kind == "c":
            return Spec((*x.shape, 2), FLOAT_OF[x.dtype])
        if x.shape[-1:] != (2,) or x.dtype not in COMPLEX_OF:
            raise ShapeError(f"complex numbers are pairs of float32 or float64, not {x}")
        return Spec(x.shape[:-1], COMPLEX_OF[x.dtype])

    def evaluate(self, x: Array) -> Array:
        if x.dtype.kind == "c":
            return np.stack([x.real, x.imag], -1)
        return np.ascontiguousarray(x).view(COMPLEX_OF[x.dtype])[..., 0]
