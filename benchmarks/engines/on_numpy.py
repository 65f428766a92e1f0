"""NumPy, on its own BLAS."""

from benchmarks.programs import with_numpy
from benchmarks.workloads import LEARNING_RATE, Function, Training


def prepare(workload):
    match workload:
        case Function(program=name) if hasattr(with_numpy, name):
            return [getattr(with_numpy, name)]
        case Training(program=name) if hasattr(with_numpy, f"{name}_and_gradients"):
            return [_trainer(getattr(with_numpy, f"{name}_and_gradients"), workload.parameters())]
    return []


def _trainer(loss_and_gradients, parameters):
    def step(images, labels):
        loss, gradients = loss_and_gradients(parameters, images, labels)
        for parameter, gradient in zip(parameters, gradients):
            gradient *= LEARNING_RATE
            parameter -= gradient
        return loss

    return step
