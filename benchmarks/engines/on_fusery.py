"""Fusery, through its public surface and with its default schedules."""

from functools import partial

import fusery as fy
from benchmarks.engines.exports import onnx_model
from benchmarks.programs import with_fusery, with_numpy
from benchmarks.workloads import LEARNING_RATE, Model, Training


def prepare(workload):
    if isinstance(workload, Model):
        model = onnx_model(workload)
        run = fy.Client().compile(fy.from_onnx(model.path, model.dims)).load()
        return [lambda *arrays: run(**dict(zip(model.inputs, arrays)))]
    function = getattr(with_fusery, workload.program, None) or getattr(with_numpy, workload.program)
    if isinstance(workload, Training):
        return [partial(_step(function), workload.parameters())]
    return [fy.jit(function)]


def _step(loss):
    def step(parameters, images, labels):
        value, gradients = fy.value_and_grad(loss)(parameters, images, labels)
        for parameter, gradient in zip(parameters, gradients):
            parameter -= LEARNING_RATE * gradient
        return value

    return fy.jit(step, donate_argnums=(0,))
