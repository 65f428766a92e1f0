"""Give every temporary buffer a place in one arena, and size a GPU's share of a plan."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fusery.sizes import largest
from fusery_compiler.ir.grids import Digit, Member, keeps_apart
from fusery_compiler.ir.kernel import Buffer, Kernel, Stage
from fusery_compiler.ir.plan import ALIGNMENT, Location, Plan, Step, locations_of

_NOT_STAGED = 2**64 - 1


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Arena:
    """Best-fit allocation over a range of bytes that grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order and never touching

    def allocate(self, nbytes: int) -> int:
        nbytes = aligned(nbytes)
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= nbytes]
        if fitting:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove(gap)
            if start + nbytes < end:
                bisect.insort(self._gaps, (start + nbytes, end))
            return start
        at_end = self._gaps and self._gaps[-1][1] == self.size
        start = self._gaps.pop()[0] if at_end else self.size
        self.size = start + nbytes
        return start

    def release(self, start: int, nbytes: int) -> None:
        end = start + aligned(nbytes)
        for gap in [gap for gap in self._gaps if gap[1] == start or gap[0] == end]:
            self._gaps.remove(gap)
            start, end = min(start, gap[0]), max(end, gap[1])
        bisect.insort(self._gaps, (start, end))


def lay_out(
    steps: Sequence[Iterable[Buffer]],
    nbytes: Mapping[Buffer, int],
    can_replace: Callable[[int, Buffer, Buffer], bool],
) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer in `nbytes`, and the arena's size.

    `steps` lists the buffers that each step touches. `can_replace(step, new, old)` says whether
    that step may write `new` over `old`, which it is the last to read.
    """
    used = [[buffer for buffer in step if buffer in nbytes] for step in steps]
    dying: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, step in {b: i for i, buffers in enumerate(used) for b in buffers}.items():
        dying[step].append(buffer)
    arena, offsets = Arena(), dict[Buffer, int]()
    for step, buffers in enumerate(used):
        replaceable = [old for old in dying[step] if old in offsets]
        for new in buffers:
            if new in offsets:
                continue
            same_size = (old for old in replaceable if nbytes[old] == nbytes[new])
            if old := next((old for old in same_size if can_replace(step, new, old)), None):
                offsets[new] = offsets[old]
                replaceable.remove(old)
                dying[step].remove(old)
            else:
                offsets[new] = arena.allocate(nbytes[new])
        for old in dying[step]:
            arena.release(offsets[old], nbytes[old])
    return offsets, arena.size


def stage_can_replace(stage: Stage, new: Buffer, old: Buffer) -> bool:
    """Whether a stage reads each element of `old` only just before it writes that of `new`."""
    if stage.kind != "map" or stage.target.buffer is not new or old in stage.shifted:
        return False
    target = stage.target
    reads = [(a.offset, a.strides) for a in stage.reads if a.buffer is old]
    same_width = new.dtype.itemsize == old.dtype.itemsize
    return same_width and all(read == (target.offset, target.strides) for read in reads)


def kernel_can_replace(kernel: Kernel, new: Buffer, old: Buffer) -> bool:
    stages = kernel.stages
    writers = [i for i, stage in enumerate(stages) if stage.target.buffer is new]
    if len(writers) != 1 or old in kernel.written or old not in kernel.buffers:
        return False
    if any(place.buffer is old for place in kernel.dims.values()):  # which every thread reads
        return False
    writer = stages[writers[0]]
    if not stage_can_replace(writer, new, old):
        return False
    digits = tuple(Digit(axis, 1, size) for axis, size in enumerate(kernel.grid))
    return all(
        position <= writers[0]
        and all(
            keeps_apart(Member(stage, digits), access, Member(writer, digits), writer.target, axis)
            for axis in range(len(digits))
        )
        for position, stage in enumerate(stages)
        for access in stage.reads
        if access.buffer is old
    )


def with_fitting_locals(kernel: Kernel, room: int) -> Kernel:
    """Locals beyond `room` bytes for each point of the grid become ordinary buffers."""
    fitting = set()
    for buffer in sorted(kernel.buffers, key=lambda buffer: buffer.nbytes):
        if buffer in kernel.locals and (needed := aligned(kernel.bytes_per_point(buffer))) <= room:
            fitting.add(buffer)
            room -= needed
    return replace(kernel, locals=frozenset(fitting))


@dataclass(frozen=True)
class GpuMemory:
    """Sizes in bytes. After a call's buffers come copies of the caller's inputs and outputs."""

    prepare_arena: int = 0
    arena: int = 0
    prepared: int = 0
    staging: tuple[int, ...] = ()  # the offset of each input's copy, and then of each output's

    @staticmethod
    def of(plan: Plan) -> "GpuMemory":
        used = {(at.space, at.index) for at in _locations(plan.run)}
        ports = [("gpu_input", *each) for each in enumerate(plan.inputs)]
        ports += [("gpu_output", *each) for each in enumerate(plan.outputs)]
        staging, arena = [], _extent(plan.run, "gpu_arena")
        for space, index, spec in ports:
            staging.append(arena if (space, index) in used else _NOT_STAGED)
            arena += aligned(largest(spec.nbytes)) if (space, index) in used else 0
        prepared = _extent(plan.prepare, "gpu_prepared")
        return GpuMemory(_extent(plan.prepare, "gpu_arena"), arena, prepared, tuple(staging))


def _locations(steps: Sequence[Step]) -> list[Location]:
    return [at for step in steps for at, _ in locations_of(step)]


def _extent(steps: Sequence[Step], space: str) -> int:
    ends = [at.index + at.nbytes for at in _locations(steps) if at.space == space]
    return aligned(max(ends, default=0))
