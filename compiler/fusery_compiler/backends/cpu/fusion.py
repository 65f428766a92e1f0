"""Which fusions suit a CPU, where threads share the blocks of a kernel's grid."""

import math
from collections.abc import Sequence

from fusery_compiler.backends.cpu.blocks import BUNDLED_LINE
from fusery_compiler.backends.cpu.bundles import slides
from fusery_compiler.backends.cpu.products import CACHED_BYTES
from fusery_compiler.ir.decisions import decide
from fusery_compiler.ir.estimates import (
    modest,
    typical,
    volume,
)
from fusery_compiler.ir.grids import Member
from fusery_compiler.ir.kernel import SMALL_WORK, Kernel, Stage, extent
from fusery_compiler.ir.label import label

ENOUGH_BLOCKS = 4
WINDOW_BLOCKS = 14  # a sum over windows waits less for memory, so fusion gains less
SMALL_IMAGE, SHALLOW, ENOUGH_PANELS = 256, 256, 6
FEW_ROWS_BYTES = 64 * 1024  # of b, which one thread reads as soon as several could


def refusal(old: Sequence[Member], new: Member, joined: Sequence[Member]) -> str | None:
    reason, stages = _objection(old, new, joined), tuple(member.stage for member in old)
    if min(new.stage.work, sum(stage.work for stage in stages)) <= SMALL_WORK:
        return reason

    def about() -> str:
        return f"{label(Kernel((), (new.stage,)))} after {label(Kernel((), stages))}"

    fuses = decide("fuse", not reason, [False, True], about, [new.stage.source, stages[-1].source])
    return None if fuses else reason or "the schedule keeps them apart"


def _objection(old: Sequence[Member], new: Member, joined: Sequence[Member]) -> str | None:
    blocks = _blocks(joined)
    by_columns = any(map(_goes_by_columns, joined)) and _is_within_a_layer(new.stage, old)
    for side in () if by_columns else (old, [new]):
        busy = sum(member.stage.work for member in side) > SMALL_WORK
        enough = (
            WINDOW_BLOCKS if any(_is_windows(member.stage) for member in side) else ENOUGH_BLOCKS
        )
        if busy and blocks < min(enough, _blocks(side)):
            return "one needs so much of the other at once that threads could not share the work"
    products = sum(member.stage.work for member in old if member.stage.kind == "matmul")
    dwarfs = products and new.stage.work > max(16 * products, SMALL_WORK)
    if dwarfs and _is_windows(new.stage) and not by_columns:
        return "its blocks would be those of a much smaller product"
    for member in joined:
        stage = member.stage
        if stage.kind != "matmul" or stage.work <= SMALL_WORK:
            continue
        if stage.pieces:
            if volume(digit.size for digit in member.digits) < stage.pieces:
                return "a block of the chain of products would outgrow the cache"
            continue
        b = stage.factors[1]
        rows = [axis for axis in stage.parallel_axes if not b.strides[axis]]
        spread = math.prod(digit.size for digit in member.digits if digit.axis in rows)
        if spread != extent(stage.sizes, rows) and not by_columns:
            return "a block of the product would have to take all of its rows"
        if _rereads_a_batch(member):
            return "each block of the product would have to read its whole batch again"
        if _unshared_bytes(member) > (
            FEW_ROWS_BYTES if _may_have_few_rows(member) else CACHED_BYTES
        ):
            return "a block of the product would have to take all of its columns"
    return None


def _goes_by_columns(member: Member) -> bool:
    """Whether a product is so wide and shallow, as where a network expands a small image to many
    channels, that each panel of its result is better finished where it is made."""
    stage = member.stage
    is_cut = any(digit.axis == stage.column_axis for digit in member.digits)
    if stage.dims or not (stage.layout and is_cut):
        return False
    rows = extent(stage.sizes, stage.parallel_axes) // stage.columns
    is_small = rows <= SMALL_IMAGE and stage.depth <= SHALLOW
    return is_small and stage.columns >= ENOUGH_PANELS * stage.panel


def _is_within_a_layer(stage: Stage, before: Sequence[Member]) -> bool:
    """Whether it pads an image, sums windows of one, or follows such stages."""
    return any(_is_windows(x) or not x.loads for x in (stage, *(m.stage for m in before)))


def _rereads_a_batch(member: Member) -> bool:
    """Whether a block takes a deep b's every matrix, and so has room for only a few of the rows."""
    stage, cut = member.stage, [digit.axis for digit in member.digits]
    a, b = stage.factors
    batch = [i for i in stage.parallel_axes if a.strides[i] and b.strides[i] and i not in cut]
    rows = volume(stage.sizes[i] for i in stage.parallel_axes if not b.strides[i])
    count, depth = volume(stage.sizes[i] for i in batch), typical(stage.depth)
    is_large = b.footprint(stage.sizes) * b.buffer.dtype.itemsize > 2 * CACHED_BYTES
    is_many = (count >= 16 and rows > 48) or (count >= 4 and is_large)
    return is_many and depth >= 128 and not stage.layout


def _unshared_bytes(member: Member) -> int:
    """How much of b one block must read, if the grid does not cut the product's columns."""
    stage, cut = member.stage, [digit.axis for digit in member.digits]
    a, b = stage.factors
    if not stage.bits:
        size = 0 if stage.column_axis in cut else typical(stage.depth * stage.columns)
        return size * b.buffer.dtype.itemsize
    axes = [axis for axis in stage.parallel_axes if b.strides[axis] and not a.strides[axis]]
    columns = extent(stage.sizes, axes) // volume(d.size for d in member.digits if d.axis in axes)
    return columns * stage.depth * stage.bits // 8 if columns > 2 * stage.panel else 0


def _may_have_few_rows(member: Member) -> bool:
    """One row of any other product is a reduction."""
    points = math.prod(modest(digit.size) for digit in member.digits)
    return bool(member.stage.dims or member.stage.bits) and points < 64


def _is_windows(stage: Stage) -> bool:
    return stage.kind == "reduce" and slides(stage)


def _is_of_filters(member: Member, grid_axis: int) -> bool:
    """Whether an axis runs over filters, which one tile takes together."""
    image = max(member.stage.reads, key=lambda access: access.footprint(member.stage.sizes))
    return not member.stride(image, grid_axis)


def _blocks(members: Sequence[Member]) -> float:
    """About how many blocks a grid has room for, given that a contiguous axis wants long ones."""
    count = 1.0
    most = max(volume(member.stage.sizes) for member in members)
    windows = [member for member in members if _is_windows(member.stage)]
    for axis, digit in enumerate(members[0].digits):
        lengths = [
            1024 if member.stage.kind == "reduce" else 64
            for member in members
            for access in (member.stage.target, *member.stage.reads)
            if member.stride(access, axis) == 1 and access.footprint(member.stage.sizes) == most
        ]
        lengths += [BUNDLED_LINE for x in windows if x.stride(x.stage.target, axis) == 1]
        if not any(_is_of_filters(member, axis) for member in windows):
            count *= max(typical(digit.size) / max(lengths, default=1), 1)
    return count
