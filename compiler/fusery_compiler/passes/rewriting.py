"""What passes are made of: rules, a rewriter that applies them, and a verifier."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from fusery.errors import CompileError, FuseryError, GraphError, OutOfRangeError
from fusery.graph import Graph, Node, Primitive, origin
from fusery.graph.bodies import Body
from fusery.graph.control import Control
from fusery.graph.node import PRIMITIVES
from fusery_compiler.ir.pass_events import Observer

Rewrite: TypeAlias = Callable[[Node], Node | None]

_COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq", "ne"}


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], Graph]

    def __call__(self, graph: Graph) -> Graph:
        return self.run(graph)


@dataclass(frozen=True)
class Rule:
    """A function from a node to its replacement or None, and the primitives that it looks at."""

    rewrite: Rewrite
    kinds: tuple[type[Primitive], ...]


def on(*kinds: type[Primitive]) -> Callable[[Rewrite], Rule]:
    """Make a function a rule that is tried on nodes of these primitives only."""
    return lambda rewrite: Rule(rewrite, kinds)


def rewrites(name: str, *rules: Rule, may_not_run: bool = False) -> Pass:
    """A pass that applies the first rule that fits, anywhere, until none does.

    It also merges equal nodes (CSE), and since a graph holds only what its outputs need, what
    a rule leaves unused is gone with it (DCE). Where the nodes `may_not_run`, an index that a
    rule finds to be out of range is left for the call that gets there.
    """
    wrapped = _unless_out_of_range if may_not_run else lambda rewrite: rewrite
    table = {
        kind: [wrapped(rule.rewrite) for rule in rules if issubclass(kind, rule.kinds)]
        for kind in PRIMITIVES.values()
    }

    def run(graph: Graph) -> Graph:
        rewriter = _Rewriter(table)
        for node in graph.nodes:
            rewriter.settle(node)
        return graph.with_roots(rewriter.final[node] for node in graph.roots)

    return Pass(name, run)


def _unless_out_of_range(rewrite: Rewrite) -> Rewrite:
    def tried(node: Node) -> Node | None:
        try:
            return rewrite(node)
        except OutOfRangeError:
            return None

    return tried


def everywhere(run: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """A pass that runs on each body of a graph, and then on the graph."""

    def inside(node: Node) -> Node:
        if not isinstance(node.op, Control):
            return node
        return replace(node, op=node.op.with_bodies(lambda body: cast(Body, recursive(body))))

    def recursive(graph: Graph) -> Graph:
        return run(graph.rewrite(inside) if graph.has_bodies else graph)

    return recursive


class _Rewriter:
    """Rules see only nodes whose operands are final, so one walk reaches the fixed point."""

    def __init__(self, table: dict[type[Primitive], list[Rewrite]]) -> None:
        self.table = table
        self.final: dict[Node, Node] = {}
        self.successor: dict[Node, Node] = {}  # a replacement that may not be final itself
        self.by_value: dict[Hashable, Node] = {}

    def settle(self, root: Node) -> None:
        final, stack = self.final, [root]
        while stack:
            node = stack[-1]
            if node in final:
                stack.pop()
            elif node in self.successor:
                final[node] = final[self.successor.pop(node)]
            elif waiting := [x for x in node.operands if x not in final]:
                stack += waiting
            else:
                self.successor[node] = self._step(node)
                stack.append(self.successor[node])

    def _step(self, original: Node) -> Node:
        node = original.with_operands([self.final[x] for x in original.operands])
        key = _value_key(node)
        if (equal := self.by_value.get(key)) is not None:
            return equal
        replacement = _first_match(self.table[type(node.op)], node)
        if replacement is None:
            replacement = self.final[node] = node
        self.by_value[key] = replacement
        return replacement


def _value_key(node: Node) -> Hashable:
    """Equal for two nodes only if they have the same value."""
    if node.op.distinct:
        return node
    if node.op.tag in ("binary", "compare") and vars(node.op)["fn"] in _COMMUTATIVE:
        return node.op, frozenset(node.operands)
    return node.op, node.operands


def _first_match(rules: Sequence[Rewrite], node: Node) -> Node | None:
    with origin(node.origin):
        for rule in rules:
            if (replacement := rule(node)) is not None:
                return replacement
    return None


def run_passes(graph: Graph, passes: Iterable[Pass], observe: Observer | None = None) -> Graph:
    """Run passes in order on a valid graph, verifying what each one makes."""
    for step in passes:
        try:
            result = step(graph)
        except GraphError as error:
            raise _our_fault(step.name, error.message, error.where) from error
        if observe:
            observe(step.name, result)
        if result is not graph:
            verify(result, blame=step.name, before=graph)
        graph = result
    return graph


def verify(graph: Graph, blame: str, before: Graph | None = None) -> None:
    """Check the type of every node, and that the graph is still called as it was `before`."""
    for node in graph.every_node:
        try:
            spec = node.op.infer(*[x.spec for x in node.operands])
        except FuseryError as error:
            raise _our_fault(blame, error.message, node.origin) from error
        if spec != node.spec:
            raise _our_fault(blame, f"{node!r} should have type {spec}", node.origin)
    if before and _signature(graph) != _signature(before):
        raise _our_fault(blame, "its inputs or the types of its outputs changed", None)


def _signature(graph: Graph) -> object:
    return graph.inputs, graph.donated, [node.spec for node in graph.outputs]


def _our_fault(blame: str, problem: str, where: str | None) -> CompileError:
    return CompileError(
        f"the pass '{blame}' made an invalid graph: {problem}",
        hint="this is a bug in Fusery, not in your program; please report it",
        where=where,
    )
