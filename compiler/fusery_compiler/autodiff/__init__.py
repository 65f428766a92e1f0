"""Reverse-mode differentiation: Gradient nodes become ordinary nodes of the same graph."""

from fusery.graph import Graph
from fusery.graph.primitives import StopGradient, Watch


def differentiate(graph: Graph) -> Graph:
    return graph.rewrite(lambda x: x.operands[0] if isinstance(x.op, Watch | StopGradient) else x)
