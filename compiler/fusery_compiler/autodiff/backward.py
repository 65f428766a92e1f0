"""The backward pass."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from fusery.graph import Node, ops, origin
from fusery.graph.dependence import dependents
from fusery.graph.primitives import Broadcast, Gather, Result, Slice
from fusery.sizes import largest
from fusery_compiler.autodiff import masks, sums, views
from fusery_compiler.autodiff.rules import (
    REVERSALS,
    RULES,
    Request,
    Reversal,
    Setting,
    has_derivative,
)
from fusery_compiler.autodiff.sums import Part, Patch


class Backward:
    """One pass through some nodes, which come operands first, back to the watched ones."""

    def __init__(
        self,
        nodes: Sequence[Node],
        watched: Collection[Node],
        setting: Setting,
        restore: Mapping[Node, Collection[int]] | None = None,
    ) -> None:
        self._watched, self._setting, self._restore = set(watched), setting, restore or {}
        self._active = dependents(nodes, self._watched, has_derivative)
        self._results = {(x.operands[0], x.op.index): x for x in nodes if isinstance(x.op, Result)}
        loops = {x.operands[0] for x in self._active if isinstance(x.op, Result)}
        self._nodes = [x for x in nodes if x in self._active or x in loops or x in self._restore]
        self._parts: dict[Node, list[tuple[Part, masks.Mask]]] = defaultdict(list)
        self._cotangents: dict[Node, dict[int, Node]] = defaultdict(dict)  # of results
        self.reversals: dict[Node, Reversal] = {}

    def run(self, seeds: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
        """From the cotangents of some nodes, those of the watched ones that they lead to."""
        for node, cotangent in seeds:
            self._parts[node].append((cotangent, None))
        found = {}
        for node in self._in_order():
            with origin(node.origin):
                if node.op.bodies:
                    self._reverse(node)
                elif node in self._parts and not self._passed_on(node):
                    parts, their_masks = zip(*self._parts.pop(node))
                    found[node] = grad = sums.total(node, parts)
                    if isinstance(node.op, Result):
                        self._add_to_result(node.operands[0], node.op.index, grad)
                    elif any(x in self._active for x in node.operands):
                        self._apply_rule(node, grad, masks.union(their_masks))
        return {node: grad for node, grad in found.items() if node in self._watched}

    @property
    def superseded(self) -> dict[Node, Node]:
        """The loops and branches that must also record what their backward passes read."""
        return {node: each.forward for node, each in self.reversals.items() if each.forward}

    def _in_order(self) -> Iterator[Node]:
        """Users first. A loop or a branch waits as long as it can, since it adds to the cotangents
        that its operands have by then, and else must start from arrays of zeros."""
        places = {node: -place for place, node in enumerate(self._nodes)}
        users = Counter(x for node in places for x in node.operands)
        plain: list[tuple[int, Node]] = []
        controls: list[Node] = []
        ready = [node for node in places if not users[node]]
        while ready or plain or controls:
            controls += [node for node in ready if node.op.bodies]
            for node in (node for node in ready if not node.op.bodies):
                heapq.heappush(plain, (places[node], node))
            if plain:
                node = heapq.heappop(plain)[1]
            else:
                controls.remove(node := min(controls, key=self._zeros_for))
            yield node
            users.subtract(node.operands)
            ready = [x for x in dict.fromkeys(node.operands) if x in places and not users[x]]

    def _zeros_for(self, control: Node) -> int:
        given = Counter(control.op.results)  # an operand of such a type is likely to be updated
        without = Counter(
            x.spec for x in control.operands if x in self._active and not self._has(x)
        )
        return sum(largest(spec.size) for spec in (without - given).elements())

    def _has(self, node: Node) -> bool:
        return any(isinstance(part, Node) for part, _ in self._parts.get(node, ()))

    def _passed_on(self, node: Node) -> bool:
        """In a body, a view hands its cotangent to the array as it is, and pads it to no size."""
        is_part = isinstance(node.op, Slice | Gather)
        if not (
            self._setting.in_body and (is_part or (views.is_view(node) and not self._has(node)))
        ):
            return False
        patch = Patch(node, [part for part, _ in self._parts.pop(node)])
        self._parts[node.operands[0]].append((patch, None))
        return True

    def _apply_rule(self, node: Node, grad: Node, mask: masks.Mask) -> None:
        shares = RULES[type(node.op)](node.op, grad, node, *node.operands)
        for x, share, kept in zip(node.operands, shares, masks.of_operands(node, mask)):
            if share is not None and x in self._active:
                # A rule may answer for the source of a broadcast operand, already summed.
                summed = any(a == 1 != b for a, b in zip(share.shape, x.shape))
                source = x.operands[0] if summed and isinstance(x.op, Broadcast) else x
                share = masks.cleared(node, mask, ops.conform(share, source.shape))
                self._parts[source].append((share, kept))

    def _add_to_result(self, control: Node, index: int, grad: Node) -> None:
        known = self._cotangents[control]
        known[index] = known[index] + grad if index in known else grad

    def _reverse(self, node: Node) -> None:
        cotangents, restore = self._cotangents.pop(node, {}), self._restore.get(node, ())
        if not (cotangents or restore):
            return

        def total(position: int) -> Node | None:
            if not self._has(x := node.operands[position]):
                return None
            return sums.total(x, [part for part, _ in self._parts.pop(x)])

        results = [
            self._results.get((node, index)) or Result(index, spec)(node)
            for index, spec in enumerate(node.op.results)
        ]
        active = {i for i, x in enumerate(node.operands) if x in self._active}
        request = Request(node, results, cotangents, active, total, restore, self._setting)
        self.reversals[node] = reversal = REVERSALS[type(node.op)](request)
        for position, share in reversal.shares.items():
            if position in active:
                self._parts[node.operands[position]].append((share, None))
