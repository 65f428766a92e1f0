"""The backend of `torch.compile(model, backend="fusery")`.

AOTAutograd turns each graph that Dynamo captures into graphs of ATen operators: one for inference,
or a forward and a backward one. `splitting.py` cuts each into pieces for Fusery and what is left to
PyTorch, and a piece is built when its first call shows how the tensors lie.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from fusery.torch.backend import fallbacks, lists, overlaps, saving
from fusery.torch.backend.settings import Settings
from fusery.torch.backend.splitting import split
from fusery.torch.decompositions import decompositions


class Backend:
    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        settings = Settings.of(mode, options)
        if fallbacks.is_elsewhere(module, settings):
            return module.forward
        compiler = aot_autograd(
            inference_compiler=partial(_for_inference, settings),
            fw_compiler=partial(_compiled, settings),
            partition_fn=partial(_partitioned, settings),
            decompositions=decompositions() | lists.DECOMPOSITIONS | saving.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        return overlaps.checked(compiler(module, examples), module, examples, settings)

    def reset(self) -> None:
        """For `torch.compiler.reset`."""
        fallbacks.forget_warnings()


backend = Backend()


def _for_inference(settings: Settings, module: fx.GraphModule, examples: Any) -> Any:
    fallbacks.find([module], settings)
    metadata = TracingContext.get().fw_metadata
    placeholders = module.graph.find_nodes(op="placeholder")
    frozen = []
    if settings.freezing and metadata and not torch.is_grad_enabled():
        frozen = [placeholders[i] for i in metadata.static_input_indices]
    return make_boxed_func(split(module, settings, frozen).forward)


def _partitioned(settings: Settings, joint: fx.GraphModule, examples: Any, **how: Any) -> Any:
    halves = saving.partition(joint, examples, **how)
    fallbacks.find(halves, settings)
    return halves


def _compiled(settings: Settings, module: fx.GraphModule, examples: Any) -> Any:
    return make_boxed_func(split(module, settings).forward)
