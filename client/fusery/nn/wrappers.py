"""Modules without arrays: each is a function of `functional`, with its settings fixed."""

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

from fusery.array import Tensor
from fusery.errors import ArgumentError
from fusery.graph import ops
from fusery.graph.node import current_origin
from fusery.nn import functional
from fusery.nn.module import Module
from fusery.nn.operands import Value, node_of
from fusery.nn.spatial import per_axis


class Function(Module):
    """It is made with those arguments of `function` that follow the arrays."""

    function: ClassVar[Callable[..., Tensor]]
    arrays: ClassVar[int] = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(type(self).function)
        try:
            given = signature.bind(*[None] * self.arrays, *args, **kwargs).arguments
        except TypeError as error:
            known = ", ".join(list(signature.parameters)[self.arrays :]) or "no arguments"
            raise ArgumentError(
                f"{type(self).__name__}: {error}", hint=f"it takes {known}", where=current_origin()
            ) from None
        self.settings = dict(list(given.items())[self.arrays :])

    def forward(self, *arrays: Value) -> Tensor:
        return type(self).function(*arrays, **self.settings)


class ReLU(Function):
    function = functional.relu


class LeakyReLU(Function):
    function = functional.leaky_relu


class ELU(Function):
    function = functional.elu


class GELU(Function):
    function = functional.gelu


class SiLU(Function):
    function = functional.silu


class Sigmoid(Function):
    function = functional.sigmoid


class Tanh(Function):
    function = functional.tanh


class Softplus(Function):
    function = functional.softplus


class Softmax(Function):
    function = functional.softmax


class LogSoftmax(Function):
    function = functional.log_softmax


class _Pool2d(Function):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        name, size = next(iter(self.settings.items()))
        self.settings[name] = per_axis(size, 2, name)  # two axes, with a batch or without


class MaxPool2d(_Pool2d):
    function = functional.max_pool


class AvgPool2d(_Pool2d):
    function = functional.avg_pool


class AdaptiveAvgPool2d(_Pool2d):
    function = functional.adaptive_avg_pool


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Value) -> Tensor:
        node = node_of(x)
        first, last = (ops.normalize_axis(a, node.ndim) for a in (self.start_dim, self.end_dim))
        merged = math.prod(node.shape[first : last + 1])
        return Tensor(ops.reshape(node, (*node.shape[:first], merged, *node.shape[last + 1 :])))


class MSELoss(Function):
    function, arrays = functional.mse_loss, 2


class L1Loss(Function):
    function, arrays = functional.l1_loss, 2


class HuberLoss(Function):
    function, arrays = functional.huber_loss, 2


class BCEWithLogitsLoss(Function):
    function, arrays = functional.binary_cross_entropy_with_logits, 2


class NLLLoss(Function):
    function, arrays = functional.nll_loss, 2


class CrossEntropyLoss(Function):
    function, arrays = functional.cross_entropy, 2
