"""The two sides of a product, each as a formula for one element."""

from dataclasses import dataclass
from functools import cached_property

from fusery.graph import Node
from fusery_compiler.ir.kernel import IOTA, Access, Load, Stage, load, loads
from fusery_compiler.ir.narrow import Parts


@dataclass(frozen=True)
class Factor:
    """A load, or in the product of ir/narrow.py perhaps a widened code, times any scale."""

    value: Node

    @staticmethod
    def pair(stage: Stage) -> tuple["Factor", "Factor"]:
        if not stage.bits:
            a, b = map(load, stage.factors)
        elif Parts.of(stage).b_scales:
            product, scale = stage.body.operands
            a, b = product.operands[0], product.operands[1] * scale
        else:
            a, b = stage.body.operands
        return Factor(a), Factor(b)

    @cached_property
    def reads(self) -> list[Access]:
        """Its elements or its codes, and then any scales."""
        return [access for access in loads([self.value]) if access.buffer is not IOTA]

    @property
    def is_coded(self) -> bool:
        return not isinstance(self.value.op, Load)

    @property
    def is_packed(self) -> bool:
        """Whether it counts along the codes of a word, which are the stage's last axis."""
        return any(access.buffer is IOTA for access in loads([self.value]))

    def varies(self, axis: int) -> bool:
        return any(access.strides[axis] for access in self.reads)
