"""Arrays that trade names in each step of a loop, as in `old, new = new, old`, and are written to.

The loop carries what each name holds. How many steps it took then says which array that is.
"""

from collections.abc import Collection, Sequence

from fusery.array import Tensor
from fusery.array.memory import ArrayMemory
from fusery.graph import Node, ops
from fusery.tracing.flow.kinds import is_array
from fusery.tracing.flow.merging import Merger
from fusery.tracing.flow.scopes import Scope

Cycle = list[tuple[int, Tensor]]  # columns and their first arrays. Each gets the next one's.


def cycles(
    merger: Merger, given: Sequence[Tensor], written: Collection[ArrayMemory]
) -> list[Cycle]:
    """`given` are the columns as the last pass got them."""
    numbers = {id(x.storage): index for index, x in enumerate(given)}
    takes, firsts = {}, {}
    for index, column in enumerate(merger.columns):
        first, last = column.values[0], column.values[-1]
        is_whole = is_array(first) and isinstance(first.storage, ArrayMemory)
        if is_whole and is_array(last) and first.node.spec == given[index].storage.value.spec:
            takes[index], firsts[index] = numbers.get(id(last.storage)), first
    found = []
    while takes:
        members, at = [], next(iter(takes))
        while at in takes:
            members.append(at)
            at = takes.pop(at)  # type: ignore[assignment]
        cycle = [(index, firsts[index]) for index in members]
        if at == members[0] and any(x.storage in written for _, x in cycle):
            found.append(cycle)
    return found


def settle(scope: Scope, cycle: Cycle, tensors: list[Tensor], steps: int | Node) -> None:
    """Give each array its last value, and each name its array if that is known."""
    values, period = [tensors[index].node for index, _ in cycle], len(cycle)
    for place, (index, array) in enumerate(cycle):
        if isinstance(steps, int):
            value, tensors[index] = (
                values[(place - steps) % period],
                cycle[(place + steps) % period][1],
            )
        else:
            value, turn = values[place], ops.binary("mod", steps, period)
            for other in range(1, period):
                is_there = ops.compare("eq", turn, other)
                value = ops.select(is_there, values[(place - other) % period], value)
        scope.write(array.storage.memory, value)
