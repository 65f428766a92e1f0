"""Programs as immutable, typed graphs of primitives."""

from fusery.graph import control, ops
from fusery.graph.graph import Binding, Graph, Port
from fusery.graph.node import Node, Primitive, origin, topological
from fusery.graph.spec import Spec

__all__ = [
    "Binding",
    "Graph",
    "Node",
    "Port",
    "Primitive",
    "Spec",
    "control",
    "ops",
    "origin",
    "topological",
]
