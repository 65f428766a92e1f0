"""Fusery's thin client: build a graph, have it compiled, and run the result."""

from fusery.build import Build
from fusery.client import Client
from fusery.errors import FuseryError
from fusery.graph import Graph, Spec
from fusery.job import Job
from fusery.loading import load
from fusery.onnx import from_onnx, from_torch
from fusery.schedule import Schedule

__all__ = [
    "Build",
    "Client",
    "FuseryError",
    "Graph",
    "Job",
    "Schedule",
    "Spec",
    "from_onnx",
    "from_torch",
    "load",
]
