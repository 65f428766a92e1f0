"""Arrays that trade names in a loop's steps, as in `old, new = new, old`, and are written to.

The loop carries what each name holds, and a tag that says which array that is. After the loop, each
array gets its last value from the name that has its tag.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusery.array import Tensor
from fusery.array.memory import ArrayMemory
from fusery.graph import Node, ops
from fusery.tracing.flow.branches import is_cheap
from fusery.tracing.flow.kinds import is_array
from fusery.tracing.flow.merging import Merger
from fusery.tracing.flow.scopes import Scope

# Whose array a name has after a step: a column's, or by a condition one of two such.
Source = int | tuple[Node, Any, Any]

_CONDITIONS = 6


@dataclass(frozen=True)
class Swaps:
    arrays: dict[int, Tensor]  # that some columns start with
    sources: dict[int, Source]

    @staticmethod
    def of(
        scope: Scope,
        merger: Merger,
        given: Sequence[Tensor],
        written: Collection[ArrayMemory],
        nested: set[Node],
    ) -> "Swaps":
        """`given` are the columns as the last pass got them. `nested` nodes may not have run."""
        numbers = {id(x.storage): index for index, x in enumerate(given)}

        def source_of(storage: Any) -> Source | None:
            if id(storage) in numbers or storage not in scope.session.choices:
                return numbers.get(id(storage))
            condition, *arms = scope.session.choices[storage]
            yes, no = map(source_of, arms)
            is_at_hand = None not in (yes, no) and is_cheap(condition, nested)
            return (condition, yes, no) if is_at_hand else None

        arrays, sources = {}, {}
        for index, column in enumerate(merger.columns):
            first, last = column.values[0], column.values[-1]
            is_whole = is_array(first) and isinstance(first.storage, ArrayMemory)
            if is_whole and is_array(last) and first.node.spec == column.kind.spec:
                source = source_of(last.storage)
                if first.storage in written and source is not None:
                    arrays[index], sources[index] = first, source
        conditions = list({x for source in sources.values() for x in _conditions(source)})
        if len(conditions) > _CONDITIONS:
            return Swaps({}, {})
        cases = itertools.product((True, False), repeat=len(conditions))
        found = (
            [_taken(x, dict(zip(conditions, case))) for x in sources.values()] for case in cases
        )
        loses_none = all(sorted(each) == list(sources) for each in found)
        return Swaps(arrays, sources) if loses_none else Swaps({}, {})

    def first_tags(self) -> list[Node]:
        return [ops.constant(index) for index in self.arrays]

    def next_tags(self, tags: Sequence[Node]) -> list[Node]:
        by_column = dict(zip(self.arrays, tags))

        def tag_of(source: Source) -> Node:
            if isinstance(source, int):
                return by_column[source]
            return ops.select(source[0], tag_of(source[1]), tag_of(source[2]))

        return list(map(tag_of, self.sources.values()))

    def after(self, steps: int) -> dict[int, int] | None:
        """Each column's tag after so many steps, if no condition decides it."""
        step = {i: x for i, x in self.sources.items() if isinstance(x, int)}
        tags = {index: index for index in step}
        while steps > 0 and len(step) == len(self.sources):
            tags = {i: tags[step[i]] for i in step} if steps % 2 else tags
            step, steps = {i: step[step[i]] for i in step}, steps // 2
        return tags if len(step) == len(self.sources) else None

    def settle(self, scope: Scope, tensors: list[Tensor], known: dict[int, int]) -> None:
        """Give each array its last value, and each name its array."""
        for index, tag in known.items():
            scope.write(self.arrays[tag].storage.memory, tensors[index].node)
            tensors[index] = self.arrays[tag]

    def select(self, scope: Scope, tensors: Sequence[Tensor], tags: Sequence[Node]) -> None:
        """Give each array its last value, where only the program knows the tags."""
        for index, array in self.arrays.items():
            value = tensors[index].node
            for other, tag in zip(self.arrays, tags):
                if other != index and (held := tensors[other].node).spec == value.spec:
                    value = ops.select(ops.compare("eq", tag, index), held, value)
            scope.write(array.storage.memory, value)


def _conditions(source: Source) -> list[Node]:
    if isinstance(source, int):
        return []
    return [source[0], *_conditions(source[1]), *_conditions(source[2])]


def _taken(source: Source, case: Mapping[Node, bool]) -> int:
    while not isinstance(source, int):
        source = source[1] if case[source[0]] else source[2]
    return source
