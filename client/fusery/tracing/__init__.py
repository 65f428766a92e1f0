"""From Python functions to graphs, and from calls to compiled code."""

from fusery.tracing.effects import Purity
from fusery.tracing.gradients import grad, stop_gradient, value_and_grad, vjp
from fusery.tracing.graphs import parameter, purity, trace
from fusery.tracing.jitting import jit

__all__ = [
    "Purity",
    "grad",
    "jit",
    "parameter",
    "purity",
    "stop_gradient",
    "trace",
    "value_and_grad",
    "vjp",
]
