"""Fusery's thin client: build a graph, have it compiled, and run the result."""

from fusery.errors import FuseryError
from fusery.graph import Graph, Spec
from fusery.onnx import from_onnx, from_torch
from fusery.schedule import Schedule

__all__ = ["FuseryError", "Graph", "Schedule", "Spec", "from_onnx", "from_torch"]
