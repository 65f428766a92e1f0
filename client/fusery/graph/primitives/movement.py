"""Primitives that move elements without changing them."""

import math

import numpy as np

from fusery.errors import ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.spec import Array, Shape, Spec
from fusery.sizes import Condition, is_open


def _check_region(x: Spec, starts: Shape, shape: Shape, steps: Shape) -> None:
    checks.lengths(f"a slice of {x}", x.ndim, starts=starts, sizes=shape, steps=steps)
    for axis, (extent, start, size, step) in enumerate(zip(x.shape, starts, shape, steps)):
        usable = step != 0 and not is_open(step)
        if not usable or any(each.never_holds for each in _fits(extent, start, size, step)):
            raise ShapeError(
                f"{size} elements from {start} in steps of {step} do not fit axis {axis} of {x}"
            )


def _fits(extent: int, start: int, size: int, step: int) -> list[Condition]:
    if size == 0:
        return []
    lowest, highest = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
    return [Condition(0, "<=", lowest), Condition(highest + 1, "<=", extent)]


def _region_fits(x: Spec, starts: Shape, shape: Shape, steps: Shape) -> list[Condition]:
    return [each for axis in zip(x.shape, starts, shape, steps) for each in _fits(*axis)]


def _region(starts: Shape, shape: Shape, steps: Shape) -> tuple[slice, ...]:
    stops = [start + size * step for start, size, step in zip(starts, shape, steps)]
    return tuple(
        slice(start, stop if stop >= 0 else None, step) if size else slice(0)
        for start, stop, size, step in zip(starts, stops, shape, steps)
    )


@primitive
class Reshape(Primitive):
    """The same elements in another shape. It also says that two open sizes are equal."""

    shape: Shape

    sized = ("shape",)

    def infer(self, x: Spec) -> Spec:
        result = Spec(self.shape, x.dtype)
        if Condition(result.size, "==", x.size).never_holds:
            raise ShapeError(
                f"cannot reshape {x} to {self.shape}: {x.size} elements against {result.size}"
            )
        return result

    def conditions(self, x: Spec) -> list[Condition]:
        changed = [(old, new) for old, new in zip(x.shape, self.shape) if old != new]
        one_axis = x.ndim == len(self.shape) and len(changed) == 1 and x.size != 0
        old, new = changed[0] if one_axis else (x.size, math.prod(self.shape))
        return [Condition(old, "==", new)]

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)


@primitive
class Transpose(Primitive):
    perm: Shape

    def infer(self, x: Spec) -> Spec:
        if sorted(self.perm) != list(range(x.ndim)):
            raise ShapeError(f"perm {self.perm} must name each axis of {x} once")
        return Spec([x.shape[i] for i in self.perm], x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)


@primitive
class Broadcast(Primitive):
    """Repeat the axes of size 1. The rank stays."""

    shape: Shape

    sized = ("shape",)

    def infer(self, x: Spec) -> Spec:
        if len(self.shape) != x.ndim or any(a not in (1, b) for a, b in zip(x.shape, self.shape)):
            raise ShapeError(f"cannot broadcast {x} to {self.shape}")
        return Spec(self.shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)


@primitive
class Slice(Primitive):
    """Along each axis, `shape` elements from `starts`, `steps` apart. Steps may be negative."""

    starts: Shape
    shape: Shape
    steps: Shape

    sized = ("starts", "shape")

    def infer(self, x: Spec) -> Spec:
        _check_region(x, self.starts, self.shape, self.steps)
        return Spec(self.shape, x.dtype)

    def conditions(self, x: Spec) -> list[Condition]:
        return _region_fits(x, self.starts, self.shape, self.steps)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x[_region(self.starts, self.shape, self.steps)])


@primitive
class SetSlice(Primitive):
    """A copy of x with one slice replaced by `patch`. Padding is this, over a broadcast value."""

    starts: Shape
    steps: Shape

    sized = ("starts",)

    def infer(self, x: Spec, patch: Spec) -> Spec:
        checks.same_dtype("setting a slice", x, patch)
        _check_region(x, self.starts, patch.shape, self.steps)
        return x

    def conditions(self, x: Spec, patch: Spec) -> list[Condition]:
        return _region_fits(x, self.starts, patch.shape, self.steps)

    def evaluate(self, x: Array, patch: Array) -> Array:
        result = x.copy()
        result[_region(self.starts, patch.shape, self.steps)] = patch
        return result


@primitive
class Concat(Primitive):
    axis: int

    def infer(self, first: Spec, *rest: Spec) -> Spec:
        checks.axis("concatenate", first, self.axis)
        checks.same_dtype("concatenate", first, *rest)
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for x in rest:
            others = x.shape[: self.axis], x.shape[self.axis + 1 :]
            if x.ndim != first.ndim or others != (before, after):
                raise ShapeError(f"cannot concatenate {first} and {x} along axis {self.axis}")
        total = sum(x.shape[self.axis] for x in (first, *rest))
        return Spec((*before, total, *after), first.dtype)

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)
