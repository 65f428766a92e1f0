"""The same kernel over another grid, and with its locals cut down to what one point needs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fusery_compiler.ir.grids import within_block
from fusery_compiler.ir.kernel import Access, Buffer, Kernel, Stage


def _permuted(stage: Stage, parallel: Sequence[int]) -> Stage:
    return stage.regrouped([[axis] for axis in parallel], [[axis] for axis in stage.serial_axes])


def reordered(kernel: Kernel, last: Sequence[int]) -> Kernel:
    """The kernel with these axes at the end of its grid."""
    rank = len(kernel.grid)
    order = [*(axis for axis in range(rank) if axis not in last), *last]
    stages = [_permuted(s, [*order, *s.parallel_axes[rank:]]) for s in kernel.stages]
    return Kernel(stages[0].sizes[:rank], tuple(stages), kernel.locals)


def split(kernel: Kernel, axis: int, inner: int) -> Kernel:
    """The kernel with the inner part of one axis of its grid as a new, last one."""
    stages = tuple(stage.split(axis, inner) for stage in kernel.stages)
    finer = Kernel(stages[0].sizes[: len(kernel.grid) + 1], stages, kernel.locals)
    return reordered(finer, [axis + 1])


def widened(kernel: Kernel, axis: int, lanes: int) -> Kernel:
    """The kernel with `lanes` points along an axis as one. Each stage has them as a last axis."""
    finer, rank = split(kernel, axis, lanes), len(kernel.grid)
    stages = [
        _permuted(stage, [*range(rank), *stage.parallel_axes[rank + 1 :], rank])
        for stage in finer.stages
    ]
    return Kernel(finer.grid[:rank], tuple(stages), kernel.locals)


def with_small_locals(kernel: Kernel) -> Kernel:
    """Drop the grid's digits from the addresses in each local, so that every point has its own."""
    rank, points = len(kernel.grid), math.prod(kernel.grid)
    small = {b: Buffer(b.size // points, b.dtype) for b in kernel.locals}

    def change(access: Access) -> Access:
        if access.buffer not in small:
            return access
        squeezed = partial(within_block, local=access, grid=kernel.grid, block=(1,) * rank)
        strides = (0,) * rank + tuple(map(squeezed, access.strides[rank:]))
        return Access(small[access.buffer], squeezed(access.offset), strides)

    stages = tuple(stage.reindexed(stage.sizes, change) for stage in kernel.stages)
    return replace(kernel, stages=stages, locals=frozenset(small.values()))
