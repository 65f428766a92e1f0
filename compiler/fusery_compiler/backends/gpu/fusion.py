"""Which fusions suit a GPU, where one block runs all the stages at a point of the grid."""

import math
from collections.abc import Sequence

from fusery_compiler.backends.gpu.hardware import BUSY_BLOCKS, MOST_OPERANDS, THREADS
from fusery_compiler.ir.estimates import volume
from fusery_compiler.ir.grids import Member
from fusery_compiler.ir.kernel import extent

LAUNCH_WORK = 100_000  # about what one block does in the time that another launch would take
WARP = 32


def refusal(old: Sequence[Member], new: Member, joined: Sequence[Member]) -> str | None:
    stages = [member.stage for member in joined]
    if len({access.buffer for s in stages for access in (s.target, *s.reads)}) > MOST_OPERANDS:
        return "the kernel would have more operands than a GPU's launch takes"
    if stages[0].kind == "matmul":
        points = math.prod(digit.size for digit in joined[0].digits)
        if any(s.kind != "map" for s in stages[1:]) or any(
            extent(s.sizes, s.parallel_axes) != points for s in stages
        ):
            return "on a GPU, only elementwise work on its own result follows a product"
        return None
    blocks = _blocks(joined)
    for side in (old, [new]):
        work = sum(member.stage.work for member in side)
        if work / blocks - work / _blocks(side) > LAUNCH_WORK:
            return "one needs so much of the other at once that most of the GPU would be idle"
    return None


def _blocks(members: Sequence[Member]) -> float:
    """About how many blocks could run at once."""
    largest = max(members, key=lambda member: volume(member.stage.sizes))
    stage, elements = largest.stage, volume(largest.stage.sizes)
    side_by_side = any(
        largest.stride(access, axis) == 1 and access.footprint(stage.sizes) == elements
        for access in (stage.target, *stage.reads)
        for axis in range(len(largest.digits))
    )
    points = volume(digit.size for digit in largest.digits)
    return max(min(points / (WARP if side_by_side else 1), elements / THREADS, BUSY_BLOCKS), 1)
