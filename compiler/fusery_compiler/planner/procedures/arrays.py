"""Arrays in a procedure. Each is a way to write the statements that give one element.

So views and elementwise work cost nothing until a loop reads them. One that is a view of a memory
also has a `Place`, through which it can be written.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from fusery.graph.spec import INT64, DType
from fusery_compiler.ir.linear import ONE, ZERO, Linear, Register, Scalar, registers_in, scalar_of
from fusery_compiler.ir.procedures import Memory, Write
from fusery_compiler.planner.procedures.code import Access, Code, Index, TooHeavyError
from fusery_compiler.planner.procedures.scalars import binary

_MOST_BYTES = 2**32  # of a temporary


@dataclass(frozen=True)
class Place:
    memory: Memory
    frame: Index  # the shape in which the memory is seen, without axes of size 1
    subscripts: Index  # into the frame, in terms of the view's `axes`
    is_writable: bool = field(compare=False)
    within: frozenset[Hashable] = field(default=frozenset(), compare=False)  # regions that hold it

    def at(self, index: Index) -> Index:
        values = {_axis(i): x for i, x in enumerate(index)}
        return tuple(x.at(values) for x in self.subscripts)


@dataclass(frozen=True, eq=False)
class Array:
    shape: Index
    dtype: DType
    element: Callable[[Index], Scalar]
    memories: frozenset[Memory] = frozenset()  # those that it reads
    cost: int = 0  # of an element, beyond plain reads
    has_checks: bool = False  # so that no element may be skipped
    place: Place | None = None

    @property
    def region(self) -> Hashable:
        return self.place, self.shape

    @property
    def is_single(self) -> bool:
        return not longer(self.shape)

    @property
    def is_writable(self) -> bool:
        return bool(self.place and self.place.is_writable)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a memory, in row-major order."""
        return bool(self.place and self.place == _dense(self.place.memory, self.shape, False))

    def read_only(self) -> "Array":
        return replace(self, place=self.place and replace(self.place, is_writable=False))


@cache
def _axis(number: int) -> Register:
    return Register(-1 - number, INT64)


def axes(shape: Index) -> Index:
    """Stand-ins for an index into this shape."""
    return tuple(ZERO if size == ONE else Linear.of(_axis(i)) for i, size in enumerate(shape))


def longer(shape: Index) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != ONE]


def at(code: Code, x: Array, index: Index) -> Scalar:
    return code.once((x, index), lambda: x.element(index))


def only(code: Code, x: Array) -> Scalar:
    return at(code, x, (ZERO,) * len(x.shape))


def splat(value: Scalar, shape: Index = ()) -> Array:
    return Array(shape, value.dtype, lambda index: value)


def derived(
    shape: Index, dtype: DType, element: Callable[[Index], Scalar], of: Sequence[Array], cost: int
) -> Array:
    memories = frozenset[Memory]().union(*(x.memories for x in of))
    cost += sum(x.cost for x in dict.fromkeys(of))
    return Array(shape, dtype, element, memories, cost, any(x.has_checks for x in of))


def viewed(code: Code, x: Array, shape: Index, change: Callable[[Index], Index]) -> Array:
    """`change` gives the index into x, as sums, for one into the view."""
    view = derived(shape, x.dtype, lambda index: at(code, x, change(index)), [x], 0)
    if x.place is None:
        return view
    subscripts, within = x.place.at(change(axes(shape))), x.place.within | {x.region}
    return replace(view, place=replace(x.place, subscripts=subscripts, within=within))


def placed(code: Code, place: Place, shape: Index) -> Array:
    """What the place holds from now on. An element is read outside the loops that do not change
    its index, if that is in range there."""
    since = code.depth

    def element(index: Index) -> Scalar:
        subscripts = place.at(index)
        address = _address(code, place, subscripts)
        depth = max([since, *(code.depths[x] for x in registers_in([address, *subscripts]))])
        while depth < code.depth and not (
            code.scopes[depth + 1].repeats
            and code.scopes[depth].facts.proves_within(subscripts, place.frame)
        ):
            depth += 1
        read = code.read(place.memory, address, element, depth)
        code.accesses.append(Access(place.memory, place.frame, subscripts, code.facts, read))
        return scalar_of(read.result)

    return Array(shape, place.memory.dtype, element, frozenset([place.memory]), place=place)


def renewed(code: Code, x: Array) -> Array:
    """A view, once its place has been written."""
    assert x.place
    return placed(code, x.place, x.shape)


def whole(code: Code, memory: Memory, shape: Index, is_writable: bool) -> Array:
    return placed(code, _dense(memory, shape, is_writable), shape)


def blank(code: Code, dtype: DType, shape: Index) -> Array:
    size = capacity(code, shape)
    if size * dtype.itemsize > _MOST_BYTES:
        raise TooHeavyError
    return whole(code, code.memory(dtype, size), shape, is_writable=True)


def capacity(code: Code, shape: Index) -> int:
    return math.prod(max(code.facts.bounds(size)[1], 0) for size in shape)


def put(code: Code, target: Array, index: Index, value: Scalar) -> None:
    place = target.place
    assert place and place.is_writable
    subscripts = place.at(index)
    code.add(write := Write(place.memory, _address(code, place, subscripts), value))
    code.accesses.append(Access(place.memory, place.frame, subscripts, code.facts, write))


def memory_order(x: Array) -> list[int]:
    """Its axes, from the outermost in its memory to the innermost."""
    subscripts = x.place.subscripts if x.place else ()

    def rank(axis: int) -> int:
        return max((i for i, each in enumerate(subscripts) if each.factor(_axis(axis))), default=-1)

    return sorted(range(len(x.shape)), key=rank)


def _dense(memory: Memory, shape: Index, is_writable: bool) -> Place:
    kept, index = longer(shape), axes(shape)
    return Place(memory, tuple(shape[i] for i in kept), tuple(index[i] for i in kept), is_writable)


def _address(code: Code, place: Place, subscripts: Index) -> Linear:
    address = ZERO
    for size, subscript in zip(place.frame, subscripts):
        address = binary(code, "mul", address, size) + subscript
    return address
