"""Which values to record and which to compute again, as a minimum cut."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)


class Price(NamedTuple, Generic[T]):
    """Of the two ways to have a value. Either may be infinite."""

    to_record: float
    to_compute: float
    operands: Iterable[T] = ()  # which computing it needs
    sizes: Iterable[T] = ()  # which either way needs


def cheapest(prices: Mapping[T, Price[T]], wanted: Iterable[T]) -> tuple[list[T], list[T]]:
    """The values to record and those to compute, so that the wanted ones can be had.

    Each value has a vertex where it is made and one where it is had. What flows out of the wanted
    ones, back through the operands, pays either to record a value or to compute it.
    """
    network = _Network()
    for value, price in prices.items():
        network.add((value, "had"), (value, "made"), price.to_record)
        network.add((value, "made"), "paid", price.to_compute)
        for x in price.operands:
            network.add((value, "made"), (x, "had"), math.inf)
        for x in price.sizes:
            network.add((value, "had"), (x, "had"), math.inf)
    reached = network.saturated([(value, "had") for value in wanted], "paid")
    had = [value for value in prices if (value, "had") in reached]
    return (
        [value for value in had if (value, "made") not in reached],
        [value for value in had if (value, "made") in reached],
    )


class _Network:
    def __init__(self) -> None:
        self._spare: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def add(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self._spare[start][end] = capacity
        self._spare[end].setdefault(start, 0)

    def saturated(self, sources: Iterable[Hashable], sink: Hashable) -> set[Hashable]:
        """Send all that fits from the sources. Gives the vertices that they then still reach."""
        stuck: set[Hashable] = set()  # from which no later path can lead to the sink either
        for source in sources:
            while source not in stuck:
                before = self._search(source, sink, stuck)
                if sink in before:
                    self._send(before, sink)
                else:
                    stuck.update(before)
        return stuck

    def _search(
        self, source: Hashable, sink: Hashable, stuck: set[Hashable]
    ) -> dict[Hashable, Hashable]:
        """Breadth first. Gives the vertex from which each was reached."""
        before: dict[Hashable, Hashable] = {source: None}
        queue = [source]
        for vertex in queue:
            for end, spare in self._spare[vertex].items():
                if spare and end not in before and end not in stuck:
                    before[end] = vertex
                    queue.append(end)
            if sink in before:
                break
        return before

    def _send(self, before: Mapping[Hashable, Hashable], end: Hashable) -> None:
        path = []
        while (start := before[end]) is not None:
            path.append((start, end))
            end = start
        amount = min(self._spare[start][end] for start, end in path)
        for start, end in path:
            self._spare[start][end] -= amount
            self._spare[end][start] += amount
