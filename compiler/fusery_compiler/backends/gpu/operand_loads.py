"""Brings a product's operands into shared memory, ahead of the core that multiplies them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusery.sizes import maximum
from fusery_compiler.backends import elementwise, linalg
from fusery_compiler.backends.gpu.cores import Core, Panel, TensorCore
from fusery_compiler.backends.gpu.factors import Factor
from fusery_compiler.backends.gpu.hardware import THREADS, steps
from fusery_compiler.backends.gpu.lanes import Point, aligned_lanes, emit_lanes
from fusery_compiler.backends.gpu.thread import Index, Thread
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Stage, readdress

MOST_LANES = 8
_TOKEN = "!nvgpu.device.async.token"


@dataclass(frozen=True)
class Axes:
    """Some axes of a stage, counted as one."""

    stage: Stage
    axes: Sequence[int]

    @property
    def size(self) -> int:
        return math.prod(self.stage.sizes[axis] for axis in self.axes)

    def digits(self, index: Index) -> dict[int, Index]:
        return dict(zip(self.axes, index.digits([self.stage.sizes[axis] for axis in self.axes])))

    def is_contiguous(self, access: Access) -> bool:
        return bool(self.axes) and access.strides[self.axes[-1]] == 1

    def lanes(self, accesses: Sequence[Access], most: int) -> int:
        if not self.is_contiguous(accesses[0]):
            return 1
        return aligned_lanes(accesses, self.axes[-1], self.stage.sizes[self.axes[-1]], most)


def point_at(thread: Thread, stage: Stage, indices: Mapping[int, Index]) -> Point:
    return Point(thread, [indices.get(axis, thread.zero) for axis in range(len(stage.sizes))])


@dataclass(frozen=True)
class Operand:
    """What a block reads of one factor: `length` along its side, and `step` of the depth at a time.

    Threads take it in pieces of `lanes` elements, with neighbours reading side by side.
    """

    thread: Thread
    factor: Factor
    batch: dict[int, Index]
    depth: Axes
    step: int
    side: Axes
    first: Index
    length: int

    @property
    def access(self) -> Access:
        return self.factor.reads[0]

    @property
    def is_deep(self) -> bool:
        """Whether the pieces lie along the depth."""
        if self.factor.is_packed:
            return True
        return self.depth.is_contiguous(self.access) or not self.side.is_contiguous(self.access)

    @property
    def lanes(self) -> int:
        if self.factor.is_packed:
            return self.depth.stage.sizes[-1]
        return (self.depth if self.is_deep else self.side).lanes(self.factor.reads, MOST_LANES)

    def lanes_of(self, access: Access) -> int:
        """How many elements a piece has there. It has one word, and one scale."""
        return (
            self.lanes if (self.depth if self.is_deep else self.side).is_contiguous(access) else 1
        )

    @property
    def piece_count(self) -> int:
        return self.length * self.step // self.lanes

    @contextmanager
    def pieces(self) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's pieces: a count of them, and where each starts on the side and in depth."""
        turns = steps(self.piece_count, THREADS)
        with self.thread.loop(turns, unroll=turns) as turn:
            piece = turn * THREADS + self.thread.id
            with self.thread.when(piece < self.piece_count if self.piece_count < THREADS else None):
                if self.is_deep:
                    along, down = (piece * self.lanes).digits([self.length, self.step])
                else:
                    down, along = (piece * self.lanes).digits([self.step, self.length])
                yield turn, along, down

    def source(
        self, access: Access, step: Index, along: Index, down: Index
    ) -> tuple[Index, Value | None]:
        """The address of a piece, and whether it exists. If not, it must be taken as zeros.

        Past the last row or column, any will do, since those sums are dropped.
        """
        on_side, in_depth = (1, self.lanes) if self.is_deep else (self.lanes, 1)
        along = (self.first + along).at_most(self.side.size - on_side)
        down, exists = step * self.step + down, None
        if self.depth.size % self.step:
            last = maximum(self.depth.size - in_depth, 0)
            down, exists = down.at_most(last), down < self.depth.size
        indices = self.batch | self.side.digits(along) | self.depth.digits(down)
        return point_at(self.thread, self.depth.stage, indices).address(access), exists


