"""How tensors lie in memory, so that they cross with no copy, whatever their strides."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from fusery.graph import Node, ops, topological
from fusery.graph import primitives as p
from fusery.graph.spec import Array, Shape

# An array over this is a view of any address. `Tensor.numpy` is slower, and forbids all later
# resizing of the tensor.
FIRST_ADDRESS = 64
MEMORY = memoryview((ctypes.c_char * (sys.maxsize - FIRST_ADDRESS)).from_address(FIRST_ADDRESS))


@dataclass(frozen=True)
class Layout:
    """The axes along which a tensor varies, outermost first. Along the others it is repeated.

    A dense tensor crosses as an array with those axes. One with gaps or overlaps has `strides`, and
    crosses as all the memory from its first element to its last.
    """

    order: Shape
    strides: Shape | None = None

    @staticmethod
    def of(tensor: torch.Tensor, example: torch.Tensor) -> "Layout":
        """An axis that is open in the example counts even where its size is 1."""
        sizes, strides = tensor.shape, tensor.stride()
        axes = [axis for axis, size in enumerate(example.shape) if not _is_one(size)]
        if not tensor.numel():
            return Layout(tuple(axes))
        varying = [axis for axis in axes if strides[axis] or sizes[axis] == 1]
        order = tuple(sorted(varying, key=lambda axis: -strides[axis]))
        if is_dense([sizes[axis] for axis in order], [strides[axis] for axis in order]):
            return Layout(order)
        return Layout(order, tuple(strides[axis] for axis in order))

    def is_whole(self, shape: Shape) -> bool:
        """Whether the array holds each element of the tensor once, and nothing else."""
        unmet = (size for axis, size in enumerate(shape) if axis not in self.order)
        return self.strides is None and all(map(_is_one, unmet))

    def array_shape(self, shape: Sequence[int]) -> Shape:
        sizes = tuple(shape[axis] for axis in self.order)
        if self.strides is None:
            return sizes
        return (1 + sum((size - 1) * step for size, step in zip(sizes, self.strides)),)

    def viewed(self, array: Node, shape: Shape) -> Node:
        """The tensor, from its array."""
        if self.strides is not None:
            for axis, step in zip(self.order, self.strides):
                left = array.shape[-1] - (shape[axis] - 1) * step
                array = p.Windows((left,), (step,), (1,))(array)
            array = ops.reshape(array, array.shape[:-1])
        array = ops.untranspose(array, self.order)
        kept = [size if axis in self.order else 1 for axis, size in enumerate(shape)]
        return ops.broadcast_to(ops.reshape(array, kept), shape)

    def stored(self, x: Node) -> Node:
        """The array of a tensor that `is_whole`."""
        rest = [axis for axis in range(x.ndim) if axis not in self.order]
        return ops.reshape(ops.transpose(x, [*rest, *self.order]), self.array_shape(x.shape))


def _is_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size == 1


def is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether they are those of a row-major array."""
    return all(n == 1 or strides[i] == math.prod(sizes[i + 1 :]) for i, n in enumerate(sizes))


def is_fixed(example: torch.Tensor) -> bool:
    return all(isinstance(n, int) for n in (*example.shape, *example.stride()))


def order_of(example: torch.Tensor) -> Shape:
    """All its axes, outermost first."""
    sizes, strides = ([*map(optimization_hint, x)] for x in (example.shape, example.stride()))
    return tuple(sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def in_order(tensor: torch.Tensor, order: Shape) -> torch.Tensor:
    """The tensor, or a copy, that lies densely with its axes in that order."""
    return tensor.permute(order).contiguous().permute(ops.inverse_permutation(order))


def sparse_strides(example: Any) -> Shape | None:
    """Those of a tensor of a fixed shape that has gaps, as `slice_scatter` may keep them."""
    has_gaps = isinstance(example, torch.Tensor) and is_fixed(example)
    return example.stride() if has_gaps and Layout.of(example, example).strides else None


def with_strides(tensor: torch.Tensor, strides: Shape) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def natural_orders(results: Sequence[Node]) -> dict[Node, Shape]:
    """The order in which the compiler has the axes of some nodes: convolutions run with channels
    last, and so does all that follows them and keeps their first two axes."""
    found: dict[Node, Shape] = {}
    for node in topological(results):
        follows = any(x in found and x.shape[:2] == node.shape[:2] for x in node.operands)
        keeps = node.ndim > 2 and not isinstance(node.op, p.Transpose | p.MatMul | p.Gather)
        if isinstance(node.op, p.Conv) or (follows and keeps):
            found[node] = (0, *range(2, node.ndim), 1)
    return found


def converter(example: Any, order: Shape) -> Callable[[Array], Any]:
    """From an array with its axes in that order, to a tensor or a number like the example."""
    if not isinstance(example, torch.Tensor):
        return np.ndarray.item
    convert = _from_bfloat16 if example.dtype == torch.bfloat16 else torch.from_numpy
    back = ops.inverse_permutation(order)
    return convert if list(order) == sorted(order) else lambda x: convert(x.transpose(back))


def _from_bfloat16(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
