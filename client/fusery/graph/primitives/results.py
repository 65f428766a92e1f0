"""Reading a loop or a branch, which `fusery.graph.control` defines."""

from collections.abc import Sequence

from fusery.graph.node import Primitive, primitive
from fusery.graph.spec import Array, Spec


@primitive
class Result(Primitive):
    """One of its operand's results. The graph checks that it has this type."""

    index: int
    spec: Spec

    sized = ("spec",)
    version = 4

    def infer(self, control: Spec) -> Spec:
        return self.spec

    def evaluate(self, results: Sequence[Array]) -> Array:
        return results[self.index]
