"""Neural networks: layers, losses and optimisers, in the manner of PyTorch's."""

from typing import TYPE_CHECKING

from fusery.nn import functional as functional
from fusery.nn.imported import GraphModule as GraphModule
from fusery.nn.layers import (
    BatchNorm as BatchNorm,
    BatchNorm1d as BatchNorm1d,
    BatchNorm2d as BatchNorm2d,
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    ConvTranspose2d as ConvTranspose2d,
    Dropout as Dropout,
    Embedding as Embedding,
    LayerNorm as LayerNorm,
    Linear as Linear,
    MultiheadAttention as MultiheadAttention,
)
from fusery.nn.module import Module as Module, Sequential as Sequential
from fusery.nn.optimizers import (
    SGD as SGD,
    Adam as Adam,
    AdamW as AdamW,
    Optimizer as Optimizer,
    training_step as training_step,
)
from fusery.nn.random import manual_seed as manual_seed
from fusery.nn.wrappers import (
    ELU as ELU,
    GELU as GELU,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AvgPool2d as AvgPool2d,
    BCEWithLogitsLoss as BCEWithLogitsLoss,
    CrossEntropyLoss as CrossEntropyLoss,
    Flatten as Flatten,
    HuberLoss as HuberLoss,
    L1Loss as L1Loss,
    LeakyReLU as LeakyReLU,
    LogSoftmax as LogSoftmax,
    MaxPool2d as MaxPool2d,
    MSELoss as MSELoss,
    NLLLoss as NLLLoss,
    ReLU as ReLU,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Softmax as Softmax,
    Softplus as Softplus,
    Tanh as Tanh,
)

if not TYPE_CHECKING:  # so that `import *` leaves out submodules, such as `random`
    __all__ = ["functional", *(name for name, value in vars().items() if callable(value))]
