"""Going back through any number of steps in a fixed amount of room.

The steps are cut into segments, each of which fits the tapes. A stack holds the states at the
starts of some of them. If it cannot hold them all, they are spaced as in Griewank's binomial
checkpointing: c states reach back through C(c + r, r) segments, and take no step over r times more.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusery.graph import Node, control, ops
from fusery.graph.primitives import Gather, Scatter
from fusery_compiler.autodiff.control.split import blank
from fusery_compiler.autodiff.control.undoing import bytes_of

Advance: TypeAlias = Callable[[Sequence[Node], Node, Node], list[Node]]
Reverse: TypeAlias = Callable[[Sequence[Node], Node, Node, Sequence[Node]], list[Node]]

_FEWEST, _MOST = 12, 4096  # states on the stack, whatever their size


def in_segments(
    start: Sequence[Node],
    cotangents: Sequence[Node],
    steps: Node,
    length: int,
    room: int,
    advance: Advance,
    reverse: Reverse,
) -> list[Node]:
    """The cotangents before the first step, from those after the last.

    Both functions take a state, the number of its step and a count of steps. `advance` gives the
    state after them, and `reverse` the cotangents before them from those after.
    """
    segments = (steps + (length - 1)) / length
    if not start:

        def without_state(done: Node, *cotangents: Node) -> list[Node | bool]:
            return [True, *reverse([], *_span(segments - 1 - done, length, steps), cotangents)]

        return control.loop(without_state, cotangents, segments)

    slots = min(max(room // max(sum(bytes_of(x.spec) for x in start), 1), _FEWEST), _MOST)
    depth = ops.define_size(
        ops.binary("max", ops.binary("min", segments, slots + 1), 1), slots + 1, 1
    )
    bottom = ops.constant(0)
    stack = [Scatter("set")(blank([depth], x.spec), x, bottom) for x in (bottom, *start)]

    def segment(done: Node, top: Node, *carried: Node) -> list[Node | bool]:
        """The stack's first array says at which segment each state stands."""
        stack, cotangents, target = (
            carried[: len(start) + 1],
            carried[len(start) + 1 :],
            segments - 1 - done,
        )

        def hop(_: Node, top: Node, *stack: Node) -> list[Node]:
            place, *state = (Gather()(each, top) for each in stack)
            stride = _stride(target - place + 1, slots - top)
            ahead = [place + stride, *advance(state, place * length, stride * length)]
            pushed = (Scatter("set")(each, x, top + 1) for each, x in zip(stack, ahead))
            return [ops.compare("lt", ahead[0], target), top + 1, *pushed]

        is_short = ops.compare("lt", Gather()(stack[0], top), target)
        top, *pushed = control.loop(hop, [top, *stack], go=is_short)
        state = [Gather()(each, top) for each in pushed[1:]]
        return [True, top - 1, *pushed, *reverse(state, *_span(target, length, steps), cotangents)]

    return control.loop(segment, [bottom, *stack, *cotangents], segments)[len(stack) + 1 :]


def _span(segment: Node, length: int, steps: Node) -> tuple[Node, Node]:
    """A segment's first step, and how many it has."""
    return segment * length, ops.binary("min", steps - segment * length, length)


def _stride(segments: Node, slots: Node) -> Node:
    """How far ahead the next state belongs, with this many to reverse and this many slots left."""

    def repeat_once_more(index: Node, reach: Node, _: Node, further: Node) -> list[Node]:
        """With r = index + 1 repeats, the slots reach `further`, and with r - 1 `reach`."""
        furthest = further * (slots + index + 2) / (index + 2)
        return [ops.compare("lt", furthest, segments), further, further - reach, furthest]

    one, is_short = ops.constant(1), ops.compare("lt", slots + 1, segments)
    reach, with_one_fewer, _ = control.loop(repeat_once_more, [one, one, slots + 1], go=is_short)
    return ops.binary("min", reach, segments - with_one_fewer)
