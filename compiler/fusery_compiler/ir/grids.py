"""When stages can run block by block over one grid: the legality of fusion."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fusery.graph.spec import Shape
from fusery.sizes import Dim, always, divide
from fusery.sizes.effort import remembered
from fusery_compiler.ir.estimates import common_divisor, divides, growth, is_backward
from fusery_compiler.ir.kernel import Access, Buffer, Kernel, Stage, runs

Steps: TypeAlias = tuple[tuple[int, int], ...]  # a stride and a size for each


class Digit(NamedTuple):
    """A part of one of a stage's axes: its index is `index along the axis // unit % size`."""

    axis: int
    unit: int
    size: int


@dataclass(frozen=True)
class Member:
    """A stage in a kernel, with the part of its axes that each axis of the grid stands for."""

    stage: Stage
    digits: tuple[Digit, ...]

    @staticmethod
    def alone(stage: Stage) -> "Member":
        return Member(stage, tuple(Digit(i, 1, stage.sizes[i]) for i in stage.parallel_axes))

    def stride(self, access: Access, grid_axis: int) -> int:
        digit = self.digits[grid_axis]
        return access.strides[digit.axis] * digit.unit

    def others(self, access: Access, grid_axis: int) -> Steps:
        """The stride and size of all that an access walks besides one axis of the grid."""
        axis, unit, size = self.digits[grid_axis]
        steps = list(zip(access.strides, self.stage.sizes))
        stride, whole = steps.pop(axis)
        steps += [(stride, unit), (stride * unit * size, whole // (unit * size))]
        return tuple([(stride, size) for stride, size in steps if stride and size != 1])

    def narrowed(self, parts: Sequence[Digit]) -> "Member":
        """This member in a grid made of parts of the present grid's axes."""
        digits = self.digits
        new = [
            Digit(digits[axis].axis, digits[axis].unit * unit, size) for axis, unit, size in parts
        ]
        return Member(self.stage, tuple(new))

    def along(self, grid_axes: Iterable[int]) -> "Member":
        return Member(self.stage, tuple(self.digits[axis] for axis in grid_axes))

    def splits_columns(self, grid_axis: int) -> bool:
        """Whether a grid axis is only part of a product's columns."""
        axis, _, size = self.digits[grid_axis]
        stage = self.stage
        return stage.kind == "matmul" and axis == stage.column_axis and size != stage.sizes[axis]

    def on_grid(self) -> Stage:
        """The stage with the grid as its leading axes."""
        stage = self.stage
        names = [(axis, 1) for axis in range(len(stage.sizes))]  # the axis and unit of each
        cuts = {(d.axis, unit) for d in self.digits for unit in (d.unit, d.unit * d.size)}
        for axis, unit in sorted(cuts, key=lambda cut: (cut[0], growth(cut[1])), reverse=True):
            position = names.index((axis, 1))
            if unit not in (1, stage.sizes[position]):
                stage = stage.split(position, unit)
                names.insert(position, (axis, unit))
        grid = [names.index((digit.axis, digit.unit)) for digit in self.digits]
        order = grid + [axis for axis in stage.parallel_axes if axis not in grid]
        return stage.regrouped([[axis] for axis in order], [[axis] for axis in stage.serial_axes])


def joined(
    members: Sequence[Member],
    index: int,
    theirs: Access,
    new: Member,
    ours: Access,
    same_memory: dict[Buffer, Buffer],
) -> list[Member]:
    """The members and a new one, on the finest grid that keeps their blocks apart.

    Its axes are among those along which `ours` moves as `theirs` does in the member at `index`.
    """
    old_parts, new_parts = _shared_digits(members[index], theirs, new, ours)
    members, new = [member.narrowed(old_parts) for member in members], new.narrowed(new_parts)
    pairs = [(m, a, b) for m in members for a, b in conflicts(m.stage, new.stage, same_memory)]
    axes = range(len(new.digits))
    apart = [i for i in axes if all(keeps_apart(m, a, new, b, i) for m, a, b in pairs)]
    return [member.along(apart) for member in (*members, new)]


def _shared_digits(
    old: Member, theirs: Access, new: Member, ours: Access
) -> tuple[list[Digit], list[Digit]]:
    """The parts of each member's grid that move through a buffer in the same steps."""
    old_parts: list[Digit] = []
    new_parts: list[Digit] = []
    free = list(range(len(new.digits)))
    for i, (_, _, m) in enumerate(old.digits):
        for j in free:
            s, t, n = old.stride(theirs, i), new.stride(ours, j), new.digits[j].size
            low, high = max(s, t, key=growth), min(s * m, t * n, key=growth)
            if 0 in (s, t) or is_backward(s) or is_backward(t) or growth(low) >= growth(high):
                continue
            if not all(map(divides, (s, t, low, high, high), (low, low, high, s * m, t * n))):
                continue
            a, b = Digit(i, low // s, high // low), Digit(j, low // t, high // low)
            if not any(_overlap(a, x) or _overlap(b, y) for x, y in zip(old_parts, new_parts)):
                old_parts.append(a)
                new_parts.append(b)
    return old_parts, new_parts


def _overlap(a: Digit, b: Digit) -> bool:
    apart = divides(b.unit * b.size, a.unit) or divides(a.unit * a.size, b.unit)
    return a.axis == b.axis and not apart


def keeps_apart(first: Member, a: Access, second: Member, b: Access, grid_axis: int) -> bool:
    """Whether two accesses can meet only when they have the same index along a grid axis."""
    stride, size = first.stride(a, grid_axis), first.digits[grid_axis].size
    if stride == 0 or not always(stride) or stride != second.stride(b, grid_axis):
        return False
    if a.buffer in first.stage.shifted or b.buffer in second.stage.shifted:
        return False
    others = first.others(a, grid_axis), second.others(b, grid_axis)
    return _stay_in_step(stride, size, b.offset - a.offset, *others)


@remembered
def _stay_in_step(stride: int, size: int, distance: int, *others: Steps) -> bool:
    # The larger strides repeat the pattern; within a period, the smaller must fill just one step.
    period = common_divisor(s for steps in others for s, _ in steps if growth(s) >= growth(stride))
    if always((finer := common_divisor([period, distance])) - stride * size):
        period = finer
    if period and not always(period - stride * size):
        return False
    within = [[(s, n) for s, n in steps if growth(s) < growth(stride)] for steps in others]
    if not all(always(s) or always(-s) for steps in within for s, _ in steps):
        return False
    lows, highs = (
        [sum(s * (n - 1) for s, n in steps if always(s) == forward) for steps in within]
        for forward in (False, True)
    )
    rest = divide(distance, period)[1] if period else distance
    return any(
        all(
            always(stride - 1 - (high + top) + (low + bottom))
            for high, top in zip(highs, (0, start))
            for low, bottom in zip(lows, (0, start))
        )
        for start in (rest, rest - period)
    )


def conflicts(
    earlier: Stage, later: Stage, same_memory: dict[Buffer, Buffer]
) -> Iterator[tuple[Access, Access]]:
    """The pairs of accesses that touch one buffer, at least one of them a write."""
    pairs = [(earlier.target, access) for access in (*later.reads, later.target)]
    pairs += [(access, later.target) for access in earlier.reads]
    for a, b in pairs:
        if same_memory.get(a.buffer, a.buffer) is same_memory.get(b.buffer, b.buffer):
            yield a, b


def make_kernel(
    members: Sequence[Member], private: set[Buffer], places: Mapping[Dim, Access]
) -> Kernel:
    """The kernel of these members. `private` buffers are those that no other kernel touches."""
    stages = [member.on_grid() for member in members]
    rank = len(members[0].digits)
    sizes = stages[0].sizes
    accesses = [access for stage in stages for access in (stage.target, *stage.loads)]
    order = sorted(
        range(rank), key=lambda axis: growth(stages[0].target.strides[axis]), reverse=True
    )
    columns = {stage.column_axis for stage in stages if stage.kind == "matmul"}
    merged = runs(sizes, accesses, [axis for axis in order if axis not in columns])
    merged += [[axis] for axis in order if axis in columns]
    stages = [
        stage.regrouped(
            merged + [[axis] for axis in stage.parallel_axes[rank:]],
            [[axis] for axis in stage.serial_axes],
        )
        for stage in stages
    ]
    dims = {dim: places[dim] for stage in stages for dim in stage.dims}
    kernel = Kernel(stages[0].sizes[: len(merged)], tuple(stages), dims=dims)
    return replace(kernel, locals=frozenset(b for b in private if _can_shrink(kernel, b)))


def _can_shrink(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether each grid axis is a whole digit of the addresses, so that a block is a dense box."""
    for stage in kernel.stages:
        if buffer in stage.shifted and kernel.grid:
            return False
        for access in (stage.target, *stage.reads):
            for axis, size in enumerate(kernel.grid if access.buffer is buffer else ()):
                unit = access.strides[axis]
                period = unit * size
                others = [
                    (s, n) for i, (s, n) in enumerate(zip(access.strides, stage.sizes)) if i != axis
                ]
                if unit == 0 or not (always(unit) and divides(period, buffer.size)):
                    return False
                # Each part of an address is some periods, and a rest within one step of the axis.
                rests = [(divide(s, period)[1], n) for s, n in [(access.offset, 2), *others]]
                if not all(always(s) for s, _ in others + rests):
                    return False
                if not always(unit - 1 - sum(s * (n - 1) for s, n in rests)):
                    return False
    return True


def within_block(address: int, local: Access, grid: Shape, block: Shape) -> int:
    """An address or a stride in a local, once that has shrunk from the grid to one block of it."""
    for unit, size, kept in sorted(
        zip(local.strides, grid, block), key=lambda axis: growth(axis[0]), reverse=True
    ):
        periods, rest = divide(address, unit * size)
        address = periods * unit * kept + rest
    return address
