"""How NumPy would lay an array out in memory, which decides between a view and a copy.

Strides are in elements, and None where they cannot be known. They never shape the compiled code.
An open size may be 1, which makes a view of what would else be a copy, so there none is known.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusery.graph.spec import Array, Shape
from fusery.sizes import is_open, largest


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_of(array: Array) -> Shape | None:
    if array.flags.c_contiguous:
        return dense_strides(array.shape)
    if any(stride % array.itemsize for stride in array.strides):
        return None
    return tuple(stride // array.itemsize for stride in array.strides)


def order_of(order: Any, default: str) -> str:
    letter = default if order is None else order.upper() if isinstance(order, str) else order
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order is 'C', 'F', 'A' or 'K', not {order!r}")
    return str(letter)


def _length(stride: int) -> int:
    return max(largest(stride), largest(-stride))


class Layout(NamedTuple):
    shape: Shape
    strides: Shape | None

    @property
    def is_open(self) -> bool:
        return any(map(is_open, (*self.shape, *(self.strides or ()))))

    @property
    def is_line(self) -> bool:
        """Whether every order of its axes gives the same order of elements."""
        return sum(largest(size) > 1 for size in self.shape) < 2 or 0 in self.shape

    @property
    def _long_axes(self) -> list[tuple[int, int]]:
        """The size and stride of each axis whose stride matters."""
        return [pair for pair in zip(self.shape, self.strides or ()) if pair[0] != 1]

    @property
    def repeats(self) -> bool:
        """Whether it is a broadcast."""
        return any(stride == 0 for _, stride in self._long_axes)

    @property
    def keeps_axis_order(self) -> bool:
        """Whether a ufunc's result from this array is row-major."""
        steps = [_length(stride) for _, stride in self._long_axes if stride]
        return self.is_line or (self.strides is not None and steps == sorted(steps, reverse=True))

    def is_contiguous(self, order: str) -> bool | None:
        """Whether an array that is asked for in this order needs no copy."""
        if order == "K" or largest(math.prod(self.shape)) < 2:
            return True
        if self.strides is None:
            return None
        if order == "A":
            return self.is_contiguous("C") or self.is_contiguous("F")
        is_dense = self._long_axes == Layout(self.shape, self.of_copy(order))._long_axes
        return is_dense or (None if self.is_open else False)

    def axes(self, order: str) -> Sequence[int] | None:
        """The axes of a copy in this order, from the outermost to the innermost."""
        axes, strides = range(len(self.shape)), self.strides
        if order == "C" or (order != "F" and self.is_line):
            return axes
        if order == "F":
            return axes[::-1]
        if strides is None:
            return None
        if order == "A" and self.is_open:
            return axes if self.is_contiguous("C") else None
        if order == "A":
            return axes[::-1] if self.is_contiguous("F") else axes
        return sorted(axes, key=lambda axis: -_length(strides[axis]))

    def of_copy(self, order: str) -> Shape | None:
        """The strides of a copy in this order."""
        if (axes := self.axes(order)) is None:
            return None
        steps = dict(zip(axes, dense_strides(tuple(self.shape[axis] for axis in axes))))
        return tuple(steps[axis] for axis in range(len(self.shape)))

    def reshaped(self, new: Shape) -> Shape | None:
        """The strides that show the same elements in a new shape, or None if none are known to."""
        if self.is_open or any(map(is_open, new)):
            return dense_strides(new) if self.is_contiguous("C") else None
        if math.prod(new) < 2:
            return dense_strides(new)
        if self.strides is None:
            return None
        remaining, result = self._long_axes, []
        size, stride = 1, 1  # the evenly spaced run of elements that new axes are cut from
        for wanted in reversed(new):
            while size % wanted:
                outer_size, outer_stride = remaining.pop()
                if size == 1:
                    stride = outer_stride
                elif outer_stride != size * stride:
                    return None
                size *= outer_size
            result.append(stride)
            size, stride = size // wanted, stride * wanted
        return tuple(reversed(result))
