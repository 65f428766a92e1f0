"""What a call checks between its kernels."""

from dataclasses import dataclass

from fusery.graph import Node
from fusery.sizes import Condition, Dim
from fusery_compiler.ir.kernel import Access, Buffer


@dataclass(frozen=True)
class Bounds:
    """The extremes of some indices, which must lie within an axis of `size`."""

    buffers: tuple[Buffer, ...]  # the lowest, the highest, and the size if that is open
    size: int
    indices: Node


@dataclass(frozen=True)
class Requirement:
    """The value of a dim, or the margin of a condition. No later stage may run before its check."""

    value: Access
    reason: Dim | Condition

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.value.buffer,)

    @property
    def range(self) -> tuple[int, int]:
        if isinstance(self.reason, Dim):
            return self.reason.range
        return 0, 0 if self.reason.relation == "==" else 2**63 - 1
