"""Whether accesses may touch the same element, and whether a loop's iterations are independent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fusery_compiler.ir.linear import Linear, Register, registers_in
from fusery_compiler.ir.procedures import Memory, Read
from fusery_compiler.planner.procedures.code import Access
from fusery_compiler.planner.procedures.facts import contradict

_MOST_PAIRS = 2000  # of accesses in one loop, beyond which it stays in order


def may_meet(a: Access, b: Access, *given: Linear) -> bool:
    """Whether they may touch one element while the `given` claims hold."""
    if a.memory is not b.memory:
        return False
    if a.frame is None or a.frame != b.frame:
        return True
    known = [claim for x in (a, b) for claim in x.facts.about([*x.subscripts, *given])]
    return not contradict([*_equal(a.subscripts, b.subscripts), *given, *known])


def are_apart(
    accesses: Iterable[Access], index: Register, varies: Callable[[Register], bool]
) -> bool:
    """Whether no iteration touches an element that another writes."""
    by_memory: dict[Memory, list[Access]] = defaultdict(list)
    for access in accesses:
        by_memory[access.memory].append(access)
    pairs = [
        (a, b)
        for group in by_memory.values()
        for i, a in enumerate(group)
        if not isinstance(a.statement, Read)
        for j, b in enumerate(group)
        if j >= i or isinstance(b.statement, Read)
    ]
    pairs = [(a, b) for a, b in pairs if not _follow_index(a, b, index, varies)]
    return len(pairs) <= _MOST_PAIRS and not any(_meet_across(*x, index, varies) for x in pairs)


def _follow_index(
    a: Access, b: Access, index: Register, varies: Callable[[Register], bool]
) -> bool:
    """The usual case, as of `x[i, j]` and `x[i, k]`, which needs no proof."""
    return a.frame == b.frame and any(
        x == y and list(filter(varies, registers_in([x]))) == [index]
        for x, y in zip(a.subscripts, b.subscripts)
    )


def _meet_across(a: Access, b: Access, index: Register, varies: Callable[[Register], bool]) -> bool:
    """b is taken from another iteration, which has its own copy of all that varies."""
    if a.frame is None or a.frame != b.frame:
        return True
    ours = Linear.of(index)
    known, theirs = (x.facts.about([*x.subscripts, ours]) for x in (a, b))
    varying = dict.fromkeys(filter(varies, registers_in([ours, *b.subscripts, *theirs])))
    twins = {x: Linear.of(Register(-1 - x.number, x.dtype)) for x in varying}
    known += [claim.at(twins) for claim in theirs]
    known += _equal(a.subscripts, [x.at(twins) for x in b.subscripts])
    distance = twins[index] - ours
    return not all(contradict([distance * sign - 1, *known]) for sign in (1, -1))


def _equal(first: Sequence[Linear], second: Sequence[Linear]) -> list[Linear]:
    return [claim for x, y in zip(first, second) for claim in (x - y, y - x)]
