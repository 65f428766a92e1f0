"""The parts of an attention stage.

Its serial axes are the keys and then the depth, and its body is `score * value`. The score is an
elementwise expression over masks, biases and one `query * key`, which stands for their sum over the
depth. The target is the mean of the values, weighted by the softmax of the scores along the keys.
If the body is cast to half floats, then so is that result, and the weights may be too.

A parallel axis that only the target has cuts the keys into *parts*. A row of the target then has
a part's sum of `exp(score - peak) * value`, and after that the peak and the sum of those exps.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fusery.graph import Node, topological
from fusery.graph.primitives import Binary, Cast, Constant, Select, Unary
from fusery.sizes import is_open, largest
from fusery_compiler.ir.kernel import Access, Stage, loads
from fusery_compiler.ir.scales import can_move

MOST_HEADS = 64  # that are taken together because they share their keys and values
CROWDED_PITCH = 2048  # bytes; rows a multiple of this apart compete for few sets of a cache
PART_STEP = 128  # keys, of which each part has a multiple


@dataclass(frozen=True)
class Attention:
    stage: Stage

    @property
    def key_axis(self) -> int:
        return self.stage.serial_axes[0]

    @property
    def depth_axis(self) -> int:
        return self.stage.serial_axes[1]

    @property
    def column_axis(self) -> int:
        assert self.stage.column_axis is not None
        return self.stage.column_axis

    @property
    def is_rounded(self) -> bool:
        return isinstance(self.stage.body.op, Cast)

    @property
    def _term(self) -> Node:
        return self.stage.body.operands[0] if self.is_rounded else self.stage.body

    @property
    def score(self) -> Node:
        return self._term.operands[0]

    @cached_property
    def dot(self) -> Node:
        products = (x for x in topological([self.score]) if x.op == Binary("mul"))
        return next(x for x in products if any(a.strides[-1] for a in loads([x])))

    @cached_property
    def queries(self) -> Access:
        return loads(self.dot.operands[:1])[0]

    @cached_property
    def keys(self) -> Access:
        return loads(self.dot.operands[1:])[0]

    @cached_property
    def values(self) -> Access:
        return loads(self._term.operands[1:])[0]

    @property
    def masks(self) -> list[Access]:
        """All else that the score reads."""
        return [access for access in loads([self.score]) if not access.strides[-1]]

    @cached_property
    def part_axis(self) -> int | None:
        stage = self.stage
        unread = (i for i in stage.parallel_axes if not any(a.strides[i] for a in stage.loads))
        return next(unread, None)

    @property
    def part_length(self) -> int:
        """The keys of each part, but for those that reach the end."""
        assert self.part_axis is not None
        step = self.stage.sizes[self.part_axis] * PART_STEP
        return (self.stage.sizes[self.key_axis] + step - 1) // step * PART_STEP

    @property
    def peaks(self) -> Access:
        """Those of the parts, from the first column."""
        return self.stage.target.moved(self.stage.columns)

    @property
    def totals(self) -> Access:
        return self.peaks.moved(1)

    @cached_property
    def row_axes(self) -> list[int]:
        """The axes along which the keys and the values stay the same, the longest first."""
        sizes, shared = self.stage.sizes, (self.keys, self.values)
        found = [i for i in self.stage.parallel_axes if not any(a.strides[i] for a in shared)]
        found = [axis for axis in found if axis != self.part_axis]
        return sorted(found, key=lambda i: (is_open(sizes[i]), largest(sizes[i])), reverse=True)

    @property
    def query_axis(self) -> int | None:
        return next(iter(self.row_axes), None)

    @property
    def query_count(self) -> int:
        return 1 if self.query_axis is None else self.stage.sizes[self.query_axis]

    @cached_property
    def group_axes(self) -> list[int]:
        """Those of the query heads that share a key head."""
        fixed = [i for i in self.row_axes[1:] if not is_open(self.stage.sizes[i])]
        return fixed if math.prod(self.stage.sizes[i] for i in fixed) <= MOST_HEADS else []

    @property
    def batch_axes(self) -> list[int]:
        others = (self.column_axis, self.query_axis, *self.group_axes)
        return [axis for axis in self.stage.parallel_axes if axis not in others]

    @cached_property
    def from_dot(self) -> list[Node]:
        """The dot product, and the steps from it to the score."""
        found = [self.dot]
        for node in topological([self.score]):
            if any(x in found for x in node.operands):
                found.append(node)
        return found

    @cached_property
    def scaling(self) -> Node | None:
        """The dot product's only use, if that is a moderate shrinking, which a factor can take."""
        uses = [node for node in self.from_dot if self.dot in node.operands]
        match uses:
            case [Node(Binary("mul" | "div" as fn), [self.dot, Node(Constant() as literal)])]:
                return uses[0] if can_move(fn, literal.evaluate()) else None
        return None

    @cached_property
    def masking(self) -> Literal["selected", "added"] | None:
        """How a score can be shown to be low without its dot product.

        Where a mask is selected, a score that is not NaN when the dot product is does not depend on
        it. Where one is added, a score is at most what it would be for a larger dot product.
        """
        steps = self.from_dot[1:]
        if not any(access.strides[self.key_axis] for access in self.masks):
            return None
        if any(isinstance(node.op, Select) for node in steps):
            return "selected" if all(map(self._passes_nan, steps)) else None
        return "added" if all(map(self._rises, steps)) else None

    def _passes_nan(self, node: Node) -> bool:
        match node.op:
            case Select() | Cast():
                return node.spec.kind == "f"
            case Binary(fn) | Unary(fn):
                return fn in ("add", "sub", "mul", "div", "neg", "tanh")
        return False

    def _rises(self, node: Node) -> bool:
        match node.op, [x for x in node.operands if x not in self.from_dot]:
            case Cast(), _:
                return node.spec.kind == "f"
            case Binary("sub" | "div"), [other] if other is node.operands[0]:
                return False
            case Binary("add" | "sub"), [_]:
                return True
            case Binary("mul" | "div"), [Node(Constant() as factor)]:
                return 0 < float(factor.evaluate()) < math.inf
        return False
