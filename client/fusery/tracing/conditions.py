"""What a finished trace asks of its open sizes."""

import keyword
import re
from collections.abc import Iterable, Sequence

from fusery import sizes
from fusery.graph import Graph, Node
from fusery.graph.gradients import substitute
from fusery.graph.graph import with_conditions_of
from fusery.graph.integers import DEFAULT_BOUND
from fusery.graph.primitives import Cast, Input, Reshape
from fusery.sizes import Condition, Dim


def settle(outputs: list[Node], made: Sequence[Node]) -> list[Node]:
    """The outputs, with all conditions checked, and plain names and tight bounds for dims."""
    if not outputs or not any(node.op.sized and node.op.open_sizes() for node in made):
        return outputs
    graph = Graph(outputs := with_conditions_of(made, outputs))
    return substitute(graph, {}, _redefined(graph)) if graph.definitions else outputs


def _redefined(graph: Graph) -> dict[Dim, Dim]:
    names = {dim.name for dim in graph.given_dims}
    new = {}
    for dim, definition in graph.defined_dims.items():
        name = _name_of(definition) if dim.name == f"size{dim.serial}" else dim.name
        while name in names:
            name += "_"
        names.add(name)
        high = _implied_bound(dim, graph.conditions) if dim.max == DEFAULT_BOUND else dim.max
        new[dim] = Dim(name, max(high, dim.min), dim.min)
    return new


def _name_of(definition: Node) -> str:
    """That of the input that it is, or else of the line that first needed it."""
    node = definition.operands[0]
    while isinstance(node.op, Cast | Reshape):
        node = node.operands[0]
    name = node.op.name if isinstance(node.op, Input) else ""
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return name
    return f"size_in_line_{re.sub('[^0-9]', '', definition.origin.rpartition(':')[2])}"


def _implied_bound(dim: Dim, conditions: Iterable[Condition]) -> int:
    """Beyond this a condition fails anyway, as when a slice leaves its array."""
    bound = dim.max
    for condition in conditions:
        for margin in (condition.margin, -condition.margin)[: 1 + (condition.relation == "==")]:
            scale, rest = sizes.divide(margin, dim)
            if not sizes.is_open(scale) and scale < 0:
                bound = min(bound, sizes.largest(rest) // -scale)
    return bound
