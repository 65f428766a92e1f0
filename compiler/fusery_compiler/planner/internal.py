"""Primitives that only the planner makes, and what its rewrites ask of a graph."""

from dataclasses import dataclass

import numpy as np

from fusery.graph import Graph, Node, Primitive, Spec
from fusery.graph.primitives import ArgSort, Input, MatMul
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
class Sort(Primitive):
    """x, in the order that `ArgSort` gives."""

    axis: int

    tag = "sort"

    def infer(self, x: Spec) -> Spec:
        return x

    def evaluate(self, x: Array) -> Array:
        return np.take_along_axis(x, ArgSort(self.axis).evaluate(x), self.axis)


@dataclass(frozen=True)
class Finished(RowMajor):
    """x, all of which is stored before anything reads it: no kernel does both."""


@dataclass(frozen=True)
class NarrowProduct(Primitive):
    """The product of ir/narrow.py, summed over the last three axes of operands of one shape."""

    bits: int

    tag = "narrowproduct"

    def infer(self, a: Spec, words: Spec, *scales: Spec) -> Spec:
        return Spec(a.shape[:-3], FLOAT32 if a.dtype == FLOAT32 or scales else "int32")


@dataclass(frozen=True)
class ChainedProduct(MatMul):
    """One of a chain of small products, which may share a kernel with what leads up to them.

    The chain works on that many `pieces`, each of which fits in a cache.
    """

    pieces: int


def fixed_nodes(graph: Graph) -> set[Node]:
    """Those that depend on weights and constants alone. A loop or a branch runs in each call."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        is_argument = isinstance(node.op, Input) and not node.op.weight
        if not (is_argument or node.op.bodies) and fixed.issuperset(node.operands):
            fixed.add(node)
    return fixed


@dataclass(frozen=True)
class Scores(Primitive):
    """A matrix product that only an `Attention` needs, by way of views and elementwise work."""

    tag = "scores"

    def infer(self, queries: Spec, keys: Spec) -> Spec:
        return MatMul().infer(queries, keys)

    def evaluate(self, queries: Array, keys: Array) -> Array:
        return MatMul().evaluate(queries, keys)


@dataclass(frozen=True)
class Attention(Primitive):
    """The softmax of each row of the scores, times the values."""

    tag = "attention"

    def infer(self, scores: Spec, values: Spec) -> Spec:
        return MatMul().infer(scores, values)

    def evaluate(self, scores: Array, values: Array) -> Array:
        terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return MatMul().evaluate(terms / terms.sum(-1, keepdims=True), values)
