"""Numbers for values that last from pass to pass, so that a diff shows only what has changed."""

from collections import Counter
from collections.abc import Iterable, Iterator

from fusery.documents import Data
from fusery.graph import Graph, Node, dump, topological
from fusery.graph.primitives import Input


class Numbering:
    """A pass remakes every node after one that it changes, but keeps its origin, op and type."""

    def __init__(self, slots: tuple[Node, ...]) -> None:
        self._slots = {node: slot for slot, node in enumerate(slots)}
        self._numbers: dict[object, int] = {}

    def of(self, graph: Graph) -> dict[Node, int]:
        seen: Counter[object] = Counter()
        numbers = {}
        for node, _ in _walk(graph, self._slots):
            likeness = node.origin, dump.label(node), node.spec
            seen[likeness] += 1
            numbers[node] = self._numbers.setdefault((likeness, seen[likeness]), len(self._numbers))
        return numbers

    def describe(self, graph: Graph) -> Data:
        numbers = self.of(graph)
        values = []
        for node, depth in dict(_walk(graph, self._slots)).items():
            value: Data = {
                "id": numbers[node],
                "op": "parameter" if depth and isinstance(node.op, Input) else dump.label(node),
                "operands": [numbers[x] for x in node.operands],
                "type": str(node.spec),
                "origin": node.origin,
                "device": node.device,
                "slot": self._slots.get(node),
            }
            returns = [[numbers[x] for x in body.outputs] for body in node.op.bodies]
            values.append(
                value | ({"depth": depth, "returns": returns} if depth or returns else {})
            )
        return {"values": values, "outputs": [numbers[node] for node in graph.outputs]}


def _walk(graph: Graph, inputs: Iterable[Node], depth: int = 0) -> Iterator[tuple[Node, int]]:
    """Each node with the number of bodies around it. Those of its own follow it."""
    for node in topological([*inputs, *graph.roots]):
        yield node, depth
        for body in node.op.bodies:
            yield from _walk(body, body.inputs, depth + 1)
