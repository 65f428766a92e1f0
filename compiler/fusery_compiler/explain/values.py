"""Numbers for values that last from pass to pass, so that a diff shows only what has changed."""

from collections import Counter

from fusery.documents import Data
from fusery.graph import Graph, Node, dump, topological


class Numbering:
    """A pass remakes every node after one that it changes, but keeps its origin, op and type."""

    def __init__(self, slots: tuple[Node, ...]) -> None:
        self._slots = {node: slot for slot, node in enumerate(slots)}
        self._numbers: dict[object, int] = {}

    def of(self, graph: Graph) -> dict[Node, int]:
        seen: Counter[object] = Counter()
        numbers = {}
        for node in topological([*self._slots, *graph.roots]):
            likeness = node.origin, dump.label(node), node.spec
            seen[likeness] += 1
            numbers[node] = self._numbers.setdefault((likeness, seen[likeness]), len(self._numbers))
        return numbers

    def describe(self, graph: Graph) -> Data:
        numbers = self.of(graph)
        values = [
            {
                "id": number,
                "op": dump.label(node),
                "operands": [numbers[x] for x in node.operands],
                "type": str(node.spec),
                "origin": node.origin,
                "device": node.device,
                "slot": self._slots.get(node),
            }
            for node, number in numbers.items()
        ]
        return {"values": values, "outputs": [numbers[node] for node in graph.outputs]}
