"""What the items of a list have in common, so that the rows of one array can hold them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusery.array import Tensor
from fusery.graph import ops
from fusery.tracing.flow import kinds
from fusery.tracing.flow.kinds import Kind
from fusery.tracing.flow.scopes import StateError, refusal


@dataclass(frozen=True)
class Form:
    """Of an item: a number or an array, or lists or tuples of numbers."""

    kind: Kind
    nesting: tuple[tuple[type, int], ...] = ()  # the class and the length of each level

    @staticmethod
    def of_leaf(item: Any) -> "Form":
        """Of a number or an array."""
        return Form(_kind_of([item]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(length for _, length in self.nesting), *self.kind.spec.shape)

    def blank(self, count: int) -> Tensor:
        """An array with a row for each of so many items."""
        return Tensor(ops.blank((count, *self.shape), self.kind.spec.dtype))

    def joined(self, other: "Form") -> "Form":
        if self == other:
            return self
        if self.shape != other.shape or self.nesting != other.nesting:
            raise list_refusal("the items of this list differ in shape")
        if self.kind.spec.shape and self.kind.spec != other.kind.spec:
            raise list_refusal("the arrays in this list differ in dtype")
        both = self.kind, other.kind
        examples = [x.tensor(ops.blank(x.spec.shape, x.spec.dtype), ()) for x in both]
        kind = _kind_of(examples)
        if not all(np.can_cast(x.spec.dtype, kind.spec.dtype) for x in both):
            raise list_refusal(f"this list holds Python's numbers beside {kind.spec.dtype}")
        return Form(kind, self.nesting)

    def listed(self, array: Any, level: int) -> Any:
        """A call's result as the list that it stands for."""
        if level > len(self.nesting):
            return array.item() if self.kind.weak else array
        kind = self.nesting[level - 1][0] if level else list
        return kind(self.listed(row, level + 1) for row in array)


def _kind_of(values: list[Any]) -> Kind:
    try:
        kind = kinds.common(values, kinds.Rules(ops.next_serial(), may_vary=False))
    except kinds.Mismatch:
        raise list_refusal("this list holds more than numbers or arrays of one shape") from None
    if kind.spec.is_open:
        raise list_refusal("this list holds arrays of an open size")
    return kind


def list_refusal(problem: str) -> StateError:
    return refusal(problem, "make an array of the largest size, write into that, and count")
