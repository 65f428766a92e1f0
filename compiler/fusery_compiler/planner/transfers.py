"""Give GPU kernels buffers of their own, and copy between those and the host's where needed.

Within a block, a buffer crosses at most once in each direction. What is fixed crosses only at
load. Of one whose size is open, only the bytes in use cross, since a caller's array has no more.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeAlias

from fusery.sizes import is_open
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Kernel
from fusery_compiler.ir.plan import Space
from fusery_compiler.planner.blocks import Block
from fusery_compiler.planner.program import Program


@dataclass(frozen=True)
class Move:
    source: Buffer
    target: Buffer
    length: Buffer | None = None  # in bytes, if that is open

    @property
    def operands(self) -> list[Buffer]:
        return [self.source, self.target, *filter(None, [self.length])]

    @property
    def written(self) -> set[Buffer]:
        return {self.target}


Work: TypeAlias = Kernel | Move


def measure_crossings(program: Program) -> None:
    """Add stages that work out the length of each open buffer that both sides need."""
    sides: dict[Buffer, set[bool]] = defaultdict(set)
    for stage in program.stages if program.dims else ():
        for access in (*stage.reads, stage.target):
            sides[access.buffer].add(program.is_on_gpu(stage))
    for buffer, on_gpu in sides.items():
        on_host = False in on_gpu or buffer.space in ("input", "output")
        if is_open(buffer.size) and on_host and True in on_gpu:
            program.size(_length(buffer))


def _length(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def with_transfers(
    program: Program, prepare: Sequence[Kernel], blocks: Mapping[Block, Sequence[Kernel]]
) -> tuple[Sequence[Work], Mapping[Block, Sequence[Work]]]:
    run = [kernel for kernels in blocks.values() for kernel in kernels]
    if not any(map(program.is_on_gpu, (*prepare, *run))):
        return prepare, blocks
    fixed = [(b, program.is_on_gpu(k)) for k in run for b in k.operands if program.holds_fixed(b)]
    copies = _Copies(program, resident={buffer for buffer, on_gpu in fixed if on_gpu})
    at_load = copies.schedule(prepare, fixed)
    # Inputs go as soon as their sizes are checked, so that the launches are one CUDA graph.
    first, last = next(iter(blocks)), [*blocks][-1]
    sizes = list(takewhile(lambda k: _only_sizes(k) and not program.is_on_gpu(k), blocks[first]))
    inputs = [b for k in run if program.is_on_gpu(k) for b in k.operands if b.space == "input"]
    start = [*copies.schedule(sizes, []), *copies.moves((buffer, True) for buffer in inputs)]
    per_call = copies.schedule_blocks({**blocks, first: blocks[first][len(sizes) :]})
    per_call[first][:0] = start
    per_call[last] += copies.moves(
        (b, False) for k in run for b in k.operands if b.space == "output"
    )
    kept = {buffer for buffer, on_gpu in fixed if not on_gpu}
    for buffer, _ in fixed:
        if buffer.space == "prepared" and buffer not in kept:
            buffer.space = "arena"  # the host's copy is needed only until it has crossed
    return at_load, per_call


def _only_sizes(kernel: Kernel) -> bool:
    return bool(kernel.dims) and not any(stage.sizes or stage.reads for stage in kernel.stages)


class _Copies:
    """Each buffer's twin on the GPU, and which of the two hold its value so far."""

    def __init__(self, program: Program, resident: set[Buffer]) -> None:
        self._program, self._resident = program, resident
        # The inputs that are never a caller's array on the GPU.
        self._not_passed = program.weights | {place.buffer for place in program.dims.values()}
        self._twins: dict[Buffer, Buffer] = {}
        self._current: dict[Buffer, set[bool]] = defaultdict(set)  # True stands for the GPU

    def schedule(
        self, kernels: Sequence[Kernel], results: Iterable[tuple[Buffer, bool]]
    ) -> list[Work]:
        """The kernels with their transfers, ending with each result on the side that it names."""
        # The host checks indices. That makes it wait, so it does so as late as it may.
        bounds = [(b, False) for each in self._program.checks for b in each.buffers]
        required, work = self._program.required, list[Work]()
        for kernel in kernels:
            on_gpu = self._program.is_on_gpu(kernel)
            if not kernel.written.isdisjoint(self._program.donated):
                work += self.moves(bounds)
            work += self.moves((buffer, on_gpu) for buffer in kernel.operands)
            work.append(self._on_gpu(kernel) if on_gpu else kernel)
            self._current.update({buffer: {on_gpu} for buffer in kernel.written})
            work += self.moves((buffer, False) for buffer in kernel.operands if buffer in required)
        return work + self.moves([*bounds, *results])

    def schedule_blocks(self, blocks: Mapping[Block, Sequence[Kernel]]) -> dict[Block, list[Work]]:
        """Between blocks, what several of them write lies on one side alone, so that it does not
        matter how often a loop has run. Anything else is current where it is on every way there."""
        sides = self._sides(blocks)
        order, work = list(blocks), {}
        arrivals: dict[Block, list[dict[Buffer, set[bool]]]] = defaultdict(list)
        for number, (block, kernels) in enumerate(blocks.items()):
            if ways := arrivals.pop(block, None):
                common = {b: set.intersection(*(x.get(b, set()) for x in ways)) for b in ways[0]}
                self._current = defaultdict(set, common)
            work[block] = self.schedule(kernels, [])
            if (exit := block.exit) is None:
                continue
            wanted = [(buffer, False) for buffer in exit.operands if buffer not in exit.written]
            if exit.kind == "enter":  # what a loop only reads crosses once
                inside = (
                    k for x in order[number + 1 : order.index(exit.target)] for k in blocks[x]
                )
                wanted += [
                    (buffer, self._program.is_on_gpu(kernel))
                    for kernel in inside
                    for buffer in kernel.operands
                    if buffer not in sides
                ]
            work[block] += self.moves([*wanted, *sides.items()])
            self._current |= {b: {side} for b, side in sides.items() if self._current[b]}
            self._current |= {buffer: {False} for buffer in exit.written}
            for following in (exit.target, *([] if exit.kind == "always" else [order[number + 1]])):
                arrivals[following].append({b: set(x) for b, x in self._current.items() if x})
        return work

    def _sides(self, blocks: Mapping[Block, Sequence[Kernel]]) -> dict[Buffer, bool]:
        """For each buffer that several blocks write, whether a GPU uses it."""
        writers: dict[Buffer, set[Block]] = defaultdict(set)
        on_gpu: set[Buffer] = set()
        for block, kernels in blocks.items():
            for kernel in kernels:
                on_gpu.update(kernel.operands if self._program.is_on_gpu(kernel) else ())
                for buffer in filter(kernel.written.__contains__, kernel.operands):
                    writers[buffer].add(block)
        return {buffer: buffer in on_gpu for buffer, each in writers.items() if len(each) > 1}

    def moves(self, wanted: Iterable[tuple[Buffer, bool]]) -> list[Move]:
        moves = []
        for buffer, on_gpu in wanted:
            current = self._current[buffer]
            if buffer.space in ("input", "constant"):
                current.add(False)
            if current and on_gpu not in current:
                twin = self._twin(buffer)
                length = self._program.sizes[_length(buffer)] if is_open(buffer.size) else None
                moves.append(Move(buffer, twin, length) if on_gpu else Move(twin, buffer, length))
                current.add(on_gpu)
        return moves

    def _twin(self, buffer: Buffer) -> Buffer:
        if buffer not in self._twins:
            space: Space = "gpu_arena"
            if buffer in self._resident:
                space = "gpu_prepared"
            elif buffer.space == "output":
                space = "gpu_output"
            elif buffer.space == "input" and buffer not in self._not_passed:
                space = "gpu_input"
            self._twins[buffer] = Buffer(buffer.size, buffer.dtype, space, buffer.index)
        return self._twins[buffer]

    def _on_gpu(self, kernel: Kernel) -> Kernel:
        def change(access: Access) -> Access:
            stays = access.buffer is IOTA or access.buffer in kernel.locals
            return access if stays else replace(access, buffer=self._twin(access.buffer))

        stages = tuple(stage.reindexed(stage.sizes, change) for stage in kernel.stages)
        dims = {dim: change(place) for dim, place in kernel.dims.items()}
        return replace(kernel, stages=stages, dims=dims)
