"""From what users pass as a size to a number or an open size, and what rules need of those."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusery import sizes
from fusery.array import lazy, recording
from fusery.array.tensor import Tensor
from fusery.graph import integers, ops
from fusery.graph.node import Node
from fusery.graph.spec import Shape


def measure(count: Node) -> int:
    """An integer node as a size: its number if that can be had, or else a dim."""
    if lazy.is_known(count):
        return int(lazy.concrete(count, "a size", "").item())
    return integers.dim_of(count)


def size_of(value: Any, bound: int = integers.DEFAULT_BOUND) -> int:
    if not isinstance(value, Tensor):
        return sizes.as_size(value)
    if not value.ndim and (size := integers.known_size(value.node)) is not None:
        return size
    if not depends_on_data(value):
        return operator.index(value)
    return (integers.dim_of if recording.is_exact() else integers.size_of)(value.node, bound)


def shape_of(value: Any) -> Shape:
    """A shape, given as one size or as several."""
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return tuple(map(size_of, value if several else [value]))


def slice_bound(value: Any, extent: int) -> int | None:
    """One end of a slice, which may lie anywhere if the trace is exact."""
    if isinstance(value, Tensor) and recording.is_exact() and depends_on_data(value):
        reach, (node,) = sizes.largest(extent) + 1, ops.as_indices(value.node)
        return integers.size_of(ops.binary("min", ops.binary("max", node, -reach), reach), reach)
    bound = max(sizes.largest(extent), integers.DEFAULT_BOUND)
    return None if value is None else size_of(value, bound)


def depends_on_data(number: Tensor) -> bool:
    if number.ndim or number.dtype.kind not in "iu":
        return False
    return integers.known_size(number.node) is None and not lazy.is_known(number.node)


def was_opened(*numbers: Tensor) -> bool:
    """Whether Python itself would compute with these, had jit not opened an axis."""
    return recording.is_speculative() and recording.shapes_decide(*(x.node for x in numbers))


def assume(holds: Any) -> None:
    """Leave a call in which this is false to a build for its own shapes."""
    ops.require(holds.node, 1, integers.dim_of(holds.node))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The plainest spelling of shapes that must be equal. If they cannot be, the first."""
    if len(set(shapes)) == 1 or len(set(map(len, shapes))) > 1:
        return shapes[0]
    found = [sizes.common(axis) for axis in zip(*shapes)]
    return tuple(first if size is None else size for first, size in zip(shapes[0], found))


def conformed(x: Tensor, shape: Shape) -> Tensor:
    """x in a shape that may equal its own at run time, which the program then checks."""
    return x if x.shape == shape or x.ndim != len(shape) else Tensor(ops.conform(x.node, shape))


def alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = common_shape([x.shape for x in tensors]) if tensors else ()
    return [conformed(x, shape) for x in tensors]


def at_least(count: int, x: Node, axes: Iterable[int]) -> Node:
    """x, in a program that checks the length of those of these axes that are open."""
    for axis in axes:
        if sizes.is_open(x.shape[axis]):
            x = ops.require(x, count, x.shape[axis])
    return x


def checked_view(x: Tensor, check: Callable[[Node], Node]) -> Tensor:
    """x, read through something that only states conditions on its open sizes."""
    if not x.node.spec.is_open:
        return x
    return x.viewed(check, lambda whole, part: ops.conform(part, whole.shape), x.storage.strides)
