"""Between open sizes and values."""

import numpy as np

from fusery.errors import DTypeError, GraphError, ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.spec import INT64, Array, Spec
from fusery.sizes import Condition, Dim


@primitive
class SizeValue(Primitive):
    """A size as an int64."""

    size: int

    sized = ("size",)
    version = 2

    def infer(self) -> Spec:
        return Spec((), INT64)

    def evaluate(self) -> Array:
        return np.array(self.size, INT64)


@primitive
class DefineSize(Primitive):
    """Gives a dim the value of an int64. One outside the dim's bounds is an error."""

    dim: Dim

    distinct = True
    sized = ("dim",)
    version = 2

    def infer(self, x: Spec) -> Spec:
        if not isinstance(self.dim, Dim):
            raise GraphError(f"only a dim can be defined, not {self.dim}")
        if x != Spec((), INT64):
            raise DTypeError(f"a size is one int64, not {x}")
        return x

    def evaluate(self, x: Array) -> Array:
        return x


@primitive
class Require(Primitive):
    """x, in a call whose sizes make `left <= right`. Any other call is an error."""

    left: int
    right: int

    sized = ("left", "right")
    version = 2

    def infer(self, x: Spec) -> Spec:
        if Condition(self.left, "<=", self.right).never_holds:
            raise ShapeError(f"{x} needs {self.left} <= {self.right}")
        return x

    def conditions(self, x: Spec) -> list[Condition]:
        return [Condition(self.left, "<=", self.right)]

    def evaluate(self, x: Array) -> Array:
        return x
