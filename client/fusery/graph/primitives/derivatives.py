"""Requests for gradients, which the compiler expands into ordinary nodes."""

from fusery.errors import GraphError, UnsupportedError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.spec import Array, Spec


@primitive
class Watch(Primitive):
    """x, marked as a value to differentiate by, so that no equal value is taken for it."""

    distinct = True

    def infer(self, x: Spec) -> Spec:
        checks.kinds("differentiation", x, "fc")
        return x

    def evaluate(self, x: Array) -> Array:
        return x


@primitive
class StopGradient(Primitive):
    def infer(self, x: Spec) -> Spec:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


@primitive
class StraightThrough(Primitive):
    """`rounded`, with the gradient of the x that it stands for. Rounding's own is zero."""

    version = 3

    def infer(self, x: Spec, rounded: Spec) -> Spec:
        checks.same_dtype("rounding", x, rounded)
        checks.same_shape("rounding", x, rounded)
        return x

    def evaluate(self, x: Array, rounded: Array) -> Array:
        return rounded


@primitive
class Gradient(Primitive):
    """A vector-Jacobian product. The operands are a Watch node, n results and their n cotangents.

    Gradient nodes with the same results and cotangents share one backward pass.
    """

    def infer(self, watched: Spec, *rest: Spec) -> Spec:
        half = len(rest) // 2
        if not rest or rest[:half] != rest[half:]:
            raise GraphError(f"each result needs a cotangent of its own type, but got {rest}")
        for x in (watched, *rest):
            checks.kinds("differentiation", x, "fc")
        return watched

    def evaluate(self, *operands: Array) -> Array:
        raise UnsupportedError(
            "the reference interpreter cannot differentiate", hint="compile the graph instead"
        )
