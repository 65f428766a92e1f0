"""The gradient of a loop is a loop that takes its steps back, the last one first."""

from collections.abc import Iterator, Sequence
from functools import partial

from fusery.graph import Node, control, ops
from fusery.graph.bodies import Body
from fusery.graph.control import Loop
from fusery.graph.dependence import inputs_behind, operands_behind, reached
from fusery.graph.integers import known_size
from fusery.graph.primitives import Gather, Scatter
from fusery.sizes import maximum, minimum
from fusery_compiler.autodiff import views
from fusery_compiler.autodiff.assembly import body_of
from fusery_compiler.autodiff.control import costs, trips
from fusery_compiler.autodiff.control.checkpoints import Checkpoints
from fusery_compiler.autodiff.control.split import Wishes, blank, corner, split
from fusery_compiler.autodiff.control.undoing import bytes_of
from fusery_compiler.autodiff.rules import REVERSALS, Request, Reversal, has_derivative

_INNER_SHARE = 64  # the room is this many times what an inner loop takes for a segment
_CACHED, _CACHED_SEGMENT = 2**24, 2**20  # bytes of tapes that stay in the last cache, and nearer
_SHORTEST_SEGMENT = 16  # steps, so that checkpoints cost little beside them


def reverse_loop(request: Request) -> Reversal:
    loop, setting = _Loop(request), request.setting
    halves, most = loop.halves, trips.most_steps(request.node, setting.ranges)
    each_step = sum(map(bytes_of, halves.records))
    is_quick = not setting.in_body and costs.work_of_step(request.node, setting.ranges) < each_step
    most_bytes = min(setting.room, _CACHED) if is_quick else setting.room
    if each_step and most * each_step > most_bytes and not request.restore:
        room = setting.room // (_INNER_SHARE if setting.in_body else 1)
        length = max(room // each_step, 1)
        if is_quick:  # to take again than to read back from memory
            length = min(length, max(_CACHED_SEGMENT // each_step, _SHORTEST_SEGMENT))
        forward, shares = loop.from_checkpoints(length, room)
        return Reversal(shares, {}, forward, True)
    forward, results = loop.from_tapes(most)
    restored = {i - 1: x for i, x in zip(halves.restored, results)}
    return Reversal(loop.shares(results[len(restored) :]), restored, forward, halves.replays)


class _Loop:
    """Positions are those of the body's inputs, which are also those of its outputs. One more is
    an operand's, and one less a result's."""

    def __init__(self, request: Request) -> None:
        self._request, self._node = request, request.node
        (self._body,) = self._node.op.bodies
        self._count, self._go = self._node.operands[:2]
        self._given = self._node.operands[1:]
        self._state = range(1, len(self._body.outputs))

        behind = operands_behind(self._node.op, has_derivative)
        useful = sorted({i - 1 for k in request.cotangents for i in behind[k]})
        varies = {i for i in self._state if not behind[i - 1].isdisjoint(request.active)}
        flowing = [i for i in useful if i in varies]
        summed = [i for i in useful if i >= self._state.stop and i + 1 in request.active]
        self._wanted = [*flowing, *summed]
        given = [request.cotangents.get(i - 1) for i in flowing]
        given += [request.total(i + 1) for i in summed]
        self._seeds = [x or ops.full_like(self._given[i], 0) for i, x in zip(self._wanted, given)]

        ranges = trips.ranges_inside(self._node, request.setting.ranges)
        restore = [k + 1 for k in request.restore]
        wishes = Wishes(flowing, self._wanted, summed, {i: i for i in self._state}, restore, ranges)
        self.halves = split(self._body, wishes, request.setting.room)

    def shares(self, cotangents: Sequence[Node]) -> dict[int, Node]:
        return {i + 1: x for i, x in zip(self._wanted, cotangents, strict=True)}

    def from_tapes(self, most: float) -> tuple[Node | None, list[Node]]:
        """A forward loop that records every step, and the results of the backward loop."""
        specs = self.halves.records
        length = _size(self._count, int(most)) if specs else 0
        forward, steps, tapes = self._forward([blank([length], spec) for spec in specs])
        if specs and self._request.setting.in_body and trips.may_stop(self._node):
            used = _size(steps, int(most))  # which is all that the outer loop then records
            tapes = [corner((used, *spec.shape))(tape) for tape, spec in zip(tapes, specs)]
        newest = [self._request.results[i - 1] for i in self.halves.restored]
        return forward, self._backward(0, steps, tapes, [*newest, *self._seeds])

    def from_checkpoints(self, length: int, room: int) -> tuple[Node | None, dict[int, Node]]:
        """Take the steps again, `length` at a time, to fill the tapes for each segment."""
        forward, steps, _ = self._forward([])
        halves, size = self.halves, _size(steps, length)
        records = range(self._state.stop, len(halves.forward.outputs))
        behind = inputs_behind(halves.forward)
        read = {*halves.restored, *(i for k in records for i in behind[k])}
        steps_behind = [frozenset(), *(behind[i] for i in self._state)]  # the count is known by now
        kept = sorted(reached(steps_behind, read) & {*self._state})

        def reverse(
            state: Sequence[Node], first: Node, count: Node, seeds: Sequence[Node]
        ) -> list[Node]:
            tapes = [blank([size], spec) for spec in halves.records]
            last = self._steps(halves.forward, kept, [*state, *tapes], first, count)
            newest = [last[kept.index(i)] for i in halves.restored]
            return self._backward(first, count, last[len(kept) :], [*newest, *seeds])[len(newest) :]

        stack = Checkpoints([self._given[i] for i in kept], steps, length, room)
        if kept and not (forward or self._request.setting.in_body):
            forward = self._leaving_checkpoints(stack, kept)
        advance = partial(self._steps, self._body, kept)
        return forward, self.shares(stack.go_back(self._seeds, advance, reverse))

    def _leaving_checkpoints(self, stack: Checkpoints, kept: Sequence[int]) -> Node:
        """The last of the loops that between them take the given one's steps."""
        order = [*kept, *(i for i in self._state if i not in kept)]

        def advance(state: Sequence[Node], first: Node, count: Node) -> list[Node]:
            in_place = [state[order.index(i)] for i in self._state]
            results = self._steps(self._body, self._state, in_place, first, count)
            return [results[i - 1] for i in order]

        return stack.fill(advance, [self._given[i] for i in order[len(kept) :]])[0].operands[0]

    def _steps(
        self, body: Body, kept: Sequence[int], start: Sequence[Node], first: Node, count: Node
    ) -> list[Node]:
        """Some steps of a part of the state. That is followed by a tape for each of the records."""
        is_whole = len(kept) == len(self._state) and body is self._body  # and so makes all checks
        outputs = [*(body.outputs[k] for k in kept), *body.outputs[self._state.stop :]]
        part = body if is_whole else body_of(body.inputs, outputs, body.defined_dims)

        def step(index: Node, *carried: Node) -> list[Node | bool]:
            inputs = dict(enumerate(self._given)) | {0: first + index} | dict(zip(kept, carried))
            results, end = part.applied(list(inputs.values()))[is_whole:], len(kept)
            return [True, *results[:end], *_stored(carried[end:], results[end:], index)]

        return control.loop(step, start, count)

    def _forward(self, tapes: Sequence[Node]) -> tuple[Node | None, Node, list[Node]]:
        """A loop that also fills these tapes and counts its steps, if the given one will not do."""
        steps, end = ops.binary("max", self._count, 0), self._state.stop
        if not (tapes or trips.may_stop(self._node)):
            return None, steps, []

        def step(index: Node, *carried: Node) -> list[Node]:
            body = self.halves.forward if tapes else self._body
            results = body.applied([index, *carried[: end - 1], *self._given[end:]])
            return [*results[:end], index + 1, *_stored(carried[end:], results[end:], index)]

        state = [*self._given[1:end], ops.constant(0), *tapes]
        results = control.loop(step, state, self._count, self._go)
        counted = results[end - 1] if trips.may_stop(self._node) else steps
        return results[0].operands[0], counted, results[end:]

    def _backward(
        self, first: Node | int, count: Node, tapes: Sequence[Node], state: Sequence[Node]
    ) -> list[Node]:
        def step(index: Node, *state: Node) -> list[Node | bool]:
            place = count - 1 - index
            records = (Gather()(tape, place) for tape in tapes)
            inputs = [place + first, *self._given[1:], *records, *state]
            return [True, *self.halves.backward.applied(inputs)]

        return control.loop(step, state, count)


def _size(count: Node, most: int) -> int:
    """The length of a tape for that many steps, and at least 1."""
    if (known := known_size(count)) is not None:
        return maximum(minimum(known, most), 1)
    most = max(most, 1)
    return ops.define_size(ops.binary("max", ops.binary("min", count, most), 1), most, 1)


def _stored(tapes: Sequence[Node], records: Sequence[Node], index: Node) -> Iterator[Node]:
    for tape, record in zip(tapes, records, strict=True):
        if record.shape == tape.shape[1:]:
            yield Scatter("set")(tape, record, index)
        else:
            part = corner((tape.shape[0], *record.shape))(tape)
            yield views.written(part, tape, Scatter("set")(part, record, index))


REVERSALS[Loop] = reverse_loop
