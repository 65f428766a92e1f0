"""Writes loops and branches, given functions that write their bodies."""

from collections.abc import Callable, Sequence

from fusery.graph.primitives import Binary, Select, Unary
from fusery_compiler.ir.linear import FALSE, TRUE, Linear, Scalar, registers_in, scalar_of
from fusery_compiler.ir.procedures import Block, Branch, Let, Loop
from fusery_compiler.planner.procedures.accumulators import combiner_of
from fusery_compiler.planner.procedures.code import Code, Index
from fusery_compiler.planner.procedures.dependence import are_apart
from fusery_compiler.planner.procedures.scalars import apply, assume, assume_that, exact

UNROLLED = 9  # the most elements of an array that is written out, and so can stay in registers
_MOST_STEPS = 2**52  # months of the quickest steps. With a limit, sums of an index cannot wrap.
_LONG, _SHORT = 1000, 24  # guesses at iterations that sizes decide, and that data does
_SPECULATED = 6  # quick operations that cost less than a branch
_QUICK = ("neg", "abs", "not", "add", "sub", "mul", "max", "min", "and", "or", "xor", "shl", "shr")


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
    least, most = (min(max(end, 0), _MOST_STEPS) for end in code.facts.bounds(count))
    if not most or go == FALSE:
        return list(initial)
    accesses, memories = len(code.accesses), len(code.memories)
    with code.block() as scope:
        index = code.register()
        carried = tuple(code.register(x.dtype, irregular=True) for x in initial)
        code.facts = code.facts.within(index, 0, most - 1)
        assume(code, count - Linear.of(index) - 1)
        body = scope.closed(step(Linear.of(index), *map(scalar_of, carried)))
    private, is_counted = code.memories[memories:], go == body.yields[0] == TRUE
    if combiners is None and is_counted:
        found = [combiner_of(body, x, position) for position, x in enumerate(carried, 1)]
        shared = [x for x in code.accesses[accesses:] if x.memory not in private]
        if all(found) and are_apart(shared, index, lambda x: code.depths[x] > code.depth):
            combiners = tuple(filter(None, found))
    is_regular = is_counted and code.irregular.isdisjoint(registers_in([count]))
    typical = max(least * is_counted, min((least + most + 1) // 2, _LONG if is_regular else _SHORT))
    results = tuple(code.register(x.dtype, irregular=True) for x in initial)
    head = results, index, count, go, carried, tuple(initial)
    own = () if combiners is None else tuple(private)
    code.add(Loop(*head, own, body, typical=typical, most=most, combiners=combiners))
    return list(map(scalar_of, results))


def for_each(
    code: Code, shape: Index, visit: Callable[[Index], None], is_independent: bool = True
) -> None:
    """Visit every index in row-major order."""
    if not shape:
        visit(())
        return

    def step(i: Linear) -> list[Scalar]:
        for_each(code, shape[1:], lambda rest: visit((i, *rest)), is_independent)
        return [TRUE]

    if (size := shape[0].known) is not None and (size == 1 or is_tiny(shape)):
        for i in range(size):
            step(Linear.of(i))
    else:
        loop(code, shape[0], step, combiners=() if is_independent else None)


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
    blocks = []
    for holds, write in ((True, yes), (False, no)):
        with code.block() as scope:
            assume_that(code, condition, holds)
            blocks.append(scope.closed(write()))
    pairs = list(zip(blocks[0].yields, blocks[1].yields))
    if _are_quick(blocks):
        for statement in (*blocks[0].statements, *blocks[1].statements):
            assert isinstance(statement, Let)
            code.add(statement)
            code.depths[statement.result] = code.depth
        return [apply(code, Select(), condition, a, b) for a, b in pairs]
    results = tuple(code.register(a.dtype, irregular=True) for a, _ in pairs)
    code.add(Branch(results, condition, *blocks))
    return list(map(scalar_of, results))


def _are_quick(blocks: Sequence[Block]) -> bool:
    statements = [each for block in blocks for each in block.statements]
    return len(statements) <= _SPECULATED and all(
        isinstance(each, Let) and (not isinstance(each.op, Unary | Binary) or each.op.fn in _QUICK)
        for each in statements
    )
