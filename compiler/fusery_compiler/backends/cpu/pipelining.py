"""All the phases of a row program in one loop, each on a row of its own.

A softmax finds the peak of one row, while it sums the terms of the row before and scales those of
the row before that. So memory and arithmetic are both busy throughout, and no total is waited for.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

from fusery.graph import Node, topological
from fusery.graph.primitives import Binary, Constant, Elementwise, identity
from fusery.graph.spec import DType, accumulator
from fusery.sizes import maximum
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu import streaming
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.cpu.narrow import LINE_BYTES
from fusery_compiler.backends.cpu.phases import MOST_TERMS, Phase
from fusery_compiler.backends.cpu.prefetching import is_far
from fusery_compiler.backends.cpu.tiled.code import Code, Place
from fusery_compiler.backends.elementwise.control import (
    Variable,
    counting,
    lane,
    reduced,
    shuffled,
    some_lanes,
)
from fusery_compiler.backends.elementwise.number import Number, Scope
from fusery_compiler.backends.elementwise.vector_math import extremes
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Load, Stage

AHEAD = 4096  # bytes; the hardware does not prefetch from the next page


class Pipeline:
    """In each step later phases go first, so a local needs a row for each one that it outlives."""

    def __init__(
        self, module: KernelModule, blocking: Blocking, phases: Sequence[Phase], step: int
    ) -> None:
        self.module, self.blocking, self.phases, self.step = module, blocking, phases, step
        targets = [stage.target.buffer for stage in streaming.stages(blocking)]
        self.streamed = [b for b in targets if step * b.dtype.itemsize % LINE_BYTES == 0]
        self.code = Code(module.emit, module.machine, step)
        self.grid = module.kernel.grid
        self.length = next(stage.sizes[-1] for phase in phases for stage in phase.passes)
        self.first_use: dict[Buffer, int] = {}
        self.rows: dict[Buffer, int] = {}  # that each local has room for
        for number, phase in enumerate(phases):
            for stage in phase.stages:
                for buffer in (access.buffer for access in (*stage.reads, stage.target)):
                    self.rows[buffer] = number - self.first_use.setdefault(buffer, number)
        self.homes: dict[Buffer, Buffer] = {}
        for stage in (stage for phase in phases for stage in phase.stages):
            buffer, is_line = stage.target.buffer, len(stage.parallel_axes) > len(self.grid)
            if buffer in module.kernel.locals and (self.rows[buffer] or not is_line):
                size = max(self.rows[buffer], 1) * (self.length if is_line else 1)
                self.homes[buffer] = module.reserve(Buffer(size, buffer.dtype))

    def run(self, begin: Value, end: Value) -> None:
        """As large a share of the rows as this range is of the blocks."""
        code = self.code
        rows, blocks = math.prod(self.grid), maximum(math.prod(self.blocking.counts), 1)
        first, stop = (
            code.integer(x) * code.integer(rows) / code.integer(blocks) for x in (begin, end)
        )
        with code.when(first < stop), code.loop(first, stop + (len(self.phases) - 1)) as turn:
            turns = []
            for number in reversed(range(len(self.phases))):
                row = (turn - number).op("arith.maxsi", first).op("arith.minsi", stop - 1)
                turns.append((row == turn - number, _Turn(self, number, row)))
            self._along_rows(turns)

    def _along_rows(self, turns: Sequence[tuple[Number, "_Turn"]]) -> None:
        code, chunk = self.code, MOST_TERMS * self.step
        whole = self.length // self.step * self.step
        with code.loop(0, whole, chunk) as start:
            with code.loop(start, code.least(start + chunk, whole), self.step) as at:
                for is_due, each in turns:
                    with code.when(is_due):
                        each.advance(at, self.step)
            for _, each in turns if whole > chunk else ():
                each.end_chunk()
        for is_due, each in turns:
            with code.when(is_due):
                if whole < self.length:
                    each.advance(code.integer(whole), self.length - whole)
                each.finish()


class _Turn:
    """One phase on one row."""

    def __init__(self, pipeline: Pipeline, number: int, row: Number) -> None:
        self.pipeline, self.number, self.row = pipeline, number, row
        self.module, self.code, self.phase = pipeline.module, pipeline.code, pipeline.phases[number]
        self.index = [row]  # along each axis of the grid
        for size in map(self.code.integer, reversed(pipeline.grid[1:])):
            self.index[:1] = self.index[0] / size, self.index[0] % size
        self.reductions = [stage for stage in self.phase.passes if stage.kind == "reduce"]
        self.totals = {x.target.buffer: Variable(self._nothing(x)) for x in self.reductions}
        self.earlier: dict[Buffer, Variable] = {}  # the totals of whole chunks
        if pipeline.length > MOST_TERMS * pipeline.step:
            self.earlier = {x.target.buffer: Variable(self._nothing(x)) for x in self.reductions}
        self.steady: dict[Node, Number] = {}  # what is the same all along the row
        for node in topological(stage.body for stage in self.phase.passes):
            moves = isinstance(node.op, Load) and node.op.access.strides[-1]
            if not moves and all(x in self.steady for x in node.operands):
                self.steady[node] = self._scalar(node, self.steady)

    def advance(self, at: Number, lanes: int) -> None:
        code, values = Code(self.code.emit, self.code.machine, lanes), dict[Node, Number]()
        made: dict[Buffer, Number] = {}
        self._prefetch(at, lanes)
        for stage in self.phase.passes:
            for node in (x for x in topological([stage.body]) if x not in values):
                if node in self.steady:
                    values[node] = code.spread(self.steady[node])
                elif not isinstance(node.op, Load):
                    values[node] = _applied(node, [values[x] for x in node.operands])
                elif (access := node.op.access).buffer is IOTA:
                    values[node] = code.spread(self._start(access) + at) + counting(code.vectors)
                elif access.buffer in made:
                    values[node] = made[access.buffer]
                else:
                    values[node] = code.load(self._place(access) + at)
            buffer, x = stage.target.buffer, values[stage.body]
            if stage.kind == "reduce":
                self._accumulate(stage, x)
                continue
            made[buffer] = x
            if buffer in self.pipeline.streamed and lanes == self.pipeline.step:
                self._stream(stage.target, at, x)
            elif buffer in self.pipeline.homes or buffer not in self.module.kernel.locals:
                code.store(self._place(stage.target) + at, x)

    def _stream(self, target: Access, at: Number, x: Number) -> None:
        code, place = self.code, self._place(target) + at
        start = code.emit.convert("arith.index_cast", self._start(target).value, "index")
        with code.emit.region(f"scf.if {streaming.is_possible(self.module, target.buffer, start)}"):
            code.stream(place, x)
        with code.otherwise():
            code.store(place, x)

    def end_chunk(self) -> None:
        for stage in self.reductions:
            earlier, total = self.earlier[stage.target.buffer], self.totals[stage.target.buffer]
            earlier.set(_combined(stage, earlier.get(), total.get()))
            total.set(self._nothing(stage))

    def finish(self) -> None:
        for stage in self.phase.stages:
            values: dict[Node, Number] = {}
            if stage.kind == "reduce":
                self.code.store(self._place(stage.target), self._total(stage))
            elif stage in self.phase.scalars:
                for node in topological([stage.body]):
                    values[node] = self._scalar(node, values)
                self.code.store(self._place(stage.target), values[stage.body])

    def _scalar(self, node: Node, values: dict[Node, Number]) -> Number:
        match node.op:
            case Load(access) if access.buffer is IOTA:
                return self._start(access)
            case Load(access):
                return self.code.scalar(self._place(access))
            case Constant():
                value = elementwise.literal(self.code.emit, node.op.evaluate()[()], node.dtype)
                return Number(self.code.scalars, value, accumulator(node.dtype))
        return _applied(node, [values[x] for x in node.operands])

    def _start(self, access: Access) -> Number:
        terms = (x * self.code.integer(stride) for x, stride in zip(self.index, access.strides))
        return sum(terms, self.code.integer(access.offset))

    def _place(self, access: Access) -> Place:
        """Of the row's first element."""
        buffer, pointers = access.buffer, self.module.pointers
        if not (home := self.pipeline.homes.get(buffer)):
            return Place(self.code.emit, pointers[buffer], buffer.dtype) + self._start(access)
        rows = max(self.pipeline.rows[buffer], 1)
        start = self.row.op("arith.remui", rows) * (home.size // rows)
        return Place(self.code.emit, pointers[home], buffer.dtype) + start

    def _prefetch(self, at: Number, lanes: int) -> None:
        """In each large operand that this phase is the first to touch."""
        pipeline = self.pipeline
        accesses = (x for stage in self.phase.passes for x in (*stage.reads, stage.target))
        for access in dict.fromkeys(accesses):
            buffer, itemsize = access.buffer, access.buffer.dtype.itemsize
            if (
                pipeline.first_use[buffer] == self.number
                and buffer not in pipeline.streamed
                and is_far(pipeline.blocking, buffer)
                and access.strides[-2:] == (pipeline.length, 1)
            ):
                place = self._place(access) + at + AHEAD // itemsize
                for i in range(0, lanes, place.line):
                    (place + i).prefetch(is_near=True)

    def _register(self, dtype: DType) -> int:
        """The lanes of a total."""
        return min(self.module.machine.vector_bytes // dtype.itemsize, self.pipeline.step)

    def _nothing(self, stage: Stage, lanes: int | None = None) -> Number:
        dtype = stage.body.dtype
        return Scope(self.code.emit, lanes or self._register(dtype)).constant(
            identity(stage.fn, dtype).item(), dtype
        )

    def _accumulate(self, stage: Stage, x: Number) -> None:
        total = self.totals[stage.target.buffer]
        lanes, width = x.scope.lanes or 1, self._register(x.dtype)
        nothing = self._nothing(stage, lanes)
        parts = [
            shuffled(x, nothing, [min(i, lanes) for i in range(first, first + width)])
            for first in range(0, lanes, width)
        ]
        if _is_extreme(stage) and "neon" not in self.module.machine.features:
            total.set(extremes.of_several(total.get(), parts, stage.fn))
        else:
            total.set(_combined(stage, total.get(), reduce(partial(_combined, stage), parts)))

    def _total(self, stage: Stage) -> Number:
        x = self.totals[stage.target.buffer].get()
        if self.earlier:
            x = _combined(stage, self.earlier[stage.target.buffer].get(), x)
        if _is_extreme(stage):
            return reduced(x, f"{stage.fn}imumf")
        while half := (x.scope.lanes or 1) // 2:
            x = _combined(stage, some_lanes(x, range(half)), some_lanes(x, range(half, 2 * half)))
        return lane(x, 0)


def _is_extreme(stage: Stage) -> bool:
    return stage.fn in ("max", "min") and stage.body.spec.kind == "f"


def _combined(stage: Stage, a: Number, b: Number) -> Number:
    return _applied(Binary(stage.fn)(stage.body, stage.body), [a, b])


def _applied(node: Node, operands: Sequence[Number]) -> Number:
    assert isinstance(node.op, Elementwise)
    scope, dtypes = operands[0].scope, [x.dtype for x in node.operands]
    value = elementwise.apply(scope.emit, node.op, [x.value for x in operands], dtypes, scope.lanes)
    return Number(scope, value, accumulator(node.dtype))
