"""A row program's stages as phases, each of which waits for the totals of the one before."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fusery.sizes import is_open
from fusery_compiler.ir.kernel import (
    Access,
    Buffer,
    Kernel,
    Stage,
    load,
    row_major,
    structure_of,
)

SHORTEST_ROW = 256  # the processor overlaps shorter ones by itself
MOST_TERMS = 256  # that are added one after another, at each of two levels
MOST_COST = 120  # of all the stages, whose values then crowd the registers


@dataclass
class Phase:
    passes: list[Stage] = field(default_factory=list)  # maps and reductions along the row
    scalars: list[Stage] = field(default_factory=list)  # after those, one number for the row

    @property
    def stages(self) -> list[Stage]:
        return self.passes + self.scalars


def step_of(kernel: Kernel, width: int) -> int:
    """The elements of a step that is `width` floats wide."""
    widest = max((b.dtype.itemsize for b in kernel.buffers if b.dtype.kind == "f"), default=4)
    return width * 4 // max(widest, 4)


def phases_of(kernel: Kernel, step: int) -> list[Phase]:
    """Empty unless the grid is rows, along which several phases go `step` elements at a time."""
    stages, rank = _with_whole_rows(kernel), len(kernel.grid)
    passes = [stage for stage in stages if len(stage.sizes) > rank]
    if len({stage.sizes for stage in passes}) != 1 or not all(_is_plain(x, rank) for x in stages):
        return []
    length = passes[0].sizes[-1]
    if is_open(length) or not SHORTEST_ROW <= length <= MOST_TERMS**2 * step:
        return []
    if sum(stage.cost for stage in passes) > MOST_COST or not _reads_as_written(stages, rank):
        return []
    phases = [Phase()]
    for stage in stages:
        is_pass = len(stage.sizes) > rank
        if is_pass and _waits_for(stage, phases[-1]):
            phases.append(Phase())
        (phases[-1].passes if is_pass else phases[-1].scalars).append(stage)
    return phases if sum(bool(phase.passes) for phase in phases) > 1 else []


def _with_whole_rows(kernel: Kernel) -> list[Stage]:
    """Its stages, with each reduction that the planner has cut into chunks as one again."""
    stages: list[Stage] = []
    for stage in kernel.stages:
        stages.append(stage)
        if stage.kind != "reduce" or len(stage.reads) != 1:
            continue
        sums = stage.reads[0].buffer
        parts = [each for each in stages if each.target.buffer is sums]
        readers = [each for each in kernel.stages if any(x.buffer is sums for x in each.reads)]
        is_private = sums in kernel.locals and len(readers) == 1
        follows = parts and stages[-1 - len(parts) : -1] == parts
        if is_private and follows and (whole := _joined(len(kernel.grid), parts, stage)):
            stages[-1 - len(parts) :] = [whole]
    return stages


def _joined(rank: int, parts: Sequence[Stage], total: Stage) -> Stage | None:
    """`parts` reduce whole chunks and perhaps the rest of the row, and `total` their results."""
    chunks, *rest = parts
    shapes = [(x.kind, x.fn, x.serial, len(x.sizes) - rank) for x in (chunks, total, *rest)]
    if shapes != [("reduce", total.fn, 1, axes) for axes in (2, 1, 1)][: len(shapes)]:
        return None
    *grid, count, chunk = chunks.sizes
    sums = Access(chunks.target.buffer, 0, row_major((*grid, count + len(rest))))
    places = [replace(sums, strides=(*sums.strides, 0))]
    places += [Access(sums.buffer, count, (*sums.strides[:-1], 0)) for _ in rest]
    if (
        [part.target for part in parts] != places
        or (total.body.op, total.body.operands) != (load(sums).op, ())
        or total.sizes[-1] != count + len(rest)
        or any(x.strides[-2] != chunk * x.strides[-1] for x in chunks.loads)
    ):
        return None
    length = count * chunk + sum(part.sizes[-1] for part in rest)
    whole = chunks.reindexed((*grid, length), lambda x: x.along([*range(rank), rank + 1]))
    last = structure_of(whole.narrowed(rank, count * chunk, 1).body)
    is_same = all(structure_of(part.body) == last for part in rest)
    return replace(whole, target=total.target) if is_same else None


def _is_plain(stage: Stage, rank: int) -> bool:
    if stage.shifted or len(stage.sizes) > rank + 1:
        return False
    if len(stage.sizes) == rank:
        return stage.kind == "map"
    if not all(access.strides[-1] in (0, 1) for access in stage.loads):
        return False
    if stage.kind == "reduce":
        return stage.serial == 1 and stage.body.dtype.itemsize >= 4
    return stage.kind == "map" and stage.target.strides[-1] == 1


def _reads_as_written(stages: Sequence[Stage], rank: int) -> bool:
    """Whether each buffer is written at most once, and then read only element for element."""

    def along_row(access: Access) -> Access:
        return replace(access, strides=(*access.strides, 0)[: rank + 1])

    written: dict[Buffer, Access | None] = {stage.target.buffer: None for stage in stages}
    for stage in stages:
        own = [access for access in stage.reads if access.buffer in written]
        if written[stage.target.buffer] or any(written[x.buffer] != along_row(x) for x in own):
            return False
        written[stage.target.buffer] = along_row(stage.target)
    return True


def _waits_for(stage: Stage, phase: Phase) -> bool:
    """Stages keep their order, since one may write over what those before it have read."""
    totals = {each.target.buffer for each in phase.passes if each.kind == "reduce"}
    return bool(phase.scalars) or any(access.buffer in totals for access in stage.reads)
