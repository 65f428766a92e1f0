"""Primitives that only the planner makes, and what its rewrites ask of a graph."""

from dataclasses import dataclass

from fusery.graph import Graph, Node, Primitive, Spec
from fusery.graph.primitives import Input
from fusery.graph.spec import FLOAT32, Array


@dataclass(frozen=True)
class RowMajor(Primitive):
    """x, stored in row-major order."""

    tag = "rowmajor"

    def infer(self, x: Spec) -> Spec:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class NarrowProduct(Primitive):
    """The product of ir/narrow.py, summed over the last three axes of operands of one shape."""

    bits: int

    tag = "narrowproduct"

    def infer(self, a: Spec, words: Spec, *scales: Spec) -> Spec:
        return Spec(a.shape[:-3], FLOAT32 if a.dtype == FLOAT32 or scales else "int32")


def fixed_nodes(graph: Graph) -> set[Node]:
    """Those that depend on weights and constants alone."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        is_argument = isinstance(node.op, Input) and not node.op.weight
        if not is_argument and fixed.issuperset(node.operands):
            fixed.add(node)
    return fixed
