"""`jax.jit` on XLA's CPU back end. The models have no JAX implementation."""

import importlib.util

import jax
import numpy as np

from benchmarks.programs import with_jax, with_numpy
from benchmarks.workloads import LEARNING_RATE, Model, Training


def prepare(workload):
    if isinstance(workload, Model):
        return []
    if isinstance(workload, Training):
        return [_trainer(function, workload.parameters()) for function in _functions(workload)]
    return [_on_arrays(function) for function in _functions(workload)]


def export(workload, path):
    """Write the workload as StableHLO."""
    arguments = workload.inputs()
    if isinstance(workload, Training):
        arguments.insert(0, workload.parameters())
    function = jax.jit(_functions(workload)[0].__wrapped__)  # without donation
    with jax.enable_x64(True):  # so that it takes the int64 arrays that the others are given
        path.write_text(function.lower(*arguments).as_text())


def _functions(workload):
    """JAX's own spelling and NumPy's, since either may be the faster."""
    jax.config.update("jax_enable_x64", getattr(workload, "dtype", None) == "float64")
    twin = importlib.util.module_from_spec(with_numpy.__spec__)
    twin.__loader__.exec_module(twin)
    twin.np = jax.numpy
    name = workload.program
    functions = [getattr(module, name) for module in (with_jax, twin) if hasattr(module, name)]
    if isinstance(workload, Training):
        return [jax.jit(_step(loss), donate_argnums=0) for loss in functions]
    return [jax.jit(function) for function in functions]


def _on_arrays(function):
    return lambda *arrays: np.asarray(function(*arrays))


def _step(loss):
    def step(parameters, images, labels):
        value, gradients = jax.value_and_grad(loss)(parameters, images, labels)
        return value, [p - LEARNING_RATE * g for p, g in zip(parameters, gradients)]

    return step


def _trainer(step, arrays):
    parameters = [jax.numpy.array(array) for array in arrays]

    def call(images, labels):
        value, parameters[:] = step(parameters, images, labels)
        return np.asarray(value)

    return call
