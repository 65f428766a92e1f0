"""Arrays that are not stored anywhere, but known as an expression for each element."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fusery.graph import Node, Primitive, Spec
from fusery.graph.primitives import Broadcast, Cast, Constant, Slice, Transpose, Windows
from fusery.graph.spec import BFLOAT16, FLOAT16, FLOAT32, DType, Shape
from fusery.sizes import (
    is_open,
)
from fusery.sizes.effort import remembered
from fusery_compiler.ir.estimates import (
    divides,
    growth,
)
from fusery_compiler.ir.kernel import (
    IOTA,
    Access,
    Buffer,
    Load,
    load,
    loads,
    readdress,
    row_major,
    runs,
    structure_of,
)


class NotStridedError(Exception):
    """No strides can describe this. It cannot happen to an array stored in row-major order."""


@dataclass(frozen=True)
class Formula:
    """Walking `axes` in row-major order visits the elements of `shape` in row-major order.

    The two are independent, so a reshape changes the shape and nothing else.
    """

    shape: Shape
    axes: Shape
    body: Node

    @staticmethod
    def stored(buffer: Buffer, shape: Shape) -> "Formula":
        return Formula(shape, (math.prod(shape),), load(Access(buffer, 0, (1,)))).coalesced()

    @staticmethod
    def splat(constant: Constant, shape: Shape) -> "Formula":
        scalar = Constant(Spec((), constant.spec.dtype), constant.data)
        return Formula(shape, (math.prod(shape),), scalar()).coalesced()

    @property
    def dtype(self) -> DType:
        return self.body.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reads(self) -> list[Access]:
        return [access for access in loads([self.body]) if access.buffer is not IOTA]

    @property
    def access(self) -> Access | None:
        """Where it is, if it is just a view of a buffer."""
        op = self.body.op
        if isinstance(op, Load) and not self.body.operands and op.access.buffer is not IOTA:
            return op.access
        return None

    @property
    def is_open(self) -> bool:
        """Whether its values depend on an open size, and are not only repeated along one."""
        return any(
            access.dims or any(is_open(n) for n, stride in zip(self.axes, access.strides) if stride)
            for access in loads([self.body])
        )

    @property
    def is_row_major(self) -> bool:
        access = self.coalesced().access
        return access is not None and access.strides in ((), (1,))

    @property
    def whole_buffer(self) -> Buffer | None:
        """The buffer that it is all of, in row-major order, if there is one."""
        buffer = self.reads[0].buffer if self.is_row_major else None
        return buffer if buffer and buffer.size == self.size else None

    @property
    def before_widening(self) -> "Formula | None":
        """What it was cast from, if it is half floats as float32."""
        match self.body:
            case Node(Cast(dtype), [x]) if dtype == FLOAT32 and x.dtype in (FLOAT16, BFLOAT16):
                return replace(self, body=x)
        return None

    def is_contiguous(self, axis: int) -> bool:
        return all(access.strides[axis] in (0, 1) for access in self.reads)

    def reshaped(self, shape: Sequence[int]) -> "Formula":
        return Formula(tuple(shape), self.axes, self.body)

    def cast(self, dtype: DType) -> "Formula":
        return self if dtype == self.dtype else replace(self, body=Cast(dtype)(self.body))

    def reindexed(
        self, shape: Sequence[int], axes: Sequence[int], change: Callable[[Access], Access]
    ) -> "Formula":
        return Formula(tuple(shape), tuple(axes), readdress(self.body, change))

    def coalesced(self) -> "Formula":
        merged = runs(self.axes, loads([self.body]), range(len(self.axes)))
        if len(merged) == len(self.axes):
            return self
        sizes = [math.prod(self.axes[axis] for axis in run) for run in merged]
        return self.reindexed(self.shape, sizes, lambda a: a.along(run[-1] for run in merged))

    def refined(self, axes: Shape) -> "Formula":
        """This formula over finer axes."""
        if axes == self.axes:
            return self
        within = _places_within(self.axes, axes)
        return self.reindexed(
            self.shape,
            axes,
            lambda a: Access(a.buffer, a.offset, tuple([a.strides[i] * n for i, n in within])),
        )

    def by_dimension(self) -> tuple["Formula", list[list[int]]]:
        """This formula with no axis across two dimensions, and the axes of each dimension."""
        x = self.coalesced()
        x = x.refined(common_axes(x.axes, x.shape))
        return x, x.axes_within(x.shape)

    def axes_within(self, shape: Shape) -> list[list[int]]:
        """For each dimension of a shape that the axes refine, those that make it up."""
        return list(map(list, _axes_within(self.axes, tuple(shape))))

    def storage_order(self, axes: Iterable[int]) -> list[int]:
        """These axes from the outermost to the innermost, as the largest operand has them."""
        chosen = list(axes)
        largest = max(self.reads, key=lambda access: access.footprint(self.axes), default=None)
        if largest is None:
            return chosen
        known = [axis for axis in chosen if largest.strides[axis]]
        ordered = iter(sorted(known, key=lambda axis: growth(largest.strides[axis]), reverse=True))
        return [next(ordered) if axis in known else axis for axis in chosen]


@remembered
def _places_within(coarse: Shape, fine: Shape) -> tuple[tuple[int, int], ...]:
    """For each fine axis, the coarse one that it is part of, and its step along that."""
    old = list(enumerate(row_major(coarse)))
    return tuple(
        next((i, unit // u) for i, u in old if divides(u, unit)) for unit in row_major(fine)
    )


@remembered
def _axes_within(axes: Shape, shape: Shape) -> tuple[tuple[int, ...], ...]:
    units = list(enumerate(map(growth, row_major(axes))))
    bounds = [(growth(low), growth(low * n)) for low, n in zip(row_major(shape), shape)]
    return tuple(tuple(i for i, unit in units if low <= unit < high) for low, high in bounds)


@remembered
def common_axes(*options: Shape) -> Shape:
    """The coarsest axes that refine each of these ways to count the same elements."""
    products = {math.prod(sizes[i:]) for sizes in options for i in range(len(sizes))}
    cuts = sorted({1} | products, key=growth)
    if not all(
        divides(inner, outer) and growth(inner) != growth(outer) for inner, outer in pairwise(cuts)
    ):
        raise NotStridedError
    return tuple(outer // inner for inner, outer in pairwise(cuts))[::-1]


def aligned(operands: Sequence[Formula]) -> list[Formula]:
    """Formulas of one size over the same axes."""
    try:
        axes = common_axes(*[x.axes for x in operands])
    except NotStridedError:
        operands = [x.coalesced() for x in operands]
        axes = common_axes(*[x.axes for x in operands])
    return [x.refined(axes) for x in operands]


def are_equal(a: Formula, b: Formula) -> bool:
    """Whether they do the same with the same elements of the same buffers."""
    a, b = a.coalesced(), b.coalesced()
    return (a.axes, structure_of(a.body)) == (b.axes, structure_of(b.body))


def applied(op: Primitive, *operands: Formula) -> Formula:
    same = aligned(operands)
    return Formula(same[0].shape, same[0].axes, op(*[x.body for x in same]))


def viewed(op: Transpose | Broadcast | Slice | Windows, x: Formula, shape: Shape) -> Formula:
    x, dimensions = x.by_dimension()
    # Each new axis is (size, the old axis that it walks, in steps of).
    whole = [[(x.axes[axis], axis, 1) for axis in axes] for axes in dimensions]
    starts: dict[int, int] = {}

    def part(dimension: int, size: int, step: int) -> list[tuple[int, int, int]]:
        if len(dimensions[dimension]) > 1:
            raise NotStridedError
        return [(size, axis, step) for axis in dimensions[dimension]]

    match op:
        case Transpose(perm):
            parts = [whole[i] for i in perm]
        case Broadcast():
            parts = [old or [(size, 0, 0)] for old, size in zip(whole, shape)]
        case Slice():
            parts = list(whole)
            for i, (start, size, step) in enumerate(zip(op.starts, shape, op.steps)):
                if (start, size) != (0, x.shape[i]):
                    parts[i] = part(i, size, step) or [(size, 0, 0)]  # an open part of one element
                    starts |= dict.fromkeys(dimensions[i], start)
        case Windows():
            lead = len(x.shape) - len(op.window)
            sliding = zip([*range(lead, len(x.shape))] * 2, shape[lead:], op.strides + op.dilations)
            parts = whole[:lead] + [part(*each) for each in sliding]
    new = [axis for axes in parts for axis in axes]

    def change(access: Access) -> Access:
        offset = access.offset + sum(access.strides[axis] * at for axis, at in starts.items())
        strides = tuple(step and access.strides[axis] * step for _, axis, step in new)
        return Access(access.buffer, offset, strides)

    return x.reindexed(shape, [size for size, _, _ in new], change).coalesced()


def transposed(x: Formula, perm: Sequence[int]) -> Formula:
    return viewed(Transpose(tuple(perm)), x, tuple(x.shape[i] for i in perm))


def broadcast(x: Formula, shape: Shape) -> Formula:
    return viewed(Broadcast(shape), x, shape)


def sliced(x: Formula, starts: Sequence[int], shape: Sequence[int], steps: Shape = ()) -> Formula:
    op = Slice(tuple(starts), tuple(shape), steps or (1,) * len(shape))
    return viewed(op, x, op.shape)


def resized(x: Formula, shape: Shape) -> Formula:
    """x in a shape whose size is spelled otherwise, and is equal only at run time."""
    if len(shape) == len(x.shape) and sum(old != new for old, new in zip(x.shape, shape)) == 1:
        return sliced(x, [0] * len(shape), shape)
    return sliced(x.reshaped([x.size]), [0], [math.prod(shape)]).reshaped(shape)
