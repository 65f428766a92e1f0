"""What runs inside a backend's process."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import transformers

from benchmarks.engines import on_torch  # noqa: F401, for its cache and its threads
from benchmarks.stopwatch import Way
from benchmarks.torch_compile import TRAININGS, Variant, workloads

transformers.logging.set_verbosity_error()


def prepare(backend: str | None, name: str, variant: Variant) -> list[Way]:
    """A result is a model's first output, or a step's loss. With no backend, it runs eagerly."""
    torch.manual_seed(0)
    model, *rest = getattr(workloads, name)(variant)
    model.train(name in TRAININGS)
    if backend:
        torch.compiler.reset()
        torch._inductor.config.freezing = variant.freezing
        model = torch.compile(model, backend=backend, fullgraph=True, dynamic=variant.dynamic)
    if name in TRAININGS:
        call = _trainer(model, *rest)
    else:
        call = torch.no_grad()(lambda: model(**rest[0])[0])
    return [Way(call, lambda: call().detach().numpy())]


def results_of(backend: str | None, name: str, variant: Variant) -> np.ndarray:
    """Of one call of a model, or of all the steps of a training."""
    [way] = prepare(backend, name, variant)
    return np.array([way.result() for _ in range(variant.steps if name in TRAININGS else 1)])


def _trainer(model, batches, optimizer) -> Callable[[], torch.Tensor]:
    turns = itertools.cycle(batches)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(**next(turns)).loss
        loss.backward()
        optimizer.step()
        return loss

    return step
