"""A map over short lines that follow one another, such as pixels, as one over long lines.

What is the same for every line, such as a mean for each colour, is first repeated in the scratch.
"""

from dataclasses import replace

from fusery.sizes import is_open
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.cpu.nests import Loop, Nest
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.ir.kernel import Access, Buffer, Stage, load, readdress

LONGEST_LINE = 31


def lines_together(nest: Nest, lanes: int) -> int:
    """How many should make one line, or 0."""
    if nest.form != "line" or not nest.outer or nest.stage.shifted:
        return 0
    stage, lines, along = nest.stage, nest.outer[-1], nest.along
    if is_open(along.size) or is_open(lines.size) or along.size > LONGEST_LINE:
        return 0
    dense, repeated = (along.size, 1), (0, 1)
    kinds = {x: (lines.stride(x), along.stride(x)) for x in (stage.target, *stage.loads)}
    count = lanes * max(12 // along.size, 1)
    suits = kinds[stage.target] == dense and set(kinds.values()) <= {dense, repeated, (0, 0)}
    return count if suits and along.size % lanes and lines.size >= 4 * count else 0


def run(module: KernelModule, nest: Nest, starts: Starts, count: int) -> None:
    emit, stage, (*outer, lines), along = module.emit, nest.stage, nest.outer, nest.along
    axes, zero = range(len(stage.sizes)), emit.constant(0)
    copies: dict[Access, Access] = {}
    with module.over(outer, starts) as starts:
        for access in (x for x in stage.loads if along.stride(x) and not lines.stride(x)):
            buffer = module.reserve(Buffer(count * along.size, access.buffer.dtype))
            copies[access] = Access(buffer, 0, tuple(int(i == along.axis) for i in axes))
            strides = {lines.axis: along.size, along.axis: 1}
            place = Access(buffer, 0, tuple(strides.get(i, 0) for i in axes))
            copy = Stage("map", stage.sizes, load(access), place)
            at = {access: starts[access], place: zero}
            module.run(Nest(copy, "line", (lines._replace(size=count),), (along,)), at)
        joined = replace(stage, body=readdress(stage.body, lambda x: copies.get(x, x)))
        starts = {copies.get(x, x): zero if x in copies else at for x, at in starts.items()}
        whole, rest = divmod(lines.size, count)
        long = along._replace(size=count * along.size)
        module.run(Nest(joined, "line", (Loop(whole, lines.axis, count),), (long,)), starts)
        if rest:
            last = along._replace(size=rest * along.size)
            at = module.moved(starts, lines, emit.constant(whole * count))
            module.run(Nest(joined, "line", (), (last,)), at)
