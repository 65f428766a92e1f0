"""The pass that spells out every request for a derivative."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fusery.graph import Graph, Node, Spec, batching, control, ops, origin
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.control import Control, Map
from fusery.graph.node import collecting
from fusery.sizes import largest
from fusery_compiler.autodiff.assembly import CycleError, definitions_among, in_order, rebuilt
from fusery_compiler.autodiff.backward import Backward
from fusery_compiler.autodiff.forward import push_forward
from fusery_compiler.autodiff.rules import Setting

MARKS = (p.Watch, p.StopGradient, p.StraightThrough)  # each has the value of its last operand
ROOM = 2**27  # bytes; see `Setting.room`

G = TypeVar("G", bound=Graph)


def needs_differentiating(graph: Graph) -> bool:
    return any(isinstance(node.op, (*MARKS, p.Derivative, Map)) for node in graph.every_node)


def differentiate(graph: Graph, room: int = ROOM) -> Graph:
    """Spell out every derivative, inner ones first, and then drop the marks that guided them."""
    return _expanded(graph, room).rewrite(_unmarked)


def _unmarked(node: Node) -> Node:
    if isinstance(node.op, Control):
        return replace(node, op=node.op.with_bodies(lambda body: body.rewrite(_unmarked)))
    return node.operands[-1] if isinstance(node.op, MARKS) else node


def _expanded(graph: G, room: int) -> G:
    if not any(isinstance(node.op, p.Derivative | Map) for node in graph.every_node):
        return graph
    expansion = _Expansion(graph, room)
    with collecting() as made:
        for node in graph.nodes:
            if node not in expansion.new:
                with origin(node.origin):
                    expansion.add(node)
    roots = [expansion.new[node] for node in graph.roots]
    defined = definitions_among([*roots, *made])
    try:
        roots, definitions = rebuilt(roots, defined, expansion.superseded)
    except CycleError:  # a tangent needs a result of the very loop that it goes through
        roots, definitions = rebuilt(roots, defined, {})
    return graph.replace(outputs=roots[len(graph.definitions) :], definitions=definitions)


class _Expansion:
    def __init__(self, graph: Graph, room: int) -> None:
        self.new: dict[Node, Node] = {}
        self.superseded: dict[Node, Node] = {}
        self._graph, self._room = graph, room
        self._depths: dict[Node, int] = {}
        self._groups: dict[object, list[Node]] = defaultdict(list)  # each shares one pass
        for node in graph.nodes:
            if isinstance(node.op, p.Derivative):
                self._groups[node.op, node.operands[1:]].append(node)

    def add(self, node: Node) -> None:
        operands = [self.new[x] for x in node.operands]
        match node.op:
            case p.Gradient():
                self._add_gradients(self._groups[node.op, node.operands[1:]], operands[1:])
            case p.Tangent():
                self._add_tangents(self._groups[node.op, node.operands[1:]], operands[1:])
            case Map((body,)):
                room = self._room // max(largest(node.op.size), 1)
                results = _mapped(_expanded(body, room), operands, node.op.results)
                for user in self._graph.users[node]:
                    assert isinstance(user.op, p.Result)
                    self.new[user] = results[user.op.index]
            case Control():
                op = node.op.with_bodies(lambda body: _expanded(body, self._room))
                self.new[node] = replace(node, op=op, operands=tuple(operands))
            case _:
                self.new[node] = node.with_operands(operands)

    def _add_gradients(self, group: Sequence[Node], seeds: Sequence[Node]) -> None:
        # A watched value that has not been met yet is not one that the results depend on.
        watched = {request: self.new.get(request.operands[0]) for request in group}
        results, met = seeds[: len(seeds) // 2], [x for x in watched.values() if x]
        backward = Backward(self._between(met, results), met, Setting(self._room))
        found = backward.run(zip(results, seeds[len(results) :]))
        self.superseded |= backward.superseded
        for request, x in watched.items():
            self.new[request] = found[x] if x in found else ops.full_like(request, 0)

    def _add_tangents(self, group: Sequence[Node], seeds: Sequence[Node]) -> None:
        """Later requests of the group come back here, if their results are not all spelled out."""
        ready = [x for x in group if x not in self.new and x.operands[0] in self.new]
        results, watched = [self.new[x.operands[0]] for x in ready], seeds[: len(seeds) // 2]
        tangents = dict(zip(watched, seeds[len(watched) :]))
        found = push_forward(self._between(watched, results), tangents, self.superseded)
        for request, result in zip(ready, results):
            self.new[request] = found.get(result) or ops.full_like(request, 0)

    def _between(self, watched: Sequence[Node], results: Sequence[Node]) -> list[Node]:
        """What the results need, as far as it may depend on the watched values, operands first.

        Nothing shallower than the watched values can. Stopping there keeps a graph with many
        gradients, such as an unrolled training loop, linear.
        """
        depths = self._depths
        for node in _walk([*results, *watched], lambda x: x not in depths):
            depths[node] = 1 + max((depths[x] for x in node.operands), default=0)
        floor = min(depths[x] for x in watched)
        return _walk(results, lambda x: depths[x] >= floor)


def _mapped(body: Body, operands: Sequence[Node], results: Sequence[Spec]) -> list[Node]:
    """What it needs of its sizes is checked only in a body, here that of a branch that is taken."""
    batched = partial(batching.mapped, body, operands)
    if not body.conditions:
        return batched()
    blanks = [ops.full(spec.shape, 0, spec.dtype) for spec in results]
    return control.cond(ops.constant(True), batched, lambda: blanks)


def _walk(roots: Sequence[Node], wanted: Callable[[Node], bool]) -> list[Node]:
    """The wanted nodes that the roots reach through wanted nodes, operands first."""
    return in_order(filter(wanted, roots[::-1]), lambda x: filter(wanted, x.operands[::-1]))
