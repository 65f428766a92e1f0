"""What a call checks between its kernels."""

from dataclasses import dataclass

from fusery.formats.artifact import Assertion
from fusery.graph import Node
from fusery.sizes import Condition, Dim
from fusery_compiler.ir.kernel import Access, Buffer


@dataclass(frozen=True)
class Bounds:
    """The extremes of some indices, which must lie within an axis of `size`."""

    buffers: tuple[Buffer, ...]  # the lowest, the highest, and the size if that is open
    size: int
    indices: Node
    origin: str = ""


@dataclass(frozen=True)
class Requirement:
    """The value of a dim, the margin of a condition, or whether an assertion holds.
    No later stage may run before its check."""

    value: Access
    reason: Dim | Condition | Assertion
    origin: str = ""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.value.buffer,)

    @property
    def range(self) -> tuple[int, int]:
        if isinstance(self.reason, Dim):
            return self.reason.range
        if isinstance(self.reason, Assertion):
            return 1, 2**63 - 1  # which is the least of no flags
        return 0, 0 if self.reason.relation == "==" else 2**63 - 1
