"""Writes loops and branches, given functions that write their bodies."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusery.graph.primitives import Select
from fusery_compiler.ir.kernel import is_slow
from fusery_compiler.ir.linear import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Linear,
    Scalar,
    registers_in,
    scalar_of,
)
from fusery_compiler.ir.procedures import (
    IN_ORDER,
    Block,
    Branch,
    Let,
    Loop,
    Statement,
    Write,
    is_tight,
    only_row,
    results_of,
)
from fusery_compiler.planner.procedures import promotion
from fusery_compiler.planner.procedures.accumulators import combiner_of
from fusery_compiler.planner.procedures.code import Access, Code, Index
from fusery_compiler.planner.procedures.dependence import can_interleave, never_meet
from fusery_compiler.planner.procedures.scalars import apply, assume, assume_that, binary, exact

UNROLLED = 9  # the most elements of an array that is written out, and so can stay in registers
_MOST_STEPS = 2**52  # months of the quickest steps. With a limit, sums of an index cannot wrap.
_LONG, _SHORT = 1000, 24  # guesses at iterations that sizes decide, and that data does
_PRIVATE_BYTES = 2**26  # of an iteration, for which every thread would need room
_SPECULATED = 6  # quick operations that cost less than a branch


def loop(
    code: Code,
    count: Linear,
    step: Callable[..., Sequence[Scalar]],
    initial: Sequence[Scalar] = (),
    go: Scalar = TRUE,
    combiners: tuple[str, ...] | None = None,
) -> list[Scalar]:
    """`step(index, *carried)` gives whether to go on, and the next values.

    With `combiners`, the caller vouches that the iterations are independent.
    """
    count = exact(code, count)
    if code.facts.bounds(count)[0] < -_MOST_STEPS:
        count = binary(code, "max", count, ZERO)
    least, most = (min(max(end, 0), _MOST_STEPS) for end in code.facts.bounds(count))
    if not most or go == FALSE:
        return list(initial)
    accesses, memories = len(code.accesses), len(code.memories)
    with code.block(repeats=True) as scope:
        index = code.register()
        carried = tuple(code.register(x.dtype, irregular=True) for x in initial)
        code.facts = code.facts.within(index, 0, most - 1)
        assume(code, count - Linear.of(index) - 1)
        body = scope.closed(step(Linear.of(index), *map(scalar_of, carried)))
    most = min(most, max(scope.facts.bounds(index)[1], 0) + 2)  # a later one would fail a check
    least = min(least, most)
    is_counted, private = go == body.yields[0] == TRUE, tuple(code.memories[memories:])
    is_regular = is_counted and code.irregular.isdisjoint(registers_in([count]))
    typical = max(least * is_counted, min((least + most + 1) // 2, _LONG if is_regular else _SHORT))
    results = tuple(code.register(x.dtype, irregular=True) for x in initial)
    parts = results, index, count, go, carried, tuple(initial), private, body
    written, after = Loop(*parts, typical=typical, most=most, combiners=combiners), list[Access]()
    if combiners is None:
        shared = [x for x in code.accesses[accesses:] if x.memory not in private]
        written, shared, before, after = promotion.promoted(code, written, shared)
        written = _judged(code, written, shared) if is_counted else written
        code.accesses[accesses:] = [*before, *shared, *after]
        code.scopes[-1].statements += (x.statement for x in before)
    code.add(replace(written, private=()) if written.combiners is None else written)
    code.scopes[-1].statements += (x.statement for x in after)
    return list(map(scalar_of, results))


def _judged(code: Code, written: Loop, shared: Sequence[Access]) -> Loop:
    """With `combiners`, if its iterations can be shown to be free to overlap."""
    body, index, varies = written.body, written.index, code.is_inner
    found = [combiner_of(body, x, position) for position, x in enumerate(written.carried, 1)]
    if not all(found) or sum(memory.nbytes for memory in written.private) > _PRIVATE_BYTES:
        return written
    free = replace(written, combiners=tuple(filter(None, found)))
    if never_meet(shared, index, varies, -1):
        if never_meet(shared, index, varies, 1):
            return free
        if is_tight(written):
            return replace(free, order="in step")
    row = None if written.private or IN_ORDER in found else only_row(written)
    if row and can_interleave(shared, written, row, varies):
        return replace(free, order="interleaved")
    return written


def for_each(
    code: Code, shape: Index, visit: Callable[[Index], None], is_independent: bool = True
) -> None:
    """Visit every index in row-major order."""

    def nest(index: Index) -> list[Scalar]:
        if len(index) == len(shape):
            visit(index)
        elif (size := shape[len(index)]) == ONE or is_tiny(shape):
            for i in range(size.constant):
                nest((*index, Linear.of(i)))
        else:
            loop(code, size, lambda i: nest((*index, i)), combiners=() if is_independent else None)
        return [TRUE]

    nest(())


def is_tiny(shape: Index) -> bool:
    count = 1
    for size in shape:
        count *= UNROLLED + 1 if size.known is None else max(size.known, 1)
    return count <= UNROLLED


def branch(
    code: Code,
    condition: Scalar,
    yes: Callable[[], Sequence[Scalar]],
    no: Callable[[], Sequence[Scalar]],
) -> list[Scalar]:
    if condition in (TRUE, FALSE):
        return list(yes() if condition == TRUE else no())
    blocks, start = [], len(code.accesses)
    for holds, write in ((True, yes), (False, no)):
        with code.block() as scope:
            assume_that(code, condition, holds)
            blocks.append(scope.closed(write()))
    # A write with which both ways end comes after them, which may leave nothing to branch around.
    last = [x.statements[-1] for x in blocks if x.statements]
    writes = [x for x in last if isinstance(x, Write)]
    if len(writes) != 2 or len({(x.memory, x.address) for x in writes}) != 1:
        return _joined(code, condition, blocks)
    shorter = [Block(x.statements[:-1], (*x.yields, y.value)) for x, y in zip(blocks, writes)]
    *results, value = _joined(code, condition, shorter)
    code.add(common := replace(writes[0], value=value))
    access = next(x for x in reversed(code.accesses) if x.statement is writes[0])
    code.accesses[start:] = (x for x in code.accesses[start:] if x.statement not in writes)
    code.accesses.append(access._replace(facts=code.facts, statement=common))
    return results


def _joined(code: Code, condition: Scalar, blocks: Sequence[Block]) -> list[Scalar]:
    pairs = list(zip(blocks[0].yields, blocks[1].yields))
    statements = [each for block in blocks for each in block.statements]
    if len(statements) <= _SPECULATED and all(map(_is_quick, statements)):
        for statement in statements:
            code.add(statement)
            code.depths |= dict.fromkeys(results_of(statement), code.depth)
        return [apply(code, Select(), condition, a, b) for a, b in pairs]
    results = tuple(code.register(a.dtype, irregular=True) for a, _ in pairs)
    code.add(Branch(results, condition, *blocks))
    return list(map(scalar_of, results))


def _is_quick(statement: Statement) -> bool:
    return isinstance(statement, Let) and not is_slow(statement.op)
