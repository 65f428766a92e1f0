"""Kernels: loop nests over strided buffers, run block by block over one grid.

A *stage* is one loop nest. Its body is a scalar expression, made of the graph's own elementwise
primitives over loads whose addresses are affine in the loop indices, so reshapes, transposes,
broadcasts and slices cost nothing. A *kernel* is a few stages that share their leading axes and
never look outside their own index along them, so any block of that grid can be run alone.

Sizes, strides and offsets may be open. Buffers are dense at every size, with room for the bound.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, compress
from operator import mul
from typing import Literal, TypeAlias

from fusery.graph import Node, Primitive, Spec, topological
from fusery.graph.primitives import Binary, Elementwise, Unary
from fusery.graph.spec import INT64, DType, Shape
from fusery.placement import CPU
from fusery.sizes import (
    Dim,
    dims_in,
    is_open,
    largest,
    maximum,
    minimum,
    substitute,
)
from fusery_compiler.ir.estimates import (
    growth,
    volume,
)
from fusery_compiler.ir.layout import Layout
from fusery_compiler.ir.plan import Space

SMALL_WORK = 200_000  # what one thread does sooner than several could share it


@dataclass(eq=False)
class Buffer:
    size: int  # in elements
    dtype: DType
    space: Space = "arena"
    index: int = 0  # the slot of an input or output
    data: bytes = b""  # of a constant

    @property
    def nbytes(self) -> int:
        """At the most."""
        return largest(self.size) * self.dtype.itemsize


IOTA = Buffer(0, INT64, "constant")  # takes no memory: its element i is i


@dataclass(frozen=True)
class Access:
    """The element `offset + sum(index * stride)` of a buffer, for each index of a loop nest."""

    buffer: Buffer
    offset: int
    strides: Shape

    def along(self, axes: Iterable[int]) -> "Access":
        return Access(self.buffer, self.offset, tuple(map(self.strides.__getitem__, axes)))

    @property
    def dims(self) -> list[Dim]:
        return dims_in([self.offset, *self.strides, self.buffer.size])

    def moved(self, by: int) -> "Access":
        return Access(self.buffer, self.offset + by, self.strides)

    def footprint(self, sizes: Shape) -> int:
        """How many elements it typically visits, not counting broadcast repeats."""
        return volume(compress(sizes, self.strides))

    def covers(self, sizes: Shape) -> bool:
        """Whether it visits another element at each index."""
        return self.footprint(sizes) == volume(sizes)

    def extremes(self, sizes: Shape) -> tuple[int, int]:
        """The lowest and the highest address that it visits."""
        reach = [stride * (size - 1) for size, stride in zip(sizes, self.strides)]
        back, forth = sum(minimum(r, 0) for r in reach), sum(maximum(r, 0) for r in reach)
        return self.offset + back, self.offset + forth


@dataclass(frozen=True)
class Load(Primitive):
    """One element of a buffer. An operand, if there is one, is added to the address."""

    access: Access

    tag = "load"

    def infer(self, *shift: Spec) -> Spec:
        return Spec((), self.access.buffer.dtype)


def load(access: Access, *shift: Node) -> Node:
    return Node(Load(access), shift, _scalar(access.buffer.dtype))


@cache
def _scalar(dtype: DType) -> Spec:
    return Spec((), dtype)


def loads(bodies: Iterable[Node]) -> list[Access]:
    found = [node.op.access for node in topological(bodies) if isinstance(node.op, Load)]
    return list(dict.fromkeys(found))


def gathered(bodies: Iterable[Node]) -> set[Buffer]:
    """The buffers that are read at addresses known only at run time."""
    ops = [node.op for node in topological(bodies) if node.operands]
    return {op.access.buffer for op in ops if isinstance(op, Load)}


def readdress(body: Node, change: Callable[[Access], Access]) -> Node:
    new: dict[Node, Node] = {}
    for node in topological([body]):
        operands = [new[x] for x in node.operands]
        if isinstance(node.op, Load):
            new[node] = Node(Load(change(node.op.access)), tuple(operands), node.spec)
        else:
            new[node] = node.with_operands(operands)
    return new[body]


def structure_of(body: Node) -> Hashable:
    """Equal for two bodies that apply the same operations to the same loads."""
    numbers = {node: number for number, node in enumerate(topological([body]))}
    return tuple((node.op, *(numbers[x] for x in node.operands)) for node in numbers)


_QUICK = {"neg", "abs", "not", "add", "sub", "mul", "max", "min", "and", "or", "xor", "shl", "shr"}


def is_slow(op: Primitive) -> bool:
    """Whether it is an elementwise function that takes several instructions."""
    return isinstance(op, Unary | Binary) and op.fn not in _QUICK


def cost(bodies: Iterable[Node]) -> int:
    """Roughly, the vector instructions that computing these takes, plain loads aside."""
    nodes = topological(bodies)
    return sum(8 if isinstance(x.op, Load) and x.operands else cost_of(x.op) for x in nodes)


def cost_of(op: Primitive) -> int:
    if isinstance(op, Unary | Binary) and is_slow(op):
        return 4 if op.fn in ("div", "sqrt") else 12
    return int(isinstance(op, Elementwise))


def row_major(sizes: Sequence[int]) -> Shape:
    return tuple(accumulate(sizes[:0:-1], mul, initial=1))[::-1] if sizes else ()


def strides_in_order(sizes: Shape, order: Sequence[int]) -> Shape:
    """The strides of a dense buffer with these axes, outermost first. Other axes get 0."""
    strides = dict(zip(order, row_major([sizes[axis] for axis in order])))
    return tuple(strides.get(axis, 0) for axis in range(len(sizes)))


def extent(sizes: Sequence[int], axes: Iterable[int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def runs(sizes: Shape, accesses: Sequence[Access], axes: Iterable[int]) -> list[list[int]]:
    """Group `axes` into runs that every access walks as if they were one. Size 1 drops out."""
    found: list[list[int]] = []
    for axis in axes:
        if sizes[axis] == 1:
            continue
        if found and all(
            a.strides[found[-1][-1]] == a.strides[axis] * sizes[axis] for a in accesses
        ):
            found[-1].append(axis)
        else:
            found.append([axis])
    return found


TAKE_OVER = "take_over"  # the `fn` of a copy that is left out where both are the same memory
VALUES = "values"  # the `fn` of a sort that gives no indices
LONG_SORT = 2**16  # elements, from which such a sort makes use of runs that are sorted already

Kind: TypeAlias = Literal[
    "map", "reduce", "matmul", "scan", "sort", "scatter", "suppress", "attention"
]


@dataclass(frozen=True)
class Call(Primitive):
    """Of a procedure (ir/procedures.py). Its operands are loads of where those of that start."""

    text: str
    written: int  # how many of the operands it may write, which come first

    tag = "call"


@dataclass(frozen=True)
class Stage:
    """One loop nest. Its last `serial` axes depend on each other; the rest are parallel.

    map      target = body
    reduce   target = `fn` of body over the serial axes
    matmul   a sum of `a * b` whose columns are the axis along which the target's stride is 1
    scan     target = the running `fn` of body along the one serial axis
    sort     target = the indices that sort body, an int64, along the one serial axis;
             or with `VALUES`, body in that order, which is then a load of 32 or 64 bits
    scatter  target[shift] = `fn` of itself and body, in order of the serial axes
    suppress target = 1 for the rows that `Suppress` keeps of body, which lie along the serial axis
    attention  a softmax between two products, which `attention.py` describes
    procedure  a whole light loop, whose body is a `Call`

    A matmul with a `panel` reads b that many adjacent columns at a time. With a `layout`, b has
    been packed into such panels. One that `packs` makes them itself, from a strided b. Otherwise b
    is contiguous along its columns or else along the depth, and is read where it lies. One with
    `bits` is the product of ir/narrow.py, whose b has that many for each element.
    """

    kind: Kind | Literal["procedure"]
    sizes: Shape
    body: Node
    target: Access
    serial: int = 0
    fn: str = ""
    shift: Node | None = None
    panel: int = 0
    packs: bool = False
    layout: Layout | None = None
    bits: int = 0
    pieces: int = 0  # for fusion alone: if it is a matmul in a chain, the least that its grid holds
    device: str = CPU  # or a GPU target
    source: Node | None = field(default=None, compare=False)  # in the graph, for explanations

    @property
    def bodies(self) -> list[Node]:
        return [self.body] if self.shift is None else [self.body, self.shift]

    @property
    def written(self) -> list[Buffer]:
        """Only a procedure writes more than its target."""
        if isinstance(self.body.op, Call):
            return [access.buffer for access in loads(self.body.operands[: self.body.op.written])]
        return [self.target.buffer]

    @property
    def parallel_axes(self) -> range:
        return range(len(self.sizes) - self.serial)

    @property
    def serial_axes(self) -> range:
        return range(len(self.sizes) - self.serial, len(self.sizes))

    @cached_property
    def loads(self) -> list[Access]:
        return loads(self.bodies)

    @cached_property
    def reads(self) -> list[Access]:
        """The loads that touch memory."""
        return [access for access in self.loads if access.buffer is not IOTA]

    @cached_property
    def shifted(self) -> set[Buffer]:
        """The buffers that it addresses by values known only at run time."""
        found = gathered(self.bodies)
        return found if self.shift is None else found | {self.target.buffer}

    @cached_property
    def cost(self) -> int:
        return (1 if self.bits else cost(self.bodies)) + len(self.reads) + 1

    @property
    def step_work(self) -> int:
        """The time for one index, in units of one vector lane of one instruction."""
        if self.kind == "scatter" and not self.serial:  # a map, to a place that one index gives
            return self.cost
        if self.fn == VALUES:
            return 128
        if self.kind == "map" and not self.loads:  # a fill does nothing but wait for memory
            return 8
        return {"matmul": 1, "scan": 16, "scatter": 16, "sort": 512}.get(self.kind, self.cost)

    @property
    def work(self) -> int:
        if self.kind == "attention":  # its two products share no loop but that over the keys
            return volume(self.sizes[:-1]) // self.columns * (self.columns + self.sizes[-1])
        return volume(self.sizes) * self.step_work

    @cached_property
    def dims(self) -> list[Dim]:
        accesses = (self.target, *self.loads)
        return dims_in([*self.sizes, *(dim for access in accesses for dim in access.dims)])

    @property
    def factors(self) -> tuple[Access, Access]:
        """The a and b of a matmul."""
        if self.bits:
            return self.reads[0], self.reads[1]
        (a,), (b,) = (loads([operand]) for operand in self.body.operands)
        return a, b

    @property
    def column_axis(self) -> int | None:
        strides = self.target.strides
        return next((axis for axis in self.parallel_axes if strides[axis] == 1), None)

    @property
    def columns(self) -> int:
        return 1 if self.column_axis is None else self.sizes[self.column_axis]

    @property
    def depth(self) -> int:
        return extent(self.sizes, self.serial_axes)

    def reindexed(self, sizes: Sequence[int], change: Callable[[Access], Access]) -> "Stage":
        return replace(
            self,
            sizes=tuple(sizes),
            body=readdress(self.body, change),
            shift=self.shift and readdress(self.shift, change),
            target=change(self.target),
        )

    def regrouped(self, parallel: list[list[int]], serial: list[list[int]]) -> "Stage":
        """This stage with each of these runs of axes as one axis."""
        sizes = [math.prod(self.sizes[axis] for axis in run) for run in parallel + serial]
        inner = [run[-1] for run in parallel + serial]
        if inner == list(range(len(self.sizes))) and len(serial) == self.serial:
            return self
        return replace(self.reindexed(sizes, lambda a: a.along(inner)), serial=len(serial))

    def coalesced(self) -> "Stage":
        """This stage over as few axes as it can have, the parallel ones in the target's order."""
        accesses = [self.target, *self.loads]
        order = sorted(
            self.parallel_axes, key=lambda axis: growth(self.target.strides[axis]), reverse=True
        )
        parallel = runs(self.sizes, accesses, order)
        if self.panel:  # the columns are read by panels, so they merge with no other axis
            column = self.column_axis
            others = [axis for axis in order if axis != column]
            parallel = runs(self.sizes, accesses, others) + ([] if column is None else [[column]])
        return self.regrouped(parallel, runs(self.sizes, accesses, self.serial_axes))

    def split(self, axis: int, inner: int) -> "Stage":
        """This stage with `axis` cut into whole chunks of `inner`. A remainder is left out."""
        sizes = (*self.sizes[:axis], self.sizes[axis] // inner, inner, *self.sizes[axis + 1 :])

        def change(access: Access) -> Access:
            strides = access.strides
            return replace(
                access, strides=(*strides[:axis], strides[axis] * inner, *strides[axis:])
            )

        return replace(
            self.reindexed(sizes, change), serial=self.serial + (axis in self.serial_axes)
        )

    def narrowed(self, axis: int, start: int, size: int) -> "Stage":
        sizes = (*self.sizes[:axis], size, *self.sizes[axis + 1 :])
        return self.reindexed(sizes, lambda access: access.moved(start * access.strides[axis]))


def procedure_stage(text: str, operands: list[Access], written: int, source: Node | None) -> Stage:
    call = Node(Call(text, written), tuple(map(load, operands)), Spec((), INT64))
    return Stage("procedure", (), call, operands[0], source=source)


@dataclass(frozen=True)
class Kernel:
    """Stages whose leading axes are all the `grid`. Only these stages touch the `locals`.

    `dims` says where to find the value of each that they use.
    """

    grid: Shape
    stages: tuple[Stage, ...]
    locals: frozenset[Buffer] = frozenset()
    dims: Mapping[Dim, Access] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return self.stages[0].device

    @property
    def takes_over(self) -> bool:
        return self.stages[0].fn == TAKE_OVER

    @cached_property
    def call(self) -> tuple[str, list[Access]] | None:
        """If it is a procedure: that one's text, and where each operand starts."""
        body = self.stages[0].body
        if not isinstance(body.op, Call):
            return None
        return body.op.text, [access for x in body.operands for access in loads([x])]

    @cached_property
    def buffers(self) -> list[Buffer]:
        accesses = [access for stage in self.stages for access in (*stage.reads, stage.target)]
        return list(dict.fromkeys(access.buffer for access in (*accesses, *self.dims.values())))

    @cached_property
    def operands(self) -> list[Buffer]:
        if self.call:
            return [access.buffer for access in self.call[1]]
        return [buffer for buffer in self.buffers if buffer not in self.locals]

    @cached_property
    def written(self) -> set[Buffer]:
        return {buffer for stage in self.stages for buffer in stage.written}

    @property
    def work(self) -> int:
        return sum(stage.work for stage in self.stages)

    def bytes_per_point(self, local: Buffer) -> int:
        """The most of a local that one point of the grid needs."""
        return largest(local.size // math.prod(self.grid)) * local.dtype.itemsize

    def at(self, values: Mapping[Dim, int]) -> "Kernel":
        """With numbers, or other dims, in place of its own. Its operands keep their order."""
        kernel = self.resized(lambda size: substitute(size, values))
        new = {values.get(dim, dim): place for dim, place in self.dims.items()}
        return replace(kernel, dims={dim: at for dim, at in new.items() if isinstance(dim, Dim)})

    def resized(self, resize: Callable[[int], int]) -> "Kernel":
        """With something else in place of each size, stride and offset that is open."""

        def changed(size: int) -> int:
            return resize(size) if is_open(size) else size

        buffers = {b: replace(b, size=resize(b.size)) for b in self.buffers if is_open(b.size)}

        def change(access: Access) -> Access:
            buffer = buffers.get(access.buffer, access.buffer)
            return Access(buffer, changed(access.offset), tuple(map(changed, access.strides)))

        stages = []
        for stage in self.stages:
            layout = stage.layout and replace(stage.layout, depth=changed(stage.layout.depth))
            stages.append(
                replace(stage.reindexed([*map(changed, stage.sizes)], change), layout=layout)
            )
        private = frozenset(buffers.get(b, b) for b in self.locals)
        return Kernel(tuple(map(changed, self.grid)), tuple(stages), private, self.dims)
