"""Give GPU kernels buffers of their own, and copy between those and the host's where needed.

A buffer crosses at most once in each direction, and what is fixed crosses only at load.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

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
    if not any(map(program.is_on_gpu, (*prepare, *run))):
        return prepare, run
    fixed = [(b, program.is_on_gpu(k)) for k in run for b in k.operands if program.holds_fixed(b)]
    copies = _Copies(program, resident={buffer for buffer, on_gpu in fixed if on_gpu})
    at_load = copies.schedule(prepare, fixed)
    results = [b for k in run for b in k.operands if b.space == "output"]
    # Inputs go first, so that the launches after them are one CUDA graph.
    inputs = [b for k in run if program.is_on_gpu(k) for b in k.operands if b.space == "input"]
    uploads = copies.moves((buffer, True) for buffer in inputs)
    per_call = [*uploads, *copies.schedule(run, [(buffer, False) for buffer in results])]
    kept = {buffer for buffer, on_gpu in fixed if not on_gpu}
    for buffer, _ in fixed:
        if buffer.space == "prepared" and buffer not in kept:
            buffer.space = "arena"  # the host's copy is needed only until it has crossed
    return at_load, per_call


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
        bounds = [(b, False) for each in self._program.checks for b in each.buffers]
        work: list[Work] = []
        for kernel in kernels:
            on_gpu = self._program.is_on_gpu(kernel)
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
