"""PyTorch, eager and under `torch.compile`."""

import logging
import os
import warnings

import torch

from benchmarks.engines import cores
from benchmarks.files import CACHE
from benchmarks.programs import with_torch
from benchmarks.workloads import LEARNING_RATE, Model, Training

os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))
torch.set_num_threads(cores())


def prepare(workload):
    if isinstance(workload, Training):
        return [_eager_trainer(workload)]
    return [on_arrays(function) for function in _functions(workload)]


def prepare_compiled(workload, freezing=True):
    torch.compiler.reset()  # past its limit on recompiles, torch.compile silently runs eagerly
    if isinstance(workload, Training):
        return [_compiled_trainer(workload)]
    # Freezing folds and packs a model's weights, and picks the layout of its convolutions.
    torch._inductor.config.freezing = freezing and isinstance(workload, Model)
    return [on_arrays(torch.compile(_functions(workload)[0], fullgraph=True, dynamic=False))]


def on_arrays(function):
    def call(*arrays):
        with torch.no_grad():
            return function(*map(torch.from_numpy, arrays)).numpy()

    return call


def network(workload):
    from transformers import logging as hub_logging

    from benchmarks.programs import networks

    hub_logging.set_verbosity_error()
    hub_logging.disable_progress_bar()
    return getattr(networks, workload.program)().eval()


def forward(module, names):
    return lambda *tensors: module(**dict(zip(names, tensors)))[0]


def _functions(workload):
    if not isinstance(workload, Model):
        return [getattr(with_torch, workload.program)]
    names = list(workload.named_inputs())
    modules = [network(workload)]
    if "pixel_values" in names:
        modules.append(network(workload).to(memory_format=torch.channels_last))
    return [forward(module, names) for module in modules]


def _eager_trainer(workload):
    loss = getattr(with_torch, workload.program)
    parameters = [torch.from_numpy(array).requires_grad_() for array in workload.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=LEARNING_RATE, fused=True)

    def step(images, labels):
        optimizer.zero_grad()
        value = loss(parameters, torch.from_numpy(images), torch.from_numpy(labels))
        value.backward()
        optimizer.step()
        return value.detach().numpy()

    return step


def _compiled_trainer(workload):
    """The whole step as one graph, which `backward()` would break in three."""
    loss = getattr(with_torch, workload.program)
    parameters = [torch.from_numpy(array) for array in workload.parameters()]

    @torch.compile(fullgraph=True, dynamic=False)
    def step(images, labels):
        gradients, value = torch.func.grad_and_value(loss)(parameters, images, labels)
        for parameter, gradient in zip(parameters, gradients):
            parameter.sub_(gradient, alpha=LEARNING_RATE)
        return value

    return on_arrays(step)


def export(workload, path):
    """Write the workload as an ONNX model."""
    if isinstance(workload, Model):
        module = network(workload)
    else:
        module = _Function(getattr(with_torch, workload.program)).eval()
    tensors = tuple(map(torch.from_numpy, workload.inputs()))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    torch.onnx.export(module, tensors, path, external_data=False, verbose=False)


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)
