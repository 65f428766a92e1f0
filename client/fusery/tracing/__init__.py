"""From Python functions to graphs, and from calls to compiled code."""

from fusery.tracing.control import cond, scan, while_loop
from fusery.tracing.effects import Purity
from fusery.tracing.gradients import grad, stop_gradient, value_and_grad, vjp
from fusery.tracing.graphs import parameter, purity, trace
from fusery.tracing.jacobians import hessian, jacobian, jvp
from fusery.tracing.jitting import jit
from fusery.tracing.vectorizing import vmap

__all__ = [
    "Purity",
    "cond",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "parameter",
    "purity",
    "scan",
    "stop_gradient",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
