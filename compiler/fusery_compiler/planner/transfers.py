"""Give GPU kernels buffers of their own, and copy between those and the host's where needed.

A buffer crosses at most once in each direction, and what is fixed crosses only at load.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusery.placement import CPU
from fusery_compiler.backends.gpu.hardware import LOCAL_BYTES
from fusery_compiler.ir import memory
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Kernel
from fusery_compiler.ir.plan import Space
from fusery_compiler.planner.program import Program


@dataclass(frozen=True)
class Move:
    source: Buffer
    target: Buffer

    @property
    def operands(self) -> list[Buffer]:
        return [self.source, self.target]

    @property
    def written(self) -> set[Buffer]:
        return {self.target}


Work: TypeAlias = Kernel | Move


def with_transfers(
    program: Program, prepare: Sequence[Kernel], run: Sequence[Kernel]
) -> tuple[Sequence[Work], Sequence[Work]]:
    if all(kernel.device == CPU for kernel in (*prepare, *run)):
        return prepare, run
    prepare, run = ([with_fitting_locals(k) for k in kernels] for kernels in (prepare, run))
    fixed = [(b, k.device != CPU) for k in run for b in k.operands if _is_fixed(program, b)]
    copies = _Copies(program, resident={buffer for buffer, on_gpu in fixed if on_gpu})
    at_load = copies.schedule(prepare, fixed)
    results = [b for k in run for b in k.operands if b.space == "output"]
    # Inputs go first, so that the launches after them are one CUDA graph.
    inputs = [b for k in run if k.device != CPU for b in k.operands if b.space == "input"]
    uploads = copies.moves((buffer, True) for buffer in inputs)
    per_call = [*uploads, *copies.schedule(run, [(buffer, False) for buffer in results])]
    kept = {buffer for buffer, on_gpu in fixed if not on_gpu}
    for buffer, _ in fixed:
        if buffer.space == "prepared" and buffer not in kept:
            buffer.space = "arena"  # the host's copy is needed only until it has crossed
    return at_load, per_call


def _is_fixed(program: Program, buffer: Buffer) -> bool:
    return buffer.space in ("prepared", "constant") or buffer in program.weights


def with_fitting_locals(kernel: Kernel) -> Kernel:
    """Locals that a block's shared memory cannot hold become ordinary buffers."""
    if kernel.device == CPU:
        return kernel
    fitting, room = set(), LOCAL_BYTES
    for buffer in sorted(kernel.buffers, key=lambda buffer: buffer.nbytes):
        needed = memory.aligned(buffer.nbytes // math.prod(kernel.grid))
        if buffer in kernel.locals and needed <= room:
            fitting.add(buffer)
            room -= needed
    return replace(kernel, locals=frozenset(fitting))


class _Copies:
    """Each buffer's twin on the GPU, and which of the two hold its value so far."""

    def __init__(self, program: Program, resident: set[Buffer]) -> None:
        self._program, self._resident = program, resident
        self._twins: dict[Buffer, Buffer] = {}
        self._current: dict[Buffer, set[bool]] = defaultdict(set)  # True stands for the GPU

    def schedule(
        self, kernels: Sequence[Kernel], results: Iterable[tuple[Buffer, bool]]
    ) -> list[Work]:
        """The kernels with their transfers, ending with each result on the side that it names."""
        # The host checks indices. That makes it wait, so it does so as late as it may.
        bounds = [(b, False) for each in self._program.bounds for b in (each.lowest, each.highest)]
        work: list[Work] = []
        for kernel in kernels:
            on_gpu = kernel.device != CPU
            if not kernel.written.isdisjoint(self._program.donated):
                work += self.moves(bounds)
            work += self.moves((buffer, on_gpu) for buffer in kernel.operands)
            work.append(self._on_gpu(kernel) if on_gpu else kernel)
            self._current.update({buffer: {on_gpu} for buffer in kernel.written})
        return work + self.moves([*bounds, *results])

    def moves(self, wanted: Iterable[tuple[Buffer, bool]]) -> list[Move]:
        moves = []
        for buffer, on_gpu in wanted:
            current = self._current[buffer]
            if buffer.space in ("input", "constant"):
                current.add(False)
            if current and on_gpu not in current:
                twin = self._twin(buffer)
                moves.append(Move(buffer, twin) if on_gpu else Move(twin, buffer))
                current.add(on_gpu)
        return moves

    def _twin(self, buffer: Buffer) -> Buffer:
        if buffer not in self._twins:
            space: Space = "gpu_arena"
            if buffer in self._resident:
                space = "gpu_prepared"
            elif buffer.space == "output":
                space = "gpu_output"
            elif buffer.space == "input" and buffer not in self._program.weights:
                space = "gpu_input"
            self._twins[buffer] = Buffer(buffer.size, buffer.dtype, space, buffer.index)
        return self._twins[buffer]

    def _on_gpu(self, kernel: Kernel) -> Kernel:
        def change(access: Access) -> Access:
            stays = access.buffer is IOTA or access.buffer in kernel.locals
            return access if stays else replace(access, buffer=self._twin(access.buffer))

        stages = tuple(stage.reindexed(stage.sizes, change) for stage in kernel.stages)
        return replace(kernel, stages=stages)
