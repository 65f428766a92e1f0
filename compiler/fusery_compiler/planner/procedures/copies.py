"""Writing one array into the place of another, with a temporary only where they overlap."""

import itertools
from collections.abc import Mapping, Sequence

from fusery_compiler.ir.linear import ONE, ZERO, Linear
from fusery_compiler.ir.procedures import Swap
from fusery_compiler.planner.procedures import arrays
from fusery_compiler.planner.procedures.arrays import Array, at, put
from fusery_compiler.planner.procedures.code import Access, Code, Index
from fusery_compiler.planner.procedures.control import for_each, is_tiny
from fusery_compiler.planner.procedures.dependence import may_meet
from fusery_compiler.planner.procedures.scalars import assume

SMALL = 32  # elements, which are quicker to copy than to reach through a pointer that changes


def stored(code: Code, x: Array) -> Array:
    """A copy in a new memory."""
    copy = arrays.blank(code, x.dtype, x.shape)
    fill(code, copy, x)
    return copy


def fill(code: Code, target: Array, x: Array) -> None:
    """No element of x may read one of the target but its own."""
    order = arrays.memory_order(target)

    def visit(ordered: Index) -> None:
        index = tuple(ordered[order.index(axis)] for axis in range(len(order)))
        put(code, target, index, at(code, x, index))

    for_each(code, tuple(target.shape[axis] for axis in order), visit)


def assign(code: Code, target: Array, x: Array) -> None:
    if x.region == target.region:
        return
    if is_tiny(target.shape):
        ranges = [map(Linear.of, range(size.constant)) for size in target.shape]
        for index, value in [(index, at(code, x, index)) for index in itertools.product(*ranges)]:
            put(code, target, index, value)
    else:
        fill(code, target, stored(code, x) if reads_ahead(code, x, target) else x)


def overlaps(code: Code, x: Array, target: Array) -> bool:
    """Whether x may read an element of a view."""
    if x.memories.isdisjoint(target.memories):
        return False
    (_, reads), (_, (write,)) = _tried(code, x), _tried(code, arrays.renewed(code, target))
    return any(may_meet(read, write) for read in reads)


def reads_ahead(code: Code, x: Array, target: Array) -> bool:
    """Whether an element of x may read one of the target other than its own."""
    if x.memories.isdisjoint(target.memories):
        return False
    (ours, reads), (theirs, (write,)) = _tried(code, x), _tried(code, arrays.renewed(code, target))
    gaps = [(a - b) * sign - 1 for a, b in zip(ours, theirs) if a != b for sign in (1, -1)]
    return any(may_meet(read, write, gap) for read in reads for gap in gaps)


def _tried(code: Code, x: Array) -> tuple[Index, list[Access]]:
    """Any index, and what is read for that element."""
    with code.trial() as accesses:
        index = tuple(ZERO if size == ONE else Linear.of(code.register()) for size in x.shape)
        for i, size in zip(index, x.shape):
            assume(code, i)
            assume(code, size - i - 1)
        at(code, x, index)
    return index, accesses


def settle(code: Code, homes: Sequence[Array], values: Sequence[Array]) -> None:
    """Bring each value to its home, all at once: a value may read any of the homes."""
    pending = {home: x for home, x in zip(homes, values) if x.region != home.region}
    taken = {memory for home in homes if home not in pending for memory in home.memories}
    while home := _first_free(code, pending):
        assign(code, home, pending.pop(home))
        taken |= home.memories
    for home, x in pending.items():
        if not _can_swap(code, home, x) or x.memories <= taken:
            pending[home] = x = stored(code, x)
        taken |= x.memories
    swaps = {}
    for home, x in pending.items():
        if _can_swap(code, home, x):
            (first,), (second,) = home.memories, x.memories
            swaps[first] = second
        else:
            fill(code, home, x)
    while swaps:
        first, second = swaps.popitem()
        if first is not second:
            code.add(swap := Swap(first, second))
            code.accesses += [Access(x, None, (), code.facts, swap) for x in (first, second)]
            swaps = {home: second if x is first else x for home, x in swaps.items()}


def _first_free(code: Code, pending: Mapping[Array, Array]) -> Array | None:
    """A home that is best written where it is, and that no other value needs."""
    for home, x in pending.items():
        others = (y for other, y in pending.items() if other is not home)
        swaps = _is_movable(code, home) and (_can_swap(code, home, x) or reads_ahead(code, x, home))
        if not swaps and not any(overlaps(code, y, home) for y in others):
            return home
    return None


def _is_movable(code: Code, x: Array) -> bool:
    return x.is_writable and x.is_whole and arrays.capacity(code, x.shape) > SMALL


def _can_swap(code: Code, home: Array, x: Array) -> bool:
    sizes = {memory.size for memory in home.memories | x.memories}
    return _is_movable(code, home) and _is_movable(code, x) and len(sizes) == 1
