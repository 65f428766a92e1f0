"""Primitives over sliding windows, on any number of trailing spatial axes."""

import math

import numpy as np

from fusery.documents import since
from fusery.errors import ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.primitives.reductions import Reduce, check_combiner, identity, widened
from fusery.graph.spec import Array, Shape, Spec
from fusery.sizes import Condition, maximum


def padded_shape(shape: Shape, before: Shape, after: Shape, spacing: Shape) -> Shape:
    """The shape once its trailing axes are spread out by `spacing` and padded."""
    lead = len(shape) - len(before)
    sizes = zip(shape[lead:], before, after, spacing)
    return (*shape[:lead], *(a + b + maximum((n - 1) * gap + 1, 0) for n, a, b, gap in sizes))


def _padded(x: Array, before: Shape, after: Shape, spacing: Shape, value: object) -> Array:
    none = (0,) * len(before)
    spread = np.full(padded_shape(x.shape, none, none, spacing), value, x.dtype)
    gaps = (1,) * (x.ndim - len(spacing)) + spacing
    spread[tuple(slice(None, None, gap) for gap in gaps)] = x
    lead = [(0, 0)] * (x.ndim - len(before))
    widths = [(max(a, 0), max(b, 0)) for a, b in zip(before, after)]
    grown = np.pad(spread, lead + widths, constant_values=np.asarray(value, x.dtype))
    return grown[(..., *(slice(max(-a, 0), min(b, 0) or None) for a, b in zip(before, after)))]


@primitive
class Windows(Primitive):
    """Every window of the trailing axes: [..., *sizes] becomes [..., *positions, *window]."""

    window: Shape
    strides: Shape
    dilations: Shape

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.window, self.dilations))

    def infer(self, x: Spec) -> Spec:
        rank = len(self.window)
        checks.lengths("a window", rank, strides=self.strides, dilations=self.dilations)
        checks.positive("a window", sizes=self.window, steps=self.strides + self.dilations)
        lead = x.ndim - rank
        if lead < 0 or any(each.never_holds for each in self.conditions(x)):
            raise ShapeError(f"a window that spans {self.spans} does not fit in {x}")
        sizes = zip(x.shape[lead:], self.spans, self.strides)
        positions = [(n - span) // stride + 1 for n, span, stride in sizes]
        return Spec((*x.shape[:lead], *positions, *self.window), x.dtype)

    def conditions(self, x: Spec) -> list[Condition]:
        return [Condition(span, "<=", n) for span, n in zip(self.spans[::-1], x.shape[::-1])]

    def evaluate(self, x: Array) -> Array:
        lead = x.ndim - len(self.window)
        steps = [a * b for a, b in zip(x.strides[lead:] * 2, self.strides + self.dilations)]
        shape = self.infer(Spec(x.shape, x.dtype)).shape
        bits = x.view(f"u{x.itemsize}")  # as_strided cannot describe bfloat16
        view = np.lib.stride_tricks.as_strided(bits, shape, (*x.strides[:lead], *steps))
        return view.copy().view(x.dtype)


@primitive
class Pool(Primitive):
    """Reduce every window of the trailing axes, padded with the reduction's identity."""

    fn: str
    window: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    sized = ("before", "after")

    @property
    def windows(self) -> Windows:
        return Windows(self.window, self.strides, self.dilations)

    def infer(self, x: Spec) -> Spec:
        checks.known(self.fn, ("add", "max", "min"), "pooling")
        check_combiner(self.fn, x)
        rank = len(self.window)
        checks.lengths("pooling", rank, pads_before=self.before, pads_after=self.after)
        if not 1 <= rank <= x.ndim:
            raise ShapeError(f"cannot pool {x} over {rank} axes")
        return Spec(self.windows.infer(self._padded(x)).shape[: x.ndim], x.dtype)

    def conditions(self, x: Spec) -> list[Condition]:
        return self.windows.conditions(self._padded(x))

    def _padded(self, x: Spec) -> Spec:
        return Spec(
            padded_shape(x.shape, self.before, self.after, (1,) * len(self.window)), x.dtype
        )

    def evaluate(self, x: Array) -> Array:
        rank = len(self.window)
        padded = _padded(x, self.before, self.after, (1,) * rank, identity(self.fn, x.dtype))
        axes = tuple(range(x.ndim, x.ndim + rank))
        return Reduce(self.fn, axes).evaluate(self.windows.evaluate(padded)).squeeze(axes)


@primitive
class Conv(Primitive):
    """Correlate x [batch, channels, *sizes] with w [filters, channels / groups, *window].

    First x is spread out with zeros, its elements `spacing` apart (which makes a transposed
    convolution), and then padded with zeros. Negative padding crops.
    """

    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    spacing: Shape
    groups: int = since(1, 1)

    sized = ("before", "after")

    def infer(self, x: Spec, w: Spec) -> Spec:
        checks.same_dtype("convolution", x, w)
        checks.kinds("convolution", x, "iufc")
        if x.ndim < 3 or w.ndim != x.ndim:
            raise ShapeError(
                f"cannot convolve {x} with {w}",
                hint="they must be [batch, channels, *sizes] and [filters, channels, *window]",
            )
        pads = {"pads_before": self.before, "pads_after": self.after}
        checks.lengths("convolution", x.ndim - 2, spacings=self.spacing, **pads)
        checks.positive("convolution", spacings=self.spacing, groups=(self.groups,))
        if x.shape[1] != w.shape[1] * self.groups or w.shape[0] % self.groups:
            raise ShapeError(
                f"cannot convolve {x} with {w} in {self.groups} group(s): the channels differ"
            )
        windows = Windows(w.shape[2:], self.strides, self.dilations).infer(self._padded(x))
        return Spec((x.shape[0], w.shape[0], *windows.shape[2 : x.ndim]), x.dtype)

    def conditions(self, x: Spec, w: Spec) -> list[Condition]:
        return Windows(w.shape[2:], self.strides, self.dilations).conditions(self._padded(x))

    def _padded(self, x: Spec) -> Spec:
        return Spec(padded_shape(x.shape, self.before, self.after, self.spacing), x.dtype)

    def evaluate(self, x: Array, w: Array) -> Array:
        padded = _padded(widened(x), self.before, self.after, self.spacing, 0)
        windows = Windows(w.shape[2:], self.strides, self.dilations).evaluate(padded)
        depth = math.prod(w.shape[1:])
        groups = zip(np.split(windows, self.groups, 1), np.split(widened(w), self.groups))
        # Not np.tensordot, for which a lone 0 times NaN is 0.
        rows = (len(x), *windows.shape[2 : x.ndim], depth)
        products = [
            np.moveaxis(a, 1, x.ndim - 1).reshape(rows) @ b.reshape(len(b), depth).T
            for a, b in groups
        ]
        result = np.concatenate(products, -1)
        return np.moveaxis(result, -1, 1).astype(x.dtype)