class _Held:
    """A thread's pieces of one step of an operand, in registers and as they are stored."""

    def __init__(self, x: Operand) -> None:
        self._x, self._turns = x, steps(x.piece_count, THREADS)
        self._registers = {
            access: x.thread.allocate(
                self._turns * x.lanes_of(access), x.thread.memory[access.buffer].element, "private"
            )
            for access in x.factor.reads
        }

    def fetch(self, step: Index) -> None:
        x, thread, emit = self._x, self._x.thread, self._x.thread.emit
        for access, registers in self._registers.items():
            dtype, lanes = access.buffer.dtype, x.lanes_of(access)
            zero = elementwise.to_storage(emit, elementwise.literal(emit, 0, dtype), dtype)
            with x.pieces() as (turn, along, down):
                address, exists = x.source(access, step, along, down)
                view = linalg.fill(emit, zero, registers.lanes(turn * lanes, lanes))
                with thread.when(exists):
                    linalg.copy(emit, thread.memory[access.buffer].lanes(address, lanes), view)

    def share(self, core: Core, panel: Panel) -> None:
        x = self._x
        stride = panel.depth_stride if x.is_deep else panel.side_stride
        with x.pieces() as (turn, along, down):
            shared = panel.memory.lanes(panel.address(along, down), x.lanes, stride)
            if x.factor.is_coded:
                self._decode(turn, shared)
            else:
                piece = self._registers[x.access].lanes(turn * x.lanes, x.lanes)
                linalg.elementwise(
                    x.thread.emit, [piece], shared, lambda raw, _: core.converted(raw, panel.dtype)
                )

    def _decode(self, turn: Index, out: Value) -> None:
        """Run the factor's formula as a map over [turn, lane] that reads the registers."""
        x, places = self._x, dict[Access, Access]()
        for access, registers in self._registers.items():
            lanes = x.lanes_of(access)
            buffer = Buffer(self._turns * lanes, access.buffer.dtype)
            x.thread.memory[buffer] = registers
            places[access] = Access(buffer, 0, (lanes, int(lanes > 1)))
        code = Access(IOTA, 0, (0, 1))  # its number in the word, since a piece is a whole word
        body = readdress(x.factor.value, lambda access: places.get(access, code))
        stage = Stage("map", (self._turns, x.lanes), body, code)
        emit_lanes(Point(x.thread, [turn, x.thread.zero]), stage, 1, x.lanes, out)


def load_through_registers(core: Core, a: Operand, b: Operand, count: int) -> None:
    """Each step is fetched into registers while the one before it is multiplied.

    Codes are decoded only as they are shared, so that nothing waits for a fetch before then.
    """
    thread = core.thread
    panels = [core.panel(x.length, x.factor.value.dtype, x.is_deep, ring=2) for x in (a, b)]
    held = [_Held(a), _Held(b)]

    def fetch(step: Index) -> None:
        for pieces in held:
            pieces.fetch(step)

    def share(step: Index) -> None:
        for pieces, ring in zip(held, panels):
            pieces.share(core, ring.turned(step % 2))

    fetch(thread.zero)
    with thread.loop(count) as step:
        share(step)  # over the step before last, which all had finished at the last barrier
        thread.barrier()
        with thread.when(step + 1 < count):
            fetch(step + 1)
        core.multiply(*(panel.turned(step % 2) for panel in panels))


def load_asynchronously(core: TensorCore, a: Operand, b: Operand, count: int) -> None:
    """`cp.async` fills a ring of panels, as many steps ahead as shared memory has room for."""
    thread, emit, ring = core.thread, core.thread.emit, core.ring
    panels = [core.panel(x.length, x.access.buffer.dtype, x.is_deep, ring) for x in (a, b)]

    def start(step: Index) -> Value:
        with thread.when(step < count):
            for x, panel in zip((a, b), panels):
                _start_copies(x, panel.turned(step % ring), step)
        return emit.value(f'"nvgpu.device_async_create_group"() : () -> {_TOKEN}', _TOKEN)

    groups = [start(thread.index(step)) for step in range(ring - 1)]
    with thread.loop(count) as step:
        emit.line(f"nvgpu.device_async_wait {groups[0]} {{numGroups = {ring - 2} : i32}}")
        thread.barrier()  # after which no warp still reads the panels that are filled next
        start(step + (ring - 1))
        core.multiply(*(panel.turned(step % ring) for panel in panels))


def _start_copies(x: Operand, panel: Panel, step: Index) -> None:
    thread, source, target = x.thread, x.thread.memory[x.access.buffer].memref, panel.memory.memref
    with x.pieces() as (_, along, down):
        address, exists = x.source(x.access, step, along, down)
        valid = thread.index(x.lanes).value
        valid = thread.select(exists, valid, thread.zero.value) if exists else valid
        places = f"{source}[{address.value}], {target}[{panel.address(along, down).value}]"
        what = f"{places}, {x.lanes}, {valid} : {source.type} to {target.type}"
        thread.emit.value(f"nvgpu.device_async_copy {what}", _TOKEN)
