"""Runs of stages that are worth writing as one stretch of straight-line vector code.

Neighbouring windows of a depthwise convolution read the same elements, and so do the rows of one
of Winograd's transforms. One loop nest for each would load them again and again, and pass every
result through memory. A *bundle* is such stages with a grid of their own, the *frame*, which
refines the kernel's. Whatever lies within one point of the frame is unrolled.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from fusery.graph.spec import Shape
from fusery.sizes import always, is_open
from fusery_compiler.ir import grids
from fusery_compiler.ir.estimates import typical
from fusery_compiler.ir.grids import Digit, Member
from fusery_compiler.ir.kernel import Access, Buffer, Kernel, Stage, cost

CHEAP = 11  # the cost of a body that may be repeated for each element; `exp` has more
MOST_UNROLLED = 16  # elements of a stage at one point of the frame, but for the first's windows
MOST_WORK = 800  # instructions at one such point


@dataclass(frozen=True)
class Bundle:
    stages: tuple[Stage, ...]  # whose first `rank` axes are the frame
    rank: int
    lanes_axis: int  # of the frame; once a local has shrunk to a block, its strides no longer tell
    passing: frozenset[Buffer]  # the locals that no other stage reads, which stay in registers
    repeatable: bool  # whether a point may be computed twice

    @property
    def frame(self) -> Shape:
        return self.stages[0].sizes[: self.rank]

    @property
    def stored(self) -> list[Access]:
        accesses = [access for stage in self.stages for access in (*stage.reads, stage.target)]
        return [access for access in accesses if access.buffer not in self.passing]

    def base_of(self, access: Access) -> Access:
        """Accesses that move alike through the frame share one start."""
        return Access(access.buffer, 0, access.strides[: self.rank])


def bundled(kernel: Kernel) -> list[Stage | Bundle]:
    """The kernel's stages, with those that suit one in bundles."""
    found: list[Stage | Bundle] = []
    rest = list(kernel.stages)
    while rest:
        bundle = _longest(kernel, rest)
        found.append(bundle or rest[0])
        rest = rest[len(bundle.stages) if bundle else 1 :]
    return found


def addresses(access: Access, sizes: Shape, axes: range) -> Iterator[int]:
    """Those that it visits along these axes."""
    for index in product(*(range(sizes[axis]) for axis in axes)):
        yield access.offset + sum(i * access.strides[axis] for i, axis in zip(index, axes))


def _longest(kernel: Kernel, stages: Sequence[Stage]) -> Bundle | None:
    """The bundle that starts with the first of these stages, if one does."""
    first, rank = stages[0], len(kernel.grid)
    if first.target.buffer.dtype.kind != "f" or not _is_plain(first):
        return None
    if not (slides(first) if first.kind == "reduce" else _shares_loads(*stages[:2])):
        return None
    members = [Member(first, Member.alone(first).digits[rank:])]
    best = _framed(kernel, members)
    for stage in stages[1:] if best else ():
        longer = _is_plain(stage) and _joined(kernel, members, stage)
        if not longer or not (bundle := _framed(kernel, longer)):
            break
        members, best = longer, bundle
    return best if first.kind == "reduce" or len(members) > 1 else None


def _is_plain(stage: Stage) -> bool:
    if stage.kind not in ("map", "reduce") or stage.shifted or stage.loads != stage.reads:
        return False
    reads_target = any(access.buffer is stage.target.buffer for access in stage.reads)
    return cost([stage.body]) <= CHEAP and not (reads_target or is_open(stage.depth))


def slides(stage: Stage) -> bool:
    """Whether it reduces windows that overlap, or that are pairs along the vectors."""
    for access in stage.reads:
        for along, within in product(stage.parallel_axes, stage.serial_axes):
            step, gap = typical(access.strides[along]), typical(access.strides[within])
            if step and gap:
                meeting = math.lcm(step, gap)
                overlap = meeting < gap * typical(stage.sizes[within])
                pairs = (step, gap, stage.target.strides[along]) == (2, 1, 1)
                if pairs or (overlap and meeting < step * typical(stage.sizes[along])):
                    return True
    return False


