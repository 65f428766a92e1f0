"""Splitting a body's derivative into a forward half that records, and a backward half."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusery.graph import Node, Spec, ops, topological
from fusery.graph import primitives as p
from fusery.graph.bodies import Body
from fusery.graph.dependence import definitions_for
from fusery.graph.integers import Range
from fusery.graph.node import collecting
from fusery.sizes import Dim, dims_in, largest
from fusery_compiler.autodiff import assembly
from fusery_compiler.autodiff.assembly import CycleError, body_of, parameters
from fusery_compiler.autodiff.backward import Backward
from fusery_compiler.autodiff.control import costs, trips, undoing
from fusery_compiler.autodiff.control.cut import Price, cheapest
from fusery_compiler.autodiff.control.undoing import Undoing, bytes_of
from fusery_compiler.autodiff.rules import Setting

_UNDOING = 1.5  # what a byte that is recorded and written back costs, against one that is just read


@dataclass(frozen=True)
class Wishes:
    """Inputs and outputs go by their positions in the body."""

    seeded: Sequence[int]  # the outputs that have cotangents
    wanted: Sequence[int]  # the inputs that want them
    summed: Sequence[int]  # those of them that have one already, to add to
    replaced: Mapping[int, int]  # the inputs that the backward half lacks, with the output for each
    restore: Collection[int]  # those of them that it must work out
    ranges: Sequence[Range | None]  # of all inputs


class Split(NamedTuple):
    """The forward half takes the body's inputs, and gives its outputs and then the records.

    The backward half takes the inputs, of which it reads none that was replaced; the records; the
    outputs that replaced the restored inputs; the cotangents; and the sums so far. It gives the
    restored inputs and the wanted cotangents.
    """

    forward: Body
    backward: Body
    records: list[Spec]  # at the largest sizes that the body's own dims allow
    restored: list[int]
    replays: bool


def split(body: Body, wishes: Wishes, room: int) -> Split:
    inputs = parameters("input", (x.spec for x in body.inputs))
    with collecting() as made:
        outputs = body.applied(inputs)
    setting = Setting(room, True, trips.ranges_of(inputs, wishes.ranges))
    step = _Step(inputs, outputs, assembly.definitions_among(made), wishes, setting)
    arrays = {i: undoing.versions(outputs[k]) for i, k in wishes.replaced.items()}
    arrays = {i: array for i, array in arrays.items() if array[-1] is inputs[i]}

    def updates(chosen: Collection[int]) -> dict[Node, set[int]]:
        return undoing.results_among(x for i in chosen for x in undoing.updates(arrays[i]))

    step.differentiate(updates(wishes.restore))
    restored = sorted({*wishes.restore, *step.worth_restoring(arrays)})
    if not step.restores(updates(restored)):
        step.differentiate(updates(restored))
    return step.halves({i: arrays[i] for i in restored})


@dataclass
class _Step:
    """A body's nodes, and those of its backward pass, before they are parted."""

    inputs: list[Node]
    outputs: list[Node]
    definitions: dict[Dim, Node]
    wishes: Wishes
    setting: Setting

    def differentiate(self, restore: Mapping[Node, Collection[int]]) -> None:
        wishes = self.wishes
        wanted = [self.inputs[i] for i in wishes.wanted]
        seeded = [
            *(self.outputs[k] for k in wishes.seeded),
            *(self.inputs[i] for i in wishes.summed),
        ]
        self._seeds = parameters("cotangent", (x.spec for x in seeded))
        nodes = topological([*wanted, *self.definitions.values(), *self.outputs])
        self._pass = Backward(nodes, wanted, self.setting, restore)
        with collecting() as made:
            found = self._pass.run(zip(seeded, self._seeds))
            self._shares = [found.get(x) or ops.full_like(x, 0) for x in wanted]
        self.definitions |= assembly.definitions_among(made)

    def restores(self, results: Mapping[Node, set[int]]) -> bool:
        done = self._pass.reversals
        return all(x in done and each <= done[x].restored.keys() for x, each in results.items())

    def worth_restoring(self, arrays: Mapping[int, list[Node]]) -> list[int]:
        """The inputs that cost less to restore than what is read of them costs to record."""
        prices, wanted = self._prices(self._shares, self._seeds)
        for i, array in arrays.items():
            cost = _UNDOING * undoing.bytes_to_undo(
                array, self.setting.ranges, self._pass.reversals
            )
            if i in self.wishes.restore or cost < bytes_of(array[0].spec):
                prices[i] = Price(math.inf, 0 if i in self.wishes.restore else math.ceil(cost))
                for node in undoing.parts(array):
                    if node in prices:
                        prices[node] = prices[node]._replace(to_compute=0, operands=[i])
        return [i for i in cheapest(prices, wanted)[1] if isinstance(i, int)]

    def halves(self, arrays: Mapping[int, list[Node]]) -> Split:
        undo = Undoing(self._pass.reversals)
        newest = parameters("newest", (array[0].spec for array in arrays.values()))
        for array, last in zip(arrays.values(), newest):
            undo.add(array, last)
        undone = list(undo.instead.values())
        controls = [x.operands[0] for x in undone if isinstance(x.op, p.Result)]
        prices, wanted = self._prices([*self._shares, *undone], [*self._seeds, *undone, *controls])
        for node in undo.instead.keys() & prices.keys():
            prices[node] = prices[node]._replace(to_compute=0, operands=[])
        for node in undo.records:
            prices[node] = prices[node]._replace(to_compute=math.inf)
        recorded = [x for x in cheapest(prices, wanted)[0] if isinstance(x, Node)]

        roots = [*(array[-1] for array in arrays.values()), *self._shares]
        while True:
            stored = parameters("record", map(self._padded, recorded))
            read = {x: _cropped(each, x) for x, each in zip(recorded, stored)}
            instead = self._pass.superseded | undo.instead | read
            inputs = [*self.inputs, *stored, *newest, *self._seeds]
            try:
                backward = body_of(inputs, roots, self.definitions, instead)
                break
            except CycleError as cycle:  # such as an index that was found in the array it writes
                breaks = (x for x in cycle.nodes if x in prices and x not in recorded)
                recorded.append(min(breaks, key=lambda x: prices[x].to_record))
        outputs = [*self.outputs, *recorded]
        forward = body_of(self.inputs, outputs, self.definitions, self._pass.superseded)
        replays = any(each.replays for each in self._pass.reversals.values())
        return Split(forward, backward, [x.spec for x in stored], list(arrays), replays)

    def _prices(
        self, roots: Sequence[Node], late: Collection[Node]
    ) -> tuple[dict[Hashable, Price[Hashable]], list[Node]]:
        """Of the nodes that need none of the late ones, and which of them the others read."""
        superseded, lacking = self._pass.superseded, {self.inputs[i] for i in self.wishes.replaced}
        needs = assembly.needs_of(self.definitions, superseded)
        prices: dict[Hashable, Price[Hashable]] = {}
        wanted, late = [], set(late)
        for node in assembly.in_order(roots, needs):
            operands = needs(node)
            if node in late or not all(x in prices for x in operands):
                wanted += [x for x in operands if x in prices]
                continue
            is_value = not (node.op.bodies or isinstance(node.op, p.DefineSize))
            work = 0 if node in superseded else costs.work(node, self.setting.ranges)
            prices[node] = Price(
                bytes_of(node.spec) if is_value else math.inf,
                math.inf if node in lacking else work,
                operands,
                definitions_for(node, self.definitions) if is_value else (),
            )
        return prices, [*wanted, *(x for x in roots if x in prices)]

    def _padded(self, node: Node) -> Spec:
        is_own = (not self.definitions.keys().isdisjoint(dims_in([size])) for size in node.shape)
        return Spec([largest(n) if own else n for n, own in zip(node.shape, is_own)], node.dtype)


def _cropped(padded: Node, like: Node) -> Node:
    return padded if padded.shape == like.shape else corner(like.shape)(padded)


def corner(shape: Sequence[int]) -> p.Slice:
    """Where a record lies in the room that it has."""
    return p.Slice((0,) * len(shape), tuple(shape), (1,) * len(shape))


def blank(shape: Sequence[int], like: Spec) -> Node:
    return ops.blank((*shape, *like.shape), like.dtype)
