"""Requests for derivatives, which the compiler expands into ordinary nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fusery.errors import GraphError, UnsupportedError
from fusery.graph.node import Node, Primitive, primitive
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


class Derivative(Primitive, ABC):
    """A request for a derivative."""

    @abstractmethod
    def watched(self, operands: Sequence[Node]) -> Sequence[Node]:
        """The operands by which it differentiates."""

    def evaluate(self, *operands: Array) -> Array:
        raise UnsupportedError(
            "the reference interpreter cannot differentiate", hint="compile the graph instead"
        )


def _check_pairs(first: Spec, rest: tuple[Spec, ...], need: str) -> None:
    half = len(rest) // 2
    if not rest or rest[:half] != rest[half:]:
        raise GraphError(f"{need} of its own type, but got {rest}")
    for x in (first, *rest):
        checks.kinds("differentiation", x, "fc")


@primitive
class Gradient(Derivative):
    """A vector-Jacobian product. The operands are a Watch node, n results and their n cotangents.

    Gradient nodes with the same results and cotangents share one backward pass.
    """

    def infer(self, watched: Spec, *rest: Spec) -> Spec:
        _check_pairs(watched, rest, "each result needs a cotangent")
        return watched

    def watched(self, operands: Sequence[Node]) -> Sequence[Node]:
        return operands[:1]


@primitive
class Tangent(Derivative):
    """A Jacobian-vector product. The operands are a result, n Watch nodes and their n tangents.

    Tangent nodes with the same Watch nodes and tangents share one forward pass.
    """

    version = 4

    def infer(self, result: Spec, *rest: Spec) -> Spec:
        _check_pairs(result, rest, "each watched value needs a tangent")
        return result

    def watched(self, operands: Sequence[Node]) -> Sequence[Node]:
        return operands[1 : 1 + len(operands) // 2]