def _shares_loads(first: Stage, second: Stage | None = None) -> bool:
    if not second or (second.kind, second.sizes) != ("map", first.sizes):
        return False
    return any(access in second.reads and access.covers(first.sizes) for access in first.reads)


def _joined(kernel: Kernel, members: list[Member], stage: Stage) -> list[Member] | None:
    """With a stage that reads what one of them writes, or else what one of them reads."""
    if any(_may_replace(kernel, stage, access) for m in members for access in m.stage.reads):
        return None
    new = Member(stage, Member.alone(stage).digits[len(kernel.grid) :])
    touched = [(i, member.stage.target) for i, member in enumerate(members)]
    touched += [(i, access) for i, member in enumerate(members) for access in member.stage.reads]
    for (index, theirs), ours in product(touched, stage.reads):
        if theirs.buffer is ours.buffer and ours.covers(stage.sizes):
            return grids.joined(members, index, theirs, new, ours, {})
    return None


def _may_replace(kernel: Kernel, stage: Stage, read: Access) -> bool:
    """A kernel is not told whether a map writes one operand over another."""
    rank, target = len(kernel.grid), stage.target
    are_operands = kernel.locals.isdisjoint([read.buffer, target.buffer])
    return stage.kind == "map" and are_operands and read.strides[:rank] == target.strides[:rank]


def _framed(kernel: Kernel, members: list[Member]) -> Bundle | None:
    grid = tuple(Digit(axis, 1, size) for axis, size in enumerate(kernel.grid))
    stages = tuple(replace(member, digits=grid + member.digits).on_grid() for member in members)
    rank = len(grid) + len(members[0].digits)
    lanes_axis = _lanes_axis(stages, rank)
    if lanes_axis is None or not (_is_short(stages, rank) and _forwards(stages, rank)):
        return None
    inside = {id(member.stage) for member in members}
    others = [stage for stage in kernel.stages if id(stage) not in inside]
    needed = {access.buffer for stage in others for access in stage.reads}
    passing = kernel.locals.intersection(stage.target.buffer for stage in stages) - needed
    in_place = any(_may_replace(kernel, stage, read) for stage in stages for read in stage.reads)
    return Bundle(stages, rank, lanes_axis, passing, not in_place)


def _lanes_axis(stages: Sequence[Stage], rank: int) -> int | None:
    """The axis of the frame along which all can run in vectors, if there is one."""
    strides = stages[0].target.strides[:rank]
    if 1 not in strides or is_open(stages[0].sizes[axis := strides.index(1)]):
        return None
    suits = stages[0].sizes[axis] >= 4 and all(
        stage.target.strides[axis] == 1 and all(a.strides[axis] in (0, 1, 2) for a in stage.reads)
        for stage in stages
    )
    return axis if suits else None


def _is_short(stages: Sequence[Stage], rank: int) -> bool:
    counts = [math.prod(stage.sizes[rank:]) for stage in stages]
    counts[0] //= stages[0].depth
    if any(is_open(count) or count > MOST_UNROLLED for count in counts):
        return False
    return sum(count * stage.cost for count, stage in zip(counts, stages)) <= MOST_WORK


def _forwards(stages: Sequence[Stage], rank: int) -> bool:
    """Whether each element is written once, before any stage reads it, so that the order of the
    loads and the stores does not matter."""
    written: dict[Buffer, list[int]] = {stage.target.buffer: [] for stage in stages}
    for stage in stages:
        within = range(rank, len(stage.sizes))
        for access in stage.reads:
            earlier = written.get(access.buffer)
            if earlier is not None and not {*addresses(access, stage.sizes, within)} <= {*earlier}:
                return False
        new = list(addresses(stage.target, stage.sizes, stage.parallel_axes[rank:]))
        pairs = product(written[stage.target.buffer], new)
        if not all(always(a - b - 1) or always(b - a - 1) for a, b in pairs):
            return False
        written[stage.target.buffer] += new
    return True
