"""Fusery's thin client: build a graph, have it compiled, and run the result."""

from fusery.array import Tensor, asarray, erf
from fusery.build import Build
from fusery.client import Client
from fusery.errors import FuseryError
from fusery.graph import Graph, Spec
from fusery.job import Job
from fusery.loading import load
from fusery.onnx import from_onnx, from_torch
from fusery.schedule import Schedule
from fusery.tracing import (
    Purity,
    grad,
    jit,
    parameter,
    purity,
    stop_gradient,
    trace,
    value_and_grad,
    vjp,
)

__all__ = [
    "Build",
    "Client",
    "FuseryError",
    "Graph",
    "Job",
    "Purity",
    "Schedule",
    "Spec",
    "Tensor",
    "asarray",
    "erf",
    "from_onnx",
    "from_torch",
    "grad",
    "jit",
    "load",
    "parameter",
    "purity",
    "stop_gradient",
    "trace",
    "value_and_grad",
    "vjp",
]
