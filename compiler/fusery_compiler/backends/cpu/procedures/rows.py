"""Several iterations of a loop at once, which take turns at each step of the loop within them."""

from collections.abc import Callable, Sequence

from fusery_compiler.backends.cpu.procedures.totals import totals_of
from fusery_compiler.backends.cpu.procedures.values import Values
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.linear import Register
from fusery_compiler.ir.procedures import Block, Loop, only_row

WriteBlock = Callable[[Block, Sequence[None]], list[Number]]


def interleaved(
    values: Values,
    write: WriteBlock,
    watch: Callable[[], None],
    loop: Loop,
    rows: int,
    start: Sequence[Number],
    end: Number,
) -> list[Number]:
    """From an index and a state, to the index of the first iteration that is left over, and its."""
    flow, totals, row, outer = values.flow, totals_of(loop), only_row(loop), values.registers
    assert row
    position = loop.body.statements.index(row)
    before = Block(loop.body.statements[:position], row.initial)
    inside = Block(row.body.statements, row.body.yields[1:])
    after = Block(loop.body.statements[position + 1 :], loop.body.yields[1:])

    def group(first: Number, *so_far: Number) -> list[Number]:
        watch()
        starts = {x: total.start(y) for x, total, y in zip(loop.carried, totals, so_far)}
        owns = [outer | starts | {loop.index: first + i} for i in range(rows)]

        def in_turn(
            block: Block, names: Sequence[Register], held: Sequence[Number]
        ) -> list[Number]:
            """Each row has registers of its own, and its share of what is held and yielded."""
            found = []
            for i, own in enumerate(owns):
                own.update(zip(names, held[i * len(names) :]))
                values.registers = own
                found += write(block, [None] * len(block.yields))
            values.registers = outer
            return found

        def step(index: Number, *carried: Number) -> list[Number]:
            for own in owns:
                own[row.index] = index
            return [index + 1, *in_turn(inside, row.carried, carried)]

        count, initial = values.of(row.count), [flow.integer(0), *in_turn(before, (), ())]
        _, *ends = flow.repeat(lambda index, *_: index < count, step, initial)
        parts = in_turn(after, row.results, ends)
        for i in range(rows):
            own_parts = parts[i * len(totals) :]
            so_far = tuple(t.combined(x, part) for t, x, part in zip(totals, so_far, own_parts))
        return [first + rows, *so_far]

    return flow.repeat(lambda first, *_: first + rows <= end, group, start)
