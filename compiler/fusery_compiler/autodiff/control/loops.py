"""The gradient of a loop is a loop that takes its steps back, the last one first."""

from collections.abc import Iterator, Sequence

from fusery.graph import Node, control, ops
from fusery.graph.control import Loop
from fusery.graph.dependence import inputs_behind, operands_behind, reached
from fusery.graph.integers import known_size
from fusery.graph.primitives import Gather, Scatter
from fusery.sizes import maximum, minimum
from fusery_compiler.autodiff import views
from fusery_compiler.autodiff.assembly import body_of
from fusery_compiler.autodiff.control import trips
from fusery_compiler.autodiff.control.checkpoints import in_segments
from fusery_compiler.autodiff.control.split import Wishes, blank, corner, split
from fusery_compiler.autodiff.control.undoing import bytes_of
from fusery_compiler.autodiff.rules import REVERSALS, Request, Reversal, has_derivative

_INNER_SHARE = 64  # the room is this many times what an inner loop takes for a segment


def reverse_loop(request: Request) -> Reversal:
    loop, setting = _Loop(request), request.setting
    halves, most = loop.halves, trips.most_steps(request.node, setting.ranges)
    each_step = sum(map(bytes_of, halves.records))
    if each_step and most * each_step > setting.room and not request.restore:
        room = setting.room // (_INNER_SHARE if setting.in_body else 1)
        forward, shares = loop.from_checkpoints(max(room // each_step, 1), room)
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
        halves, specs = self.halves, self.halves.records
        records = range(self._state.stop, len(halves.forward.outputs))
        behind = inputs_behind(halves.forward)
        read = {*halves.restored, *(i for k in records for i in behind[k])} - {0}
        replayed = [frozenset(), *(behind[i] for i in self._state)]
        needed = sorted(reached(replayed, read) & {*self._state})
        advancing, recording = (
            body_of(body.inputs, [body.outputs[k] for k in (*needed, *more)], body.defined_dims)
            for body, more in [(self._body, ()), (halves.forward, records)]
        )
        size = _size(steps, length)

        def inputs(index: Node, state: Sequence[Node]) -> list[Node]:
            return list(
                (dict(enumerate(self._given)) | {0: index} | dict(zip(needed, state))).values()
            )

        def advance(state: Sequence[Node], first: Node, count: Node) -> list[Node]:
            def step(index: Node, *state: Node) -> list[Node | bool]:
                return [True, *advancing.applied(inputs(first + index, state))]

            return control.loop(step, state, count)

        def reverse(
            state: Sequence[Node], first: Node, count: Node, seeds: Sequence[Node]
        ) -> list[Node]:
            def step(index: Node, *carried: Node) -> list[Node | bool]:
                results, end = recording.applied(inputs(first + index, carried)), len(needed)
                return [True, *results[:end], *_stored(carried[end:], results[end:], index)]

            last = control.loop(step, [*state, *(blank([size], spec) for spec in specs)], count)
            newest = [last[needed.index(i)] for i in halves.restored]
            results = self._backward(first, count, last[len(needed) :], [*newest, *seeds])
            return results[len(newest) :]

        start = [self._given[i] for i in needed]
        cotangents = in_segments(start, self._seeds, steps, length, room, advance, reverse)
        return forward, self.shares(cotangents)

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
