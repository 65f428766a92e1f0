"""Whether accesses may touch the same element, and whether a loop's iterations are independent."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fusery_compiler.ir.linear import Linear, Register, registers_in
from fusery_compiler.ir.procedures import Loop, Memory, Read, walk
from fusery_compiler.planner.procedures.code import Access
from fusery_compiler.planner.procedures.facts import contradict

Varies = Callable[[Register], bool]

_MOST_PAIRS = 2000  # of accesses in one loop, beyond which it stays in order


def may_meet(a: Access, b: Access, *given: Linear) -> bool:
    """Whether they may touch one element while the `given` claims hold."""
    if a.memory is not b.memory:
        return False
    if a.frame is None or a.frame != b.frame:
        return True
    if any((x - y).known for x, y in zip(a.subscripts, b.subscripts)):
        return False
    known = [claim for x in (a, b) for claim in x.facts.about([*x.subscripts, *given])]
    return not contradict([*_equal(a.subscripts, b.subscripts), *given, *known])


def pairs_of(accesses: Iterable[Access]) -> list[tuple[Access, Access]]:
    """Those on one memory of which one writes, each in the order of the text."""
    by_memory: dict[Memory, list[Access]] = defaultdict(list)
    for access in accesses:
        by_memory[access.memory].append(access)
    return [
        (a, b)
        for group in by_memory.values()
        if not all(isinstance(x.statement, Read) for x in group)
        for a, b in itertools.combinations_with_replacement(group, 2)
        if not (isinstance(a.statement, Read) and isinstance(b.statement, Read))
    ]


def never_meet(accesses: Iterable[Access], index: Register, varies: Varies, sign: int) -> bool:
    """Whether no access meets one that follows it in the text: in a later iteration if the sign
    is 1, and in an earlier one if it is -1. `varies` says what changes between iterations."""
    pairs = [(a, b) for a, b in pairs_of(accesses) if not _follow_index(a, b, index, varies)]
    return len(pairs) <= _MOST_PAIRS and not any(_meet(*x, index, varies, sign) for x in pairs)


def _follow_index(a: Access, b: Access, index: Register, varies: Varies) -> bool:
    """The usual case, as of `x[i, j]` and `x[i, k]`, which needs no proof."""
    return a.frame == b.frame and any(
        x == y and list(filter(varies, registers_in([x]))) == [index]
        for x, y in zip(a.subscripts, b.subscripts)
    )


def can_interleave(accesses: Iterable[Access], loop: Loop, row: Loop, varies: Varies) -> bool:
    """Whether no access meets one of a later iteration that would then have overtaken it."""
    position = loop.body.statements.index(row)
    parts = loop.body.statements[:position], [row], loop.body.statements[position + 1 :]
    phases = {each: phase for phase, part in enumerate(parts) for each in walk(part)}

    def overtakes(a: Access, b: Access) -> bool:
        first, second = phases[a.statement], phases[b.statement]
        if first == second == 1:
            return _meet(a, b, loop.index, varies, 1, behind=row.index)
        return second < first and _meet(a, b, loop.index, varies, 1)

    pairs = pairs_of(x for x in accesses if x.statement in phases)
    return len(pairs) <= _MOST_PAIRS and not any(
        overtakes(a, b) or overtakes(b, a) for a, b in pairs
    )


def _meet(
    a: Access, b: Access, index: Register, varies: Varies, sign: int, behind: Register | None = None
) -> bool:
    """b is taken from another iteration, which has its own copy of all that varies, and in which
    the register `behind` is less."""
    if a.frame is None or a.frame != b.frame:
        return True
    signs = {index: sign} | ({behind: -1} if behind else {})
    counters = list(map(Linear.of, signs))
    known, theirs = (x.facts.about([*x.subscripts, *counters]) for x in (a, b))
    varying = dict.fromkeys(filter(varies, registers_in([*counters, *b.subscripts, *theirs])))
    twins = {x: Linear.of(Register(-1 - x.number, x.dtype)) for x in varying}
    known += [claim.at(twins) for claim in theirs]
    known += [(twins[x] - Linear.of(x)) * way - 1 for x, way in signs.items()]
    return not contradict([*_equal(a.subscripts, [x.at(twins) for x in b.subscripts]), *known])


def _equal(first: Sequence[Linear], second: Sequence[Linear]) -> list[Linear]:
    return [claim for x, y in zip(first, second) for claim in (x - y, y - x)]
