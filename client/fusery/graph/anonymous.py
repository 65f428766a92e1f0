"""The form in which a graph is uploaded and shared: without names, nesting or source lines."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusery.errors import FuseryError
from fusery.graph import serialize
from fusery.graph.graph import Binding, Graph
from fusery.graph.node import Node, topological
from fusery.graph.primitives import Gather, Input, Scatter
from fusery.sizes import Dim
from fusery.sizes.effort import remembering
from fusery.sizes.text import renamed


@dataclass(frozen=True)
class Anonymous:
    """Graphs with one hash have the same `data`, in which a node's origin is `node #N`."""

    data: dict[str, Any]
    origins: list[str]  # what each N stands for
    dims: dict[Dim, Dim]  # the user's, for each numbered one

    def restore(self, text: str) -> str:
        """What the service wrote about the graph, in terms of the user's lines and dims."""

        def origin(match: re.Match[str]) -> str:
            number = int(match[1])
            return self.origins[number] if number < len(self.origins) else ""

        return re.sub(
            r"node #(\d+)", lambda match: origin(match) or match[0], renamed(text, self.dims)
        )

    def error(self, problem: dict[str, Any]) -> FuseryError:
        texts = {key: self.restore(text) for key, text in problem.items() if isinstance(text, str)}
        return FuseryError.from_problem(problem | texts)


@remembering()
def anonymize(graph: Graph) -> Anonymous:
    numbered: list[Node] = []
    data = _data(graph, graph.slots, graph.numbered_dims, numbered)
    dims = {new: own for own, new in graph.numbered_dims.items()}
    return Anonymous(data, [node.origin for node in numbered], dims)


def binding_with_lines(graph: Graph) -> Binding:
    """The graph's binding, with the lines for the errors that its anonymous form may raise."""
    if not (graph.has_bodies or any(node.op.raises for node in graph.nodes)):
        return graph.binding
    numbered: list[Node] = []
    _data(graph, graph.slots, graph.numbered_dims, numbered)
    bodies = (body for node in graph.every_node for body in node.op.bodies)
    sized = {node for body in bodies for node in (*body.definitions, *body.conditions.values())}
    lines = (
        (f"node #{i}", node.origin)
        for i, node in enumerate(numbered)
        if node.op.raises or node in sized or isinstance(node.op, Gather | Scatter)
    )
    return replace(graph.binding, lines=tuple(lines))


def _data(
    graph: Graph, inputs: Sequence[Node], dims: Mapping[Dim, int], numbered: list[Node]
) -> dict[str, Any]:
    slots = {node: slot for slot, node in enumerate(inputs)}
    numbers: dict[Node, int] = {}
    written: dict[object, int] = {}
    nodes: list[dict[str, Any]] = []
    for node in topological([*graph.roots, *inputs]):
        attributes = serialize.attributes(node.op.at(dims))
        if isinstance(node.op, Input):
            attributes["name"] = f"slot{slots[node]}"
        operands = [numbers[operand] for operand in node.operands]
        item = {"op": node.op.tag, "operands": operands, "attributes": attributes}
        # The hash does not tell equal nodes from one shared node, so neither may this.
        numbers[node] = written.setdefault(
            node if node.op.distinct else json.dumps(item), len(nodes)
        )
        if numbers[node] == len(nodes):
            nodes.append(item | {"origin": f"node #{len(numbered)}"})
            numbered.append(node)
            if node.op.bodies:
                del nodes[-1]["attributes"]
                nodes[-1]["bodies"] = [_data(x, x.inputs, dims, numbered) for x in node.op.bodies]
    data = {
        **serialize.header(list(numbers)),
        "nodes": nodes,
        "inputs": [numbers[node] for node in inputs],
        "outputs": [numbers[node] for node in graph.outputs],
        "donated": [[output, numbers[node]] for output, node in graph.donated.items()],
    }
    if graph.definitions:
        data["definitions"] = [numbers[node] for node in graph.definitions]
    return data
