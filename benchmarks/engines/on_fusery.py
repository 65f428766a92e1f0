"""Fusery, through its public surface and with its default schedules."""

from functools import partial

import fusery as fy
from benchmarks.engines.exports import onnx_model
from benchmarks.programs import with_fusery, with_numpy
from benchmarks.workloads import LEARNING_RATE, Model, Training


def prepare(workload):
    if isinstance(workload, Model):
        return [loaded(workload)]
    if isinstance(workload, Training):
        step = fy.jit(function_of(workload), donate_argnums=(0,))
        return [partial(step, workload.parameters())]
    return [fy.jit(function_of(workload))]


def loaded(workload, targets=("host",)):
    """Compiled ahead of its first call, for any device."""
    run = fy.Client().compile(graph_of(workload), list(targets)).load()
    if isinstance(workload, Model):
        names = list(workload.named_inputs())
        return lambda *arrays: run(**dict(zip(names, arrays)))
    if isinstance(workload, Training):
        parameters = workload.parameters()
        return lambda *arrays: run(parameters, *arrays)[0]
    return run


def graph_of(workload):
    if isinstance(workload, Model):
        model = onnx_model(workload)
        return fy.from_onnx(model.path, model.dims)
    if isinstance(workload, Training):
        arguments = workload.parameters(), *workload.inputs()
        return fy.trace(function_of(workload), *arguments, donate_argnums=(0,))
    return fy.trace(function_of(workload), *workload.inputs())


def function_of(workload):
    """For training, a step that updates its first argument."""
    function = getattr(with_fusery, workload.program, None) or getattr(with_numpy, workload.program)

    def step(parameters, images, labels):
        value, gradients = fy.value_and_grad(function)(parameters, images, labels)
        for parameter, gradient in zip(parameters, gradients):
            parameter -= LEARNING_RATE * gradient
        return value

    return step if isinstance(workload, Training) else function
