"""A primitive that only the planner makes."""

from dataclasses import dataclass

from fusery.graph import Primitive, Spec
from fusery.graph.spec import Array


@dataclass(frozen=True)
class RowMajor(Primitive):
    """x, stored in row-major order."""

    tag = "rowmajor"

    def infer(self, x: Spec) -> Spec:
        return x

    def evaluate(self, x: Array) -> Array:
        return x
