"""The work in each task of a kernel, for explanations. Nothing that is compiled depends on it."""

import itertools
import math
from collections.abc import Iterator

from fusery.sizes import substitute
from fusery_compiler.backends.cpu.attention.tasks import AttentionModule
from fusery_compiler.backends.cpu.blocks import MOST_TASKS, Blocking
from fusery_compiler.backends.cpu.procedures.strategy import Strategy
from fusery_compiler.ir import procedures
from fusery_compiler.ir.estimates import typical_value
from fusery_compiler.ir.kernel import Kernel
from fusery_compiler.ir.sharing import Sharing
from fusery_compiler.machines import Machine


def of_blocks(blocking: Blocking) -> Sharing:
    kernel = blocking.kernel
    values = {dim: typical_value(dim) for dim in kernel.dims}
    grid = [substitute(size, values) for size in kernel.grid]
    counts = [substitute(count, values) for count in blocking.counts]
    tasks, blocks = substitute(blocking.tasks, values), math.prod(counts)
    if kernel.takes_over or not blocks:
        return Sharing(((0.0,),))

    def share_before(number: int) -> float:
        """Of the grid, which lies in earlier blocks. Those at its edges are smaller."""
        share = 0.0
        for axis in reversed(blocking.order):
            number, position = divmod(number, counts[axis])
            start = position * blocking.block[axis]
            share = (start + share * min(blocking.block[axis], grid[axis] - start)) / grid[axis]
        return share

    firsts = [n * blocks // tasks if values else n * blocking.blocks_per_task for n in range(tasks)]
    edges, work = [*map(share_before, firsts), 1], kernel.at(values).work
    return Sharing((tuple(work * (end - start) for start, end in itertools.pairwise(edges)),))


def of_attention(kernel: Kernel, machine: Machine) -> Sharing:
    """As if no mask let it skip any keys."""
    usual = kernel.at({dim: typical_value(dim) for dim in kernel.dims})
    tasks = max(AttentionModule(usual, machine, "unused").tasks, 1)
    return Sharing(((usual.work / tasks,) * tasks,))


def of_procedure(procedure: procedures.Procedure, strategy: Strategy) -> Sharing:
    """A job for each loop that threads share, with all of its runs, and one for the rest."""
    work_per_cycle = strategy.machine.vector_bytes / 2  # two vectors of floats

    def jobs(block: procedures.Block, runs: float) -> Iterator[tuple[float, ...]]:
        for each in block.statements:
            if not isinstance(each, procedures.Loop):
                for inner in procedures.blocks_of(each):
                    yield from jobs(inner, runs / 2)
            elif each in strategy.shared:
                worth = min(each.typical * strategy.shared[each], each.typical, MOST_TASKS)
                tasks = 2 ** int(math.log2(max(worth, 1)))
                cycles = runs * each.typical * strategy.cycles[each]
                yield (cycles * work_per_cycle / tasks,) * tasks
            else:
                yield from jobs(each.body, runs * each.typical)

    shared = tuple(jobs(procedure.body, 1))
    rest = strategy.total_cycles * work_per_cycle - sum(map(sum, shared))
    return Sharing((*shared, (max(rest, 0),)))
