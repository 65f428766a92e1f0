"""Values that have to be known at import: shapes, axes, counts and conditions.

They are computed only when a rule asks for them. So shape arithmetic never reaches the graph,
while a mask that is built from a shape stays a formula and does not become a large constant.
"""

from collections.abc import Container, Iterator, Mapping
from enum import IntEnum

from fusery.errors import UnsupportedError
from fusery.graph import Node
from fusery.graph.graph import input_of
from fusery.graph.interpreter import evaluate
from fusery.graph.primitives import Input
from fusery.graph.spec import Array


class Dependence(IntEnum):
    """The least predictable thing that a value depends on."""

    LITERAL = 0
    SCALAR = 1  # an initializer without axes, which is how some exporters write literals
    WEIGHT = 2
    GIVEN = 3  # an input that the backend may specialise on
    RUN_TIME = 4


def _unvisited(root: Node, visited: Container[Node]) -> Iterator[Node]:
    """The nodes behind `root`, operands first. The caller adds each one to `visited`."""
    stack = [root]
    while stack:
        node = stack[-1]
        if node in visited:
            stack.pop()
        elif waiting := [x for x in node.operands if x not in visited]:
            stack += waiting
        else:
            yield node


class StaticValues:
    def __init__(self) -> None:
        self._offered: dict[Node, Array] = {}
        self._dependences: dict[Node, Dependence] = {}
        self._values: dict[Node, Array] = {}
        self._peeked: dict[Node, Array] = {}

    def offer(self, node: Node, value: Array, dependence: Dependence) -> None:
        """Make the value of an input available, should anything static depend on it."""
        self._offered[node], self._dependences[node] = value, dependence

    @property
    def relied_on(self) -> Mapping[Node, Array]:
        """The inputs whose values the graph now takes for granted."""
        return {node: value for node, value in self._offered.items() if node in self._values}

    def dependence(self, root: Node) -> Dependence:
        for node in _unvisited(root, self._dependences):
            own = Dependence.RUN_TIME if isinstance(node.op, Input) else Dependence.LITERAL
            self._dependences[node] = max([own, *(self._dependences[x] for x in node.operands)])
        return self._dependences[root]

    def peek(self, node: Node) -> Array | None:
        """The value of a literal, to choose a better form by. Call `value` to rely on it."""
        return (
            self._compute(node, self._peeked)
            if self.dependence(node) <= Dependence.SCALAR
            else None
        )

    def value(self, node: Node, what: str, limit: Dependence = Dependence.GIVEN) -> Array:
        if self.dependence(node) > limit:
            while node.operands:
                node = max(node.operands, key=self.dependence)
            name = input_of(node).name
            raise UnsupportedError(f"{what} must be known at import, but depends on input '{name}'")
        return self._compute(node, self._values)

    def _compute(self, root: Node, values: dict[Node, Array]) -> Array:
        for node in _unvisited(root, values):
            if node in self._offered:
                values[node] = self._offered[node]
            else:
                # Cut off from its history, so that the interpreter does not walk that again.
                leaves = [Node(x.op, (), x.spec) for x in node.operands]
                known = {leaf: values[x] for leaf, x in zip(leaves, node.operands)}
                [values[node]] = evaluate([node.with_operands(leaves)], known)
        return values[root]
