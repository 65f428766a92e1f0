"""Reading and writing at indices known only at run time.

Both primitives take one int64 array of one shape for each leading axis of x, as NumPy's
`x[i, j]` does. A negative index counts from the end, and one out of range is an error.
"""

import numpy as np

from fusery.errors import DTypeError, OutOfRangeError, ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.primitives.elementwise import BINARY
from fusery.graph.spec import INT64, Array, Spec, accumulator
from fusery.sizes import Condition, is_open, minimum


def _selected(x: Spec, indices: tuple[Spec, ...]) -> Spec:
    if not 1 <= len(indices) <= x.ndim:
        raise ShapeError(f"cannot index {x} with {len(indices)} index arrays")
    if any(index.dtype != INT64 for index in indices):
        raise DTypeError(f"indices must be int64, not {indices}", hint="cast them first")
    checks.same_shape("indexing", *indices)
    return Spec(indices[0].shape + x.shape[len(indices) :], x.dtype)


def _has_elements(x: Spec, indices: tuple[Spec, ...]) -> list[Condition]:
    """An index is clamped until it has been checked, and an empty axis has nowhere to clamp to."""
    wanted = minimum(indices[0].size, 1)
    return [Condition(wanted, "<=", size) for size in x.shape[: len(indices)] if is_open(size)]


def _check_bounds(x: Array, indices: tuple[Array, ...]) -> None:
    for size, index in zip(x.shape, indices):
        outside = index[(index < -size) | (index >= size)]
        if outside.size:
            raise OutOfRangeError(f"index {outside[0]} is out of range for an axis of size {size}")


@primitive
class Gather(Primitive):
    """`x[indices]`."""

    def infer(self, x: Spec, *indices: Spec) -> Spec:
        return _selected(x, indices)

    def conditions(self, x: Spec, *indices: Spec) -> list[Condition]:
        return _has_elements(x, indices)

    def evaluate(self, x: Array, *indices: Array) -> Array:
        _check_bounds(x, indices)
        return np.asarray(x[indices])


@primitive
class Scatter(Primitive):
    """A copy of x with `updates` combined into `x[indices]`, one by one in row-major order."""

    fn: str

    def infer(self, x: Spec, updates: Spec, *indices: Spec) -> Spec:
        checks.known(self.fn, ("set", "add", "mul", "max", "min"), "scatter")
        checks.same_dtype("scatter", x, updates)
        checks.same_shape("scatter", _selected(x, indices), updates)
        if self.fn != "set":
            checks.kinds(
                f"{self.fn} at indices", x, "iuf" if self.fn == "mul" else BINARY[self.fn].kinds
            )
        return x

    def conditions(self, x: Spec, updates: Spec, *indices: Spec) -> list[Condition]:
        return _has_elements(x, indices)

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        _check_bounds(x, indices)
        result = x.astype(accumulator(x.dtype))
        if self.fn == "set":
            result[indices] = updates
        else:
            BINARY[self.fn].numpy.at(result, indices, updates.astype(result.dtype))  # type: ignore[attr-defined]
        return result.astype(x.dtype)
