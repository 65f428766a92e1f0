"""Which fusions suit a CPU, where threads share the blocks of a kernel's grid."""

import math
from collections.abc import Sequence

from fusery_compiler.backends.cpu.products import CACHED_BYTES
from fusery_compiler.ir.estimates import (
    typical,
    volume,
)
from fusery_compiler.ir.grids import Member
from fusery_compiler.ir.kernel import SMALL_WORK, extent

ENOUGH_BLOCKS = 4


def refusal(old: Sequence[Member], new: Member, joined: Sequence[Member]) -> str | None:
    blocks = _blocks(joined)
    for side in (old, [new]):
        busy = sum(member.stage.work for member in side) > SMALL_WORK
        if busy and blocks < min(ENOUGH_BLOCKS, _blocks(side)):
            return "one needs so much of the other at once that threads could not share the work"
    for member in joined:
        stage = member.stage
        if stage.kind != "matmul" or stage.work <= SMALL_WORK:
            continue
        b = stage.factors[1]
        rows = [axis for axis in stage.parallel_axes if not b.strides[axis]]
        spread = math.prod(digit.size for digit in member.digits if digit.axis in rows)
        if spread != extent(stage.sizes, rows):
            return "a block of the product would have to take all of its rows"
        whole_rows = stage.column_axis not in [digit.axis for digit in member.digits]
        if (
            whole_rows
            and typical(stage.depth * stage.columns) * b.buffer.dtype.itemsize > CACHED_BYTES
        ):
            return "a block of the product would have to take all of its columns"
    return None


def _blocks(members: Sequence[Member]) -> float:
    """About how many blocks a grid has room for, given that a contiguous axis wants long ones."""
    count = 1.0
    most = max(volume(member.stage.sizes) for member in members)
    for axis, digit in enumerate(members[0].digits):
        lengths = [
            1024 if member.stage.kind == "reduce" else 64
            for member in members
            for access in (member.stage.target, *member.stage.reads)
            if member.stride(access, axis) == 1 and access.footprint(member.stage.sizes) == most
        ]
        count *= max(typical(digit.size) / max(lengths, default=1), 1)
    return count
