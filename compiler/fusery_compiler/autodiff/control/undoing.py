"""Getting back an array's earlier versions from its last one, and what was overwritten.

A step that writes one element of a large array then records one element, however much it reads.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fusery.graph import Node, Spec
from fusery.graph import primitives as p
from fusery.graph.control import Loop
from fusery.sizes import largest
from fusery_compiler.autodiff import views
from fusery_compiler.autodiff.control import trips
from fusery_compiler.autodiff.rules import Reversal


def versions(node: Node) -> list[Node]:
    """A node, and those of which it is only an update or a rearrangement, the oldest last."""
    found = [node]
    while earlier := _earlier(found[-1]):
        found.append(earlier)
    return found


def _earlier(node: Node) -> Node | None:
    match node:
        case Node(p.Result(index), [control]):
            position = updated_operand(control, index)
            return None if position is None else control.operands[position]
        case Node(p.Binary("add"), [x, Node(p.Constant())]) if x.spec.kind in "iu":  # a counter
            return x
    is_update = isinstance(node.op, (p.SetSlice, p.Scatter, *views.REARRANGEMENTS))
    return node.operands[0] if is_update else None


def updated_operand(control: Node, index: int) -> int | None:
    """The position of the operand of which a result is only an update."""
    is_loop = isinstance(control.op, Loop)
    found = set()
    for body in control.op.bodies:
        oldest = versions(body.outputs[index + is_loop])[-1]
        found.add(body.inputs.index(oldest) + 1 if oldest in body.inputs else None)
    position = found.pop()
    return None if found or (is_loop and position != index + 2) else position


def _within(write: Node) -> list[Node]:
    """The versions of the part that is written, if that is itself an update of the old part."""
    part = versions(write.operands[1])
    is_update = views.replaces(write, part[-1]) and part[-1].operands[0] is write.operands[0]
    return part if is_update else []


def updates(array: Sequence[Node]) -> Iterable[Node]:
    """All that leads from the oldest of these versions to the newest, also within views."""
    for node in array[:-1]:
        yield node
        if isinstance(node.op, p.SetSlice | p.Scatter):
            yield from updates(_within(node))


def parts(array: Sequence[Node]) -> Iterable[Node]:
    """The versions, and those of the views through which they were written."""
    yield from array
    for node in array[:-1]:
        if isinstance(node.op, p.SetSlice | p.Scatter):
            yield from parts(_within(node))


def results_among(nodes: Iterable[Node]) -> dict[Node, set[int]]:
    """For each loop or branch, which of its results are among these."""
    found = defaultdict(set)
    for node in nodes:
        if isinstance(node.op, p.Result):
            found[node.operands[0]].add(node.op.index)
    return dict(found)


def bytes_of(spec: Spec) -> int:
    return largest(spec.nbytes)


def bytes_to_undo(
    array: Sequence[Node], ranges: trips.Ranges, reversals: Mapping[Node, Reversal]
) -> float:
    """Beyond what the backward passes of its loops and branches record anyway."""
    total = 0.0
    for node in updates(array):
        if isinstance(node.op, p.SetSlice | p.Scatter) and not _within(node):
            total += bytes_of(node.operands[1].spec)
        elif isinstance(node.op, p.Result):
            reversal = reversals.get(control := node.operands[0])
            if reversal and reversal.replays:
                return math.inf
            if not (reversal and node.op.index in reversal.restored):
                total += _bytes_inside(control, node.op.index, ranges)
    return total


def _bytes_inside(control: Node, index: int, ranges: trips.Ranges) -> float:
    is_loop, known = isinstance(control.op, Loop), trips.ranges_inside(control, ranges)
    once = sum(
        bytes_to_undo(
            versions(body.outputs[index + is_loop]), trips.ranges_of(body.inputs, known), {}
        )
        for body in control.op.bodies
    )
    steps = trips.most_steps(control, ranges) if is_loop else 1
    return math.inf if math.inf in (steps, once) else steps * once


class Undoing:
    """Expressions for versions in terms of later ones, and of the records that those read."""

    def __init__(self, reversals: Mapping[Node, Reversal]) -> None:
        self.instead: dict[Node, Node] = {}
        self.records: list[Node] = []
        self._reversals = reversals

    def add(self, array: Sequence[Node], newest: Node) -> None:
        self.instead[array[0]] = newest
        for node, earlier in itertools.pairwise(array):
            self.instead[earlier] = self._before(node)

    def _before(self, node: Node) -> Node:
        match node.op:
            case p.Result(index):
                return self._reversals[node.operands[0]].restored[index]
            case p.Binary():
                return node - node.operands[1]
            case p.SetSlice() | p.Scatter():
                if part := _within(node):
                    old = part[-1]
                    self.add(part, views.read(old, node))
                else:
                    self.records.append(old := views.overwritten(node))
                return views.written(old, node, old)
        # A node of its own, even for a check that changes nothing.
        undone = views.put_back(node, node)
        return p.Reshape(node.shape)(node) if undone is node else undone
