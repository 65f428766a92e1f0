"""A whole program: its nodes, and how a caller's values reach them."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, cast

from fusery.documents import expect, parse_json, since, version_for
from fusery.errors import FormatError, GraphError
from fusery.graph import dump, ops, serialize
from fusery.graph.node import Node, origin, topological
from fusery.graph.primitives import Conv, DefineSize, Derivative, Input, MatMul, Result, Watch
from fusery.graph.spec import Array, Spec
from fusery.sizes import Condition, Dim, dims_in, is_open, text
from fusery.sizes.effort import remembering
from fusery.sizes.solving import Solver
from fusery.trees import LEAF, Tree, named_tuple

_UPDATES_VERSION = 4  # of the formats, with outputs that a call does not return


class HasNode(Protocol):
    @property
    def node(self) -> Node: ...


@dataclass(frozen=True)
class Port:
    """One named input, and the artifact's slot for it. An input that nothing reads has none."""

    name: str
    spec: Spec
    weight: bool
    slot: int | None


@dataclass(frozen=True)
class Binding:
    """The names and nesting that an artifact, which knows only numbered slots, leaves out."""

    inputs: tuple[Port, ...]  # in call order
    outputs: tuple[str, ...]
    arguments: Tree | None = None  # how the positional arguments nest; None if they do not
    results: Tree | None = None  # None for one array, or a flat tuple of several
    dims: tuple[Dim, ...] = since(2, ())  # the artifact's, under the user's names
    lines: tuple[tuple[str, str], ...] = since(3, ())  # the user's, for each node that may raise
    description: str = since(4, "")  # the graph's

    @property
    def version(self) -> int:
        """Of the formats that hold one, the first that can."""
        own = _UPDATES_VERSION if self.returned < len(self.outputs) else 1
        return max([own, version_for([self]), *(port.spec.version for port in self.inputs)])

    @property
    def returned(self) -> int:
        """How many outputs a call returns. The rest only update donated inputs."""
        return self.results.size if self.results else len(self.outputs)

    @property
    def nesting(self) -> Tree | None:
        """That of `results`. A flat tuple has its outputs' names, unless those are numbers."""
        names = self.outputs[: self.returned]
        if self.results == Tree(tuple, (LEAF,) * len(names)) and names != numbered(len(names)):
            return Tree(named_tuple(names), (LEAF,) * len(names))
        return self.results

    def to_data(self) -> dict[str, Any]:
        return {
            "inputs": [{**vars(port), "spec": port.spec.to_data()} for port in self.inputs],
            "outputs": list(self.outputs),
            "arguments": self.arguments and self.arguments.to_data(),
            "results": self.results and self.results.to_data(),
            **({"dims": list(map(text.to_data, self.dims))} if self.dims else {}),
            **({"lines": list(map(list, self.lines))} if self.lines else {}),
            **({"description": self.description} if self.description else {}),
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Binding":
        return Binding(
            tuple(Port(**{**p, "spec": Spec.from_data(p["spec"])}) for p in data["inputs"]),
            tuple(data["outputs"]),
            data["arguments"] and Tree.from_data(data["arguments"]),
            data["results"] and Tree.from_data(data["results"]),
            dims_from_data(data.get("dims", [])),
            tuple((expect(node, str), expect(line, str)) for node, line in data.get("lines", [])),
            expect(data.get("description", ""), str),
        )


def numbered(count: int) -> tuple[str, ...]:
    """The names of outputs that have no others."""
    return tuple(f"output_{index}" for index in range(count))


def dims_from_data(data: Any) -> tuple[Dim, ...]:
    found = list(map(text.from_data, data))
    if found != dims_in(found):
        raise FormatError("expected a list of different dims")
    return tuple(dims_in(found))


def fits(results: Tree | None, count: int, donated: Container[int]) -> bool:
    """Whether each of so many outputs is either among the results or an update in place."""
    size = results.size if results else count
    return size <= count and all(index in donated for index in range(size, count))


def input_of(node: Node) -> Input:
    return cast(Input, node.op)


def conditions_of(node: Node) -> list[Condition]:
    own = node.op.conditions(*[x.spec for x in node.operands])
    return [*own, *(Condition(0, "<=", size) for size in node.shape if is_open(size))]


def _as_node(value: Node | HasNode) -> Node:
    node = getattr(value, "node", value)
    if not isinstance(node, Node):
        raise GraphError(
            f"a graph is made of nodes, not {type(value).__name__}",
            hint="start from fy.parameter, or use fy.trace",
        )
    return node


class Graph:
    """An immutable program.

    `inputs` gives the order of a call's arguments; without it, that is the order in which they
    were made. `weights` holds the values of the inputs that are weights, and is never uploaded.
    `frozen` names those that are not to be trained.
    `donated` maps the index of an output to the input whose memory it takes over. The last of
    those outputs may lie beyond `results`, and a call then does not return them. Such an input
    with a value in `weights` is *state*: the loaded program keeps it, and no call passes it.
    `definitions` give their values to the dims that depend on data, each before its first use.
    Those of the dims that `ops.define_size` made are found without being listed.
    `description` is a front end's own text about the inputs and outputs. It goes where names go.
    """

    finds_definitions = True

    def __init__(
        self,
        outputs: Iterable[Node | HasNode],
        inputs: Iterable[Node | HasNode] | None = None,
        *,
        weights: Mapping[str, Array] | None = None,
        frozen: Iterable[str] = (),
        output_names: Sequence[str] | None = None,
        donated: Mapping[int, Node] | None = None,
        arguments: Tree | None = None,
        results: Tree | None = None,
        definitions: Iterable[Node] = (),
        description: str = "",
    ) -> None:
        single = isinstance(outputs, Node) or hasattr(outputs, "node")
        self.outputs = tuple(map(_as_node, cast(Any, [outputs]) if single else outputs))
        self.definitions = tuple(definitions)
        if self.finds_definitions:
            self.definitions, self.nodes = _with_definitions(self.definitions, self.outputs)
        else:
            self.nodes = tuple(topological(self.roots))
        self.donated = dict(sorted((donated or {}).items()))
        read = [node for node in self.nodes if isinstance(node.op, Input)]
        self.slots = tuple(dict.fromkeys([*read, *self.donated.values()]))
        if not all(isinstance(node.op, Input) for node in self.slots):
            raise GraphError("only an input can be donated")
        if inputs is None:
            inputs = sorted(self.slots, key=lambda node: input_of(node).serial)
        self.inputs = tuple(map(_as_node, inputs))
        held = [node.op for node in self.inputs if isinstance(node.op, Input)]
        self.weights = {op.name: op.value for op in held if op.value is not None}
        self.weights.update(weights or {})
        count = len(self.outputs)
        self.output_names = numbered(count) if output_names is None else tuple(output_names)
        self.frozen = frozenset(frozen)
        self.arguments, self.results, self.description = arguments, results, description
        self._check()

    def _check(self) -> None:
        if not all(isinstance(node.op, Input) for node in self.inputs):
            raise GraphError("a graph's inputs must be input nodes")
        if missing := [input_of(node).name for node in set(self.slots) - set(self.inputs)]:
            raise GraphError(f"the graph reads '{min(missing)}', which is not among its inputs")
        for name, count in Counter(input_of(node).name for node in self.inputs).items():
            if count > 1:
                raise GraphError(f"{count} inputs are named '{name}'", hint="rename one")
        count = len(self.outputs)
        if len(self.output_names) != count or not fits(self.results, count, self.donated):
            raise GraphError(f"the names or nesting of the outputs do not fit {count} outputs")
        passed = sum(not input_of(node).weight for node in self.inputs)
        if self.arguments and self.arguments.size != passed:
            raise GraphError(f"the nesting of the arguments does not fit {passed} inputs")
        if len(set(self.donated.values())) != len(self.donated):
            raise GraphError("one input is donated to two outputs")
        for index, node in self.donated.items():
            if not 0 <= index < count or self.outputs[index].spec != node.spec:
                raise GraphError(f"output {index} cannot take over an input of type {node.spec}")
            if input_of(node).weight:
                raise GraphError(f"weight '{input_of(node).name}' is fixed and cannot be donated")
        for node in self.nodes:
            watched = node.op.watched(node.operands) if isinstance(node.op, Derivative) else ()
            if not all(isinstance(x.op, Watch) for x in watched):
                raise GraphError("a gradient must be taken by a watch node", where=node.origin)
        self._check_results()
        self._check_dims()

    def _check_results(self) -> None:
        for node in self.nodes:
            if isinstance(node.op, Result):
                index, results = node.op.index, node.operands[0].op.results
                if not 0 <= index < len(results) or results[index] != node.spec:
                    raise GraphError(
                        f"there is no result {index} of {node.spec}", where=node.origin
                    )
            elif any(x.op.bodies for x in node.operands):
                raise GraphError("only a result may read a loop or a branch", where=node.origin)
        if any(node.op.bodies for node in self.outputs):
            raise GraphError("a loop or a branch is no output, but its results may be")

    def _check_dims(self) -> None:
        for name, count in Counter(dim.name for dim in self.dims).items():
            if count > 1:
                raise GraphError(
                    f"{count} dims with different bounds are named '{name}'", hint="rename one"
                )
        used: set[Dim] = set()
        for node in self.nodes if self.definitions else ():
            if isinstance(node.op, DefineSize) and node.op.dim in used:
                message = f"{node.op.dim} is defined twice, or is used before its definition"
                raise GraphError(message, where=node.origin)
            used.update(dims_in(node.op.open_sizes()))
        defining = [node for node in self.nodes if isinstance(node.op, DefineSize)]
        if defining != list(self.definitions):
            raise GraphError("the definitions must list every node that defines a size, in order")

    def check_dims_are_given(self) -> None:
        """Refuse a graph that no call could run. A service cannot, as it sees no unread input."""
        Solver([node.shape for node in self.inputs], []).require(self.given_dims)

    @property
    def roots(self) -> tuple[Node, ...]:
        """All that a call must compute."""
        return *self.definitions, *self.outputs

    @property
    def updates(self) -> dict[str, int]:
        """For each input that is updated without being returned, the index of its new value."""
        returned = self.results.size if self.results else len(self.outputs)
        return {input_of(x).name: index for index, x in self.donated.items() if index >= returned}

    @cached_property
    def has_bodies(self) -> bool:
        return any(node.op.bodies for node in self.nodes)

    @cached_property
    def every_node(self) -> tuple[Node, ...]:
        """Its nodes, with those of each loop's or branch's bodies just before that node."""
        if not self.has_bodies:
            return self.nodes
        found: list[Node] = []
        for node in self.nodes:
            found += [*(x for body in node.op.bodies for x in body.every_node), node]
        return tuple(found)

    @cached_property
    def multiplies_bytes(self) -> bool:
        """Whether it has a product of integers, or any product and weights that are bytes."""
        kinds = {node.spec.kind for node in self.every_node if isinstance(node.op, MatMul | Conv)}
        weights = (port.spec for port in self.binding.inputs if port.weight)
        has_bytes = any(spec.kind in "iu" and spec.dtype.itemsize == 1 for spec in weights)
        return bool(kinds - {"f"} or (kinds and has_bytes))

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return *self.given_dims, *self.defined_dims

    @cached_property
    def given_dims(self) -> tuple[Dim, ...]:
        """Those that follow from a call's shapes, in an order that their names do not change."""
        every = dims_of([*self.nodes, *self.slots])
        return tuple(dim for dim in every if dim not in self.defined_dims)

    @cached_property
    def defined_dims(self) -> dict[Dim, Node]:
        return {node.op.dim: node for node in self.definitions if isinstance(node.op, DefineSize)}

    @cached_property
    def every_dim(self) -> tuple[Dim, ...]:
        """With those that its loops and branches define for themselves."""
        inner = (dim for node in self.nodes for body in node.op.bodies for dim in body.every_dim)
        return tuple(dict.fromkeys([*self.dims, *inner]))

    @cached_property
    def numbered_dims(self) -> dict[Dim, Dim]:
        """Each dim as a service sees it."""
        return {dim: Dim(f"d{i}", dim.max, dim.min) for i, dim in enumerate(self.every_dim)}

    @cached_property
    def conditions(self) -> dict[Condition, Node]:
        """What a call has to check of its sizes, each with the first node that needs it."""
        found: dict[Condition, Node] = {}
        for node in self.nodes if self.dims else ():
            for condition in conditions_of(node):
                found.setdefault(condition, node)
        return {each: node for each, node in found.items() if not each.always_holds}

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """For each node, the nodes that read it, each once and in order."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    @cached_property
    @remembering()
    def hash(self) -> str:
        """Identifies the computation, whatever its names, origins, weights and build order."""
        return self.digest_of([*self.roots, *self.slots], self.numbered_dims, ())

    def digest_of(self, walk: Sequence[Node], dims: Mapping[Dim, int], more: Sequence[Node]) -> str:
        digests: dict[Node, str] = {}
        distinct = 0
        for node in topological(walk):
            attributes = serialize.attributes(node.op.at(dims))
            if node.op.distinct:  # told apart by the order in which a walk meets them
                attributes |= {"name": distinct}
                distinct += 1
            digests[node] = _digest(node.op.tag, attributes, [digests[x] for x in node.operands])
        donated = [[index, digests[node]] for index, node in self.donated.items()]
        return _digest(
            [digests[node] for node in self.outputs],
            donated,
            *(digests[x] for x in (*self.definitions, *more)),
        )

    @cached_property
    def binding(self) -> Binding:
        slot = {node: index for index, node in enumerate(self.slots)}
        ports = [
            Port(input_of(node).name, node.spec, input_of(node).weight, slot.get(node))
            for node in self.inputs
        ]
        named = tuple(ports), self.output_names, self.arguments, self.results, self.dims
        return Binding(*named, description=self.description)

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        names = "outputs", "inputs", "weights", "output_names", "donated", "arguments", "results"
        others = "frozen", "definitions", "description"
        kept = {name: getattr(self, name) for name in (*names, *others)}
        return type(self)(**kept | changes)

    def with_roots(self, roots: Iterable[Node]) -> Self:
        """A copy that computes other nodes in place of its `roots`."""
        new, count = tuple(roots), len(self.definitions)
        if new == self.roots:
            return self
        return self.replace(definitions=new[:count], outputs=new[count:])

    def rewrite(self, rule: Callable[[Node], Node]) -> Self:
        """Replace each node, its operands already replaced, with what `rule` makes of it."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = rule(node.with_operands(new[x] for x in node.operands))
        return self.with_roots(new[node] for node in self.roots)

    def to_data(self) -> dict[str, Any]:
        """The JSON form as plain Python values. It holds no weights."""
        data = serialize.encode(
            self.outputs,
            self.inputs,
            self.output_names,
            self.donated,
            self.arguments,
            self.results,
            self.definitions,
            self.description,
        )
        data["version"] = max(data["version"], _UPDATES_VERSION if self.updates else 1)
        return data | ({"frozen": sorted(self.frozen)} if self.frozen else {})

    def to_json(self) -> str:
        return json.dumps(self.to_data(), separators=(",", ":"))

    @staticmethod
    def from_data(data: Any) -> "Graph":
        return Graph(**serialize.decode(data))

    @staticmethod
    def from_json(text: str | bytes) -> "Graph":
        return Graph.from_data(parse_json(text, "the graph"))

    def to_dot(self) -> str:
        return dump.dot((*self.inputs, *self.definitions), self.outputs, self.output_names)

    def __str__(self) -> str:
        return dump.text((*self.inputs, *self.definitions), self.outputs)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes -> {[node.spec for node in self.outputs]}>"


def nodes_for(outputs: Iterable[Node]) -> tuple[Node, ...]:
    """All that they need, in order, with what defines their sizes."""
    return _with_definitions((), tuple(outputs))[1]


def with_conditions_of(made: Iterable[Node], outputs: Sequence[Node]) -> list[Node]:
    """The outputs, in a program that also checks what other nodes need of its sizes.

    A node that no output needs may still have lent its shape, as in `zeros_like(x + y)`.
    """
    checked = {each for node in nodes_for(outputs) for each in conditions_of(node)}
    first, *others = outputs
    for node in made:
        for condition in conditions_of(node):
            if condition not in checked:
                checked.add(condition)
                with origin(node.origin):
                    first = requiring(first, condition)
    return [first, *others]


def requiring(x: Node, condition: Condition) -> Node:
    x = ops.require(x, condition.left, condition.right)
    return ops.require(x, condition.right, condition.left) if condition.relation == "==" else x


def _with_definitions(
    definitions: tuple[Node, ...], outputs: tuple[Node, ...]
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The definitions, with those that the dims carry themselves, and all the nodes in order."""
    while True:
        nodes = topological([*definitions, *outputs])
        defined = [node.op.dim for node in definitions if isinstance(node.op, DefineSize)]
        missing = [dim for dim in dims_of(nodes) if dim.source and dim not in defined]
        if not missing:
            return definitions, tuple(nodes)
        in_order = sorted(
            [*zip(defined, definitions), *((dim, dim.source) for dim in missing)],
            key=lambda pair: pair[0].serial,
        )
        definitions = tuple(node for _, node in in_order)


def dims_of(nodes: Iterable[Node]) -> list[Dim]:
    ops = (node.op for node in nodes)
    return dims_in(size for op in ops if op.sized or op.bodies for size in op.open_sizes())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
