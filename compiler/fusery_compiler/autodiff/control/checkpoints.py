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

# Each takes a state, the number of its step and a count of steps. One gives the state after them,
# and the other the cotangents before them, from those after.
Advance: TypeAlias = Callable[[Sequence[Node], Node, Node], list[Node]]
Reverse: TypeAlias = Callable[[Sequence[Node], Node, Node, Sequence[Node]], list[Node]]

_FEWEST, _MOST = 12, 4096  # states on the stack, whatever their size


class Checkpoints:
    """The stack is its top's place, an array of the segments at which the states stand, and an
    array for each part of the state."""

    def __init__(self, start: Sequence[Node], steps: Node, length: int, room: int) -> None:
        self._steps, self._length, self._parts = steps, length, len(start)
        self._segments = (steps + (length - 1)) / length
        fit = room // max(sum(bytes_of(x.spec) for x in start), 1)
        self._slots = min(max(fit, _FEWEST), _MOST)
        used = ops.binary("max", ops.binary("min", self._segments, self._slots + 1), 1)
        depth, bottom = ops.define_size(used, self._slots + 1, 1), ops.constant(0)
        arrays = (Scatter("set")(blank([depth], x.spec), x, bottom) for x in (bottom, *start))
        self._stack = [bottom, *arrays]

    def fill(self, advance: Advance, others: Sequence[Node]) -> list[Node]:
        """Take all steps, and leave checkpoints on the way. The state has some other parts too."""
        last = ops.binary("max", self._segments - 1, 0)
        carried = self._descend(self._stack, last, advance, others)
        self._stack, others = carried[: len(self._stack)], carried[len(self._stack) :]
        return advance([*_top(self._stack)[1:], *others], *self._span(last))

    def go_back(self, cotangents: Sequence[Node], advance: Advance, reverse: Reverse) -> list[Node]:
        """The cotangents before the first step, from those after the last."""
        held = len(self._stack) if self._parts else 0

        def segment(done: Node, *carried: Node) -> list[Node | bool]:
            target = self._segments - 1 - done
            if not held:
                return [True, *reverse([], *self._span(target), carried)]
            top, *arrays = stack = self._descend(carried[:held], target, advance)
            earlier = reverse(_top(stack)[1:], *self._span(target), carried[held:])
            return [True, top - 1, *arrays, *earlier]

        return control.loop(segment, [*self._stack[:held], *cotangents], self._segments)[held:]

    def _descend(
        self, stack: Sequence[Node], target: Node, advance: Advance, others: Sequence[Node] = ()
    ) -> list[Node]:
        """Push states until the top one is that of a segment."""

        def hop(_: Node, *carried: Node) -> list[Node]:
            (top, *arrays), (place, *state) = carried[: len(stack)], _top(carried[: len(stack)])
            stride = _stride(target - place + 1, self._slots - top)
            span = place * self._length, stride * self._length
            ahead = [place + stride, *advance([*state, *carried[len(stack) :]], *span)]
            pushed = [Scatter("set")(array, x, top + 1) for array, x in zip(arrays, ahead)]
            return [ops.compare("lt", ahead[0], target), top + 1, *pushed, *ahead[len(pushed) :]]

        return control.loop(hop, [*stack, *others], go=ops.compare("lt", _top(stack)[0], target))

    def _span(self, segment: Node) -> tuple[Node, Node]:
        """Its first step, and how many it has."""
        first = segment * self._length
        return first, ops.binary("min", self._steps - first, self._length)


def _top(stack: Sequence[Node]) -> list[Node]:
    return [Gather()(array, stack[0]) for array in stack[1:]]


def _stride(segments: Node, slots: Node) -> Node:
    """How far ahead the next state belongs, with this many to reverse and this many slots left."""

    def repeat_once_more(index: Node, reach: Node, _: Node, further: Node) -> list[Node]:
        """With r = index + 1 repeats, the slots reach `further`, and with r - 1 `reach`."""
        furthest = further * (slots + index + 2) / (index + 2)
        return [ops.compare("lt", furthest, segments), further, further - reach, furthest]

    one, is_short = ops.constant(1), ops.compare("lt", slots + 1, segments)
    reach, with_one_fewer, _ = control.loop(repeat_once_more, [one, one, slots + 1], go=is_short)
    return ops.binary("min", reach, segments - with_one_fewer)
