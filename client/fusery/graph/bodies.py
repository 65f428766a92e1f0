"""The closed graphs that loops and branches hold."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from fusery.errors import GraphError
from fusery.graph import ops
from fusery.graph.graph import Graph, dims_of, requiring, with_conditions_of
from fusery.graph.node import Made, Node, Primitive, collecting, on_device, origin, topological
from fusery.graph.primitives import (
    Broadcast,
    Constant,
    DefineSize,
    Derivative,
    Input,
    Reshape,
    SizeValue,
)
from fusery.graph.spec import Spec
from fusery.sizes import Condition, Dim, dims_in

Make = Callable[[Node, Primitive, Sequence[Node]], Node]


class Body(Graph):
    """It reads nothing but its inputs, which go by position, and the dims of the graph around it.
    Its own `definitions` give their dims a new value in each run. Bodies compare by structure.

    A copy keeps the `conditions` of the body that it came from, since a pass may drop their nodes.
    """

    finds_definitions = False

    def __init__(
        self, *parts: Any, conditions: Mapping[Condition, Node] | None = None, **named: Any
    ) -> None:
        self._inherited, self._is_copy = dict(conditions or {}), conditions is not None
        if self._is_copy:
            self.conditions = self._inherited
        super().__init__(*parts, **named)

    def replace(self, **changes: Any) -> Self:
        return super().replace(**{"conditions": self.conditions} | changes)

    def substituted(
        self, same: Mapping[Node, Node], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> Self:
        """A copy with these inputs, and with those outputs over the nodes that stand for some."""
        new = dict(same)
        for node in topological([*self.definitions, *outputs], lambda x: x not in same):
            if node not in new:
                new[node] = node.with_operands(new[x] for x in node.operands)
        return self.replace(
            inputs=inputs,
            outputs=[new[node] for node in outputs],
            definitions=[new[node] for node in self.definitions],
            output_names=None,
        )

    @cached_property
    def checked_dims(self) -> frozenset[Dim]:
        """Those of which more is known inside it than outside."""
        sides = (side for each in self.conditions for side in (each.left, each.right))
        return frozenset([*self.defined_dims, *dims_in(sides)])

    @cached_property
    def given_dims(self) -> tuple[Dim, ...]:
        sides = (side for each in self._inherited for side in (each.left, each.right))
        every = dims_in([*dims_of([*self.nodes, *self.inputs]), *sides])
        return tuple(dim for dim in every if dim not in self.defined_dims)

    @cached_property
    def digest(self) -> str:
        own = self.digest_of([*self.inputs, *self.roots], {}, self.inputs)
        return " ".join([own, *map(str, self._inherited)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def at(self, values: Mapping[Dim, int]) -> "Body":
        """With numbers, or other sizes, in place of some dims."""
        if values.keys().isdisjoint(self.every_dim):
            return self
        new: dict[Node, Node] = {}
        with collecting():  # apart, or a region around would check this body's own conditions
            for node in topological([*self.inputs, *self.roots]):
                with origin(node.origin), on_device(node.device):
                    new[node] = node.op.at(values)(*(new[x] for x in node.operands))
        outputs, inputs, definitions = (
            [new[node] for node in nodes] for nodes in (self.outputs, self.inputs, self.definitions)
        )
        conditions = {each.at(values): node for each, node in self.conditions.items()}
        kept = {each: node for each, node in conditions.items() if not each.always_holds}
        return Body(
            outputs, inputs, definitions=definitions, conditions=kept if self._is_copy else None
        )

    def applied(self, operands: Sequence[Node], make: Make | None = None) -> list[Node]:
        """Its outputs as nodes of another graph, in which it then defines fresh dims.
        `make` gives what stands for a node, from it, its primitive and its new operands."""
        new, dims = dict(zip(self.inputs, operands, strict=True)), dict[Dim, int]()
        for node in (node for node in self.nodes if node not in new):
            with origin(node.origin):
                given = [new[x] for x in node.operands]
                if isinstance(node.op, DefineSize):
                    old = node.op.dim
                    dims[old] = fresh = ops.define_size(given[0], old.max, old.min)
                    new[node] = fresh.source
                else:
                    op = node.op.at(dims)
                    new[node] = make(node, op, given) if make else op(*given)
        first, *others = (new[node] for node in self.outputs)
        for condition, node in self._inherited.items():
            with origin(node.origin):
                first = requiring(first, condition.at(dims))
        return [first, *others]


def parameters(specs: Sequence[Spec], first: int = 0) -> list[Node]:
    return [Input(f"parameter #{i}", spec)() for i, spec in enumerate(specs, first)]


def is_parameter(node: Node) -> bool:
    return isinstance(node.op, Input) and node.op.name.startswith("parameter #")


class Region:
    """What a function makes of some parameters, which may also read the nodes around it."""

    def __init__(self, specs: Sequence[Spec], build: Callable[..., Sequence[Node]]) -> None:
        given = parameters(specs)
        with collecting() as made:
            outputs = list(build(*given))
        self._hold(given, made, outputs)

    @staticmethod
    def of(given: Sequence[Node], made: Made, outputs: Sequence[Node]) -> "Region":
        """From a block that has already run."""
        region = object.__new__(Region)
        region._hold(given, made, outputs)
        return region

    def _hold(self, given: Sequence[Node], made: Made, outputs: Sequence[Node]) -> None:
        if not outputs:
            raise GraphError("a loop or a branch must give at least one value")
        self.parameters, self.outputs = list(given), list(outputs)
        if any(node.op.open_sizes() or any(x.spec.is_open for x in node.operands) for node in made):
            with collecting(made):  # the checks hang on the last, since a loop's first is its `go`
                self.outputs = with_conditions_of(made[:], outputs[::-1])[::-1]
        # Only what is made here runs here. An input that is first met here is still the caller's.
        self._inside = {x for x in (*made, *made.nested) if not isinstance(x.op, Input)}
        self._take_in_watched()
        self.definitions: list[Node] = []
        while len(own := self._dims_defined_here()) > len(self.definitions):
            self.definitions = [dim.source for dim in sorted(own, key=lambda dim: dim.serial)]
        outside = (x for x in self._nodes() if x not in self._inside and x not in self.parameters)
        self.captured = [x for x in outside if not is_literal(x)]

    def _take_in_watched(self) -> None:
        """A derivative needs the nodes from its Watch to its results, even if those lie outside."""
        requests = [node for node in self._inside if isinstance(node.op, Derivative)]
        while watched := _watched_by(requests) - self._inside:
            for node in topological(requests):
                if not watched.isdisjoint([node, *node.operands]):
                    watched.add(node)
            self._inside |= watched
            requests = [node for node in self._inside if isinstance(node.op, Derivative)]

    def _nodes(self) -> list[Node]:
        """Those inside, and those outside that they read."""
        return topological([*self.definitions, *self.outputs], self._inside.__contains__)

    def _dims_defined_here(self) -> list[Dim]:
        sizes = (size for node in self._nodes() for size in node.op.open_sizes())
        return [dim for dim in dims_in(sizes) if dim.source in self._inside]

    def closed(self, captured: Sequence[Node]) -> Body:
        """As a body, whose inputs are the parameters and then these, which hold all it captured."""
        new = {x: Input(f"captured{i}", x.spec)() for i, x in enumerate(captured)}
        inputs = [*self.parameters, *new.values()]
        for node in self._nodes():
            if node not in new:
                new[node] = node.with_operands(new.get(x, x) for x in node.operands)
        definitions = [new[node] for node in self.definitions]
        return Body([new[node] for node in self.outputs], inputs, definitions=definitions)


def _watched_by(nodes: Sequence[Node]) -> set[Node]:
    return {x for n in nodes if isinstance(n.op, Derivative) for x in n.op.watched(n.operands)}


def is_literal(node: Node) -> bool:
    """It is copied into a body, where passes can then see its value."""
    if isinstance(node.op, Broadcast | Reshape):
        return is_literal(node.operands[0])
    return isinstance(node.op, SizeValue) or (isinstance(node.op, Constant) and node.spec.size == 1)
