"""A check of the data that fails with an error of its own."""

from fusery.errors import FuseryError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.spec import Array, Spec


@primitive
class Assert(Primitive):
    """Some bools, which must all be true. Like any node, it runs only if its result is needed."""

    error: str  # the code of the error to raise
    message: str

    raises = True
    version = 4

    def infer(self, holds: Spec) -> Spec:
        checks.kinds("an assertion", holds, "b")
        return holds

    def evaluate(self, holds: Array) -> Array:
        if not holds.all():
            raise FuseryError.from_problem({"code": self.error, "detail": self.message})
        return holds
