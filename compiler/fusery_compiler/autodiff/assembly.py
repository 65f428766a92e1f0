"""Making a graph of nodes, some of which have been given a replacement since they were made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusery.graph import Node, Spec
from fusery.graph.bodies import Body
from fusery.graph.dependence import definitions_for
from fusery.graph.primitives import DefineSize, Input
from fusery.sizes import Dim


class CycleError(Exception):
    """The replacements make some nodes need each other."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes


def parameters(name: str, specs: Iterable[Spec]) -> list[Node]:
    return [Input(f"{name}{i}", spec)() for i, spec in enumerate(specs)]


def definitions_among(nodes: Iterable[Node]) -> dict[Dim, Node]:
    return {node.op.dim: node for node in nodes if isinstance(node.op, DefineSize)}


def needs_of(
    definitions: Mapping[Dim, Node], instead: Mapping[Node, Node]
) -> Callable[[Node], list[Node]]:
    """A function from a node to those that must be computed before it."""

    def needs(node: Node) -> list[Node]:
        if node in instead:
            return [instead[node]]
        return [*definitions_for(node, definitions), *node.operands]

    return needs


def in_order(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    done: dict[Node, None] = {}
    path: dict[Any, Any] = {None: iter(roots)}
    while path:
        for node in next(reversed(path.values())):
            if node in path:
                raise CycleError(list(path)[list(path).index(node) :])
            if node not in done:
                path[node] = iter(needs(node))
                break
        else:
            done[path.popitem()[0]] = None
    return list(done)[:-1]


def rebuilt(
    roots: Sequence[Node], definitions: Mapping[Dim, Node], instead: Mapping[Node, Node]
) -> tuple[list[Node], list[Node]]:
    """The roots, and the definitions that they need, in an order in which those can run."""
    new: dict[Node, Node] = {}
    for node in in_order(roots, needs_of(definitions, instead)):
        if node in instead:
            new[node] = new[instead[node]]
        else:
            new[node] = node.with_operands(new[x] for x in node.operands)
    return [new[node] for node in roots], list(definitions_among(new.values()).values())


def body_of(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    definitions: Mapping[Dim, Node],
    instead: Mapping[Node, Node] | None = None,
) -> Body:
    new, defining = rebuilt(outputs, definitions, instead or {})
    return Body(new, inputs, definitions=defining)
