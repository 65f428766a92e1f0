"""Values that a loop's iterations combine into. Each lane, and each task, has a part of its own."""

from dataclasses import dataclass

from fusery.graph.primitives import Binary, identity
from fusery.graph.spec import BOOL, DType, kind_of
from fusery_compiler.backends.cpu.procedures.values import applied
from fusery_compiler.backends.cpu.procedures.vectors import across
from fusery_compiler.backends.elementwise.control import lane
from fusery_compiler.backends.elementwise.number import Number, where
from fusery_compiler.ir.procedures import GREATER, IN_ORDER, LESS, Loop


@dataclass(frozen=True)
class Total:
    fn: str
    dtype: DType

    def start(self, so_far: Number) -> Number:
        """What a part starts from. Most functions can take a value twice."""
        if self.fn not in ("add", "mul", "xor", IN_ORDER):
            return so_far
        if self.fn == "mul" or self.dtype == BOOL:
            return so_far.like(identity("mul" if self.fn == "mul" else "add", self.dtype))
        return so_far.like(-0.0 if kind_of(self.dtype) == "f" else 0)

    def combined(self, so_far: Number, part: Number) -> Number:
        if self.fn in (GREATER, LESS):
            return where(so_far < part if self.fn == GREATER else part < so_far, part, so_far)
        op = Binary("add" if self.fn == IN_ORDER else self.fn)
        return applied(op, [so_far, part], [self.dtype] * 2)

    def with_lanes(self, so_far: Number, parts: Number) -> Number:
        if self.fn != IN_ORDER:
            return self.combined(so_far, across(self.combined, parts))
        for number in range(parts.scope.lanes or 0):
            so_far = self.combined(so_far, lane(parts, number))
        return so_far


def totals_of(loop: Loop) -> list[Total]:
    return [Total(fn, x.dtype) for fn, x in zip(loop.combiners or (), loop.carried)]
