"""Last touches to a procedure."""

from dataclasses import replace

from fusery_compiler.ir.linear import ZERO, Linear, Register, registers_in, scalar_of
from fusery_compiler.ir.procedures import (
    Block,
    Branch,
    Let,
    Loop,
    Read,
    Statement,
    blocks_of,
    changed,
    operands_of,
    walk,
)

_MOST_STEPS = 2**48


def without_dead_code(block: Block, needed: set[Register] | None = None) -> Block:
    needed = set() if needed is None else needed
    needed.update(registers_in(block.yields))
    kept: list[Statement] = []
    for each in reversed(block.statements):
        if isinstance(each, Let | Read) and each.result not in needed:
            continue
        if isinstance(each, Loop):
            kept.append(replace(each, body=without_dead_code(each.body, needed)))
        elif isinstance(each, Branch):
            yes, no = (without_dead_code(x, needed) for x in (each.yes, each.no))
            kept.append(replace(each, yes=yes, no=no))
        else:
            kept.append(each)
        needed.update(registers_in(operands_of(each)))
    return Block(tuple(reversed(kept)), block.yields)


def with_loops_merged(block: Block) -> Block:
    """Two loops that walk every memory as one would become that one, so short rows fill vectors."""
    statements: list[Statement] = []
    for each in block.statements:
        if isinstance(each, Loop):
            loop = replace(each, body=with_loops_merged(each.body))
            statements.append(_merged(loop) or loop)
        elif isinstance(each, Branch):
            statements.append(
                replace(each, yes=with_loops_merged(each.yes), no=with_loops_merged(each.no))
            )
        else:
            statements.append(each)
    return Block(tuple(statements), block.yields)


def _merged(outer: Loop) -> Loop | None:
    inner, *others = outer.body.statements or [None]
    if others or not isinstance(inner, Loop) or (size := inner.count.known) is None:
        return None
    if (
        outer.combiners is None
        or inner.combiners != outer.combiners
        or {outer.order, inner.order} != {"any"}
    ):
        return None
    passed = inner.initial, outer.body.yields[1:]
    if passed != tuple(tuple(map(scalar_of, x)) for x in (outer.carried, inner.results)):
        return None
    sums = [x for each in walk(inner.body.statements) for x in operands_of(each)]
    sums += [x for each in walk([inner]) for held in blocks_of(each) for x in held.yields]
    steps = ((x.factor(outer.index), x.factor(inner.index)) for x in sums if isinstance(x, Linear))
    if any(a != b * size for a, b in steps) or outer.most * size > _MOST_STEPS:
        return None
    body = changed(inner.body, lambda x: x.at({outer.index: ZERO}) if isinstance(x, Linear) else x)
    longer = replace(
        outer, count=outer.count * size, typical=outer.typical * size, most=outer.most * size
    )
    return replace(longer, index=inner.index, carried=inner.carried, body=body)
