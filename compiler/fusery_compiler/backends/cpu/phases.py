"""A row program's stages as phases, each of which waits for the totals of the one before."""

from dataclasses import dataclass, field

from fusery.sizes import is_open
from fusery_compiler.ir.kernel import Access, Buffer, Kernel, Stage

SHORTEST_ROW = 256  # the processor overlaps shorter ones by itself
MOST_STEPS = 256  # of a sum in one lane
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
    lengths = {stage.sizes[1:] for stage in kernel.stages} - {()}
    if len(kernel.grid) != 1 or len(lengths) != 1 or not all(map(_is_plain, kernel.stages)):
        return []
    ((length,),) = lengths
    if is_open(length) or not SHORTEST_ROW <= length <= MOST_STEPS * step:
        return []
    if sum(stage.cost for stage in kernel.stages if len(stage.sizes) == 2) > MOST_COST:
        return []
    phases, written = [Phase()], dict[Buffer, Access]()
    for stage in kernel.stages:
        for access in stage.reads:
            is_own = access.buffer in kernel.written
            if is_own and written.get(access.buffer) != _on_both_axes(access):
                return []
        if stage.target.buffer in written:
            return []
        written[stage.target.buffer] = _on_both_axes(stage.target)
        if len(stage.sizes) == 2 and _waits_for(stage, phases[-1]):
            phases.append(Phase())
        (phases[-1].passes if len(stage.sizes) == 2 else phases[-1].scalars).append(stage)
    return phases if sum(bool(phase.passes) for phase in phases) > 1 else []


def _is_plain(stage: Stage) -> bool:
    if stage.shifted or len(stage.sizes) not in (1, 2):
        return False
    if len(stage.sizes) == 1:
        return stage.kind == "map"
    if not all(access.strides[1] in (0, 1) for access in stage.loads):
        return False
    if stage.kind == "reduce":
        return stage.serial == 1 and stage.body.dtype.itemsize >= 4
    return stage.kind == "map" and stage.target.strides[1] == 1


def _on_both_axes(access: Access) -> Access:
    return Access(access.buffer, access.offset, (*access.strides, 0)[:2])


def _waits_for(stage: Stage, phase: Phase) -> bool:
    """Stages keep their order, since one may write over what those before it have read."""
    totals = {each.target.buffer for each in phase.passes if each.kind == "reduce"}
    return bool(phase.scalars) or any(access.buffer in totals for access in stage.reads)
