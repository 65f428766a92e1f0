"""Optimisers, which update parameters in place, and the training step that runs one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusery.array import Tensor
from fusery.errors import ArgumentError, ShapeError
from fusery.graph import Node, ops, topological
from fusery.graph.primitives import Watch
from fusery.graph.spec import FLOAT64, Array, accumulator
from fusery.nn.module import Stateful, parameter_places
from fusery.nn.operands import Value, as_type, node_of, result, wide
from fusery.tracing import jit, value_and_grad
from fusery.tracing.calls import Traceable
from fusery.tracing.jitting import Jitted
from fusery.trees import flatten


def _parameters(model: Any) -> list[Value]:
    leaves = flatten(model)[0]
    return [leaves[index] for index in parameter_places(model)]


class Optimizer(Stateful):
    """The base of optimisers. A `model` is a module, or any nesting of arrays."""

    def __init__(self, model: Any, lr: float, averages: int) -> None:
        parameters = _parameters(model)
        if not parameters:
            raise ArgumentError("there is nothing to optimise", hint="pass a model or its arrays")
        self.rate = np.array(lr, FLOAT64)  # an array, so that a new one does not recompile
        self.steps = np.zeros((), np.int64)
        # An array that the model holds in several places is one parameter.
        places: dict[int, list[int]] = {}
        for place, parameter in enumerate(parameters):
            places.setdefault(id(parameter), []).append(place)
        self.places = tuple(map(tuple, places.values()))
        distinct = [parameters[first] for first, *_ in self.places]
        self.averages = [
            [np.zeros(p.shape, accumulator(p.dtype)) for _ in range(averages)] for p in distinct
        ]

    @property
    def lr(self) -> float:
        return float(self.rate)

    @lr.setter
    def lr(self, value: float) -> None:
        self.rate[...] = value

    def step(self, model: Any, gradients: Any) -> None:
        """Update the model in place, by gradients that nest as it does."""
        _compiled_update(self, model, gradients)

    def updated(self, p: Node, grad: Node, rate: Node, averages: Sequence[Node]) -> list[Node]:
        """A parameter's next value, followed by those of its running averages."""
        raise ArgumentError(f"{type(self).__name__} cannot step", hint="give it an updated()")


def _update(optimizer: Optimizer, model: Any, gradients: Any) -> None:
    parameters, grads = _parameters(model), _parameters(gradients)
    shapes = [p.shape for p in parameters]
    if shapes != [g.shape for g in grads] or len(shapes) != sum(map(len, optimizer.places)):
        raise ShapeError("the model, its gradients and the optimiser must hold the same parameters")
    optimizer.steps[...] = Tensor(node_of(optimizer.steps) + 1)
    for (first, *others), averages in zip(optimizer.places, optimizer.averages):
        parameter, grad = parameters[first], sum((grads[i] for i in others), grads[first])
        p, g, rate = (wide(x, parameter.dtype) for x in (parameter, grad, optimizer.rate))
        values = optimizer.updated(p, g, rate, [node_of(average) for average in averages])
        for array, value in zip([parameter, *averages], values):
            array[...] = result(value, array.dtype)


# Shapes that differ from call to call are those of different models.
_compiled_update = Jitted(Traceable(_update, donated=(0, 1)), opens_axes=False)


class SGD(Optimizer):
    def __init__(
        self,
        model: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(model, lr, averages=1 if momentum else 0)
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov

    def updated(self, p: Node, grad: Node, rate: Node, averages: Sequence[Node]) -> list[Node]:
        if self.weight_decay:
            grad = grad + self.weight_decay * p
        if not averages:
            return [p - rate * grad]
        velocity = self.momentum * averages[0] + grad
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return [p - rate * direction, velocity]


class Adam(Optimizer):
    def __init__(
        self,
        model: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(model, lr, averages=2)
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay

    def decayed(self, p: Node, grad: Node, rate: Node) -> tuple[Node, Node]:
        return p, grad + self.weight_decay * p

    def updated(self, p: Node, grad: Node, rate: Node, averages: Sequence[Node]) -> list[Node]:
        if self.weight_decay:
            p, grad = self.decayed(p, grad, rate)
        beta1, beta2 = self.betas
        mean = beta1 * averages[0] + (1 - beta1) * grad
        square = beta2 * averages[1] + (1 - beta2) * (grad * grad)
        steps = as_type(self.steps, FLOAT64)
        unbias1, unbias2 = (
            ops.cast(1 / (1 - ops.binary("pow", beta, steps)), p.dtype) for beta in self.betas
        )
        spread = ops.unary("sqrt", square * unbias2) + self.eps
        return [p - rate * unbias1 * mean / spread, mean, square]


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the parameters apart from their gradients."""

    def __init__(
        self,
        model: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(model, lr, betas, eps, weight_decay)

    def decayed(self, p: Node, grad: Node, rate: Node) -> tuple[Node, Node]:
        return p * (1 - rate * self.weight_decay), grad


def training_step(
    model: Any, optimizer: Optimizer, loss: Callable[..., Value]
) -> Callable[..., Array]:
    """A function of a batch that trains on it, and gives `loss(model, *batch)` as it was before.

    Forward, backward and update are one compiled artifact, which changes the model in place.
    """

    def step(model: Any, optimizer: Optimizer, /, *batch: Value, **named: Value) -> Value:
        value, gradients = value_and_grad(loss)(model, *batch, **named)
        if not any(isinstance(node.op, Watch) for node in topological([node_of(value)])):
            raise ArgumentError(
                "the loss does not use the model that it is given, so nothing would be trained",
                hint="write loss(model, *batch), and call that model, not one that it captures",
            )
        optimizer.step(model, gradients)
        return value

    compiled = jit(step, donate_argnums=(0, 1))
    return lambda *batch, **named: compiled(model, optimizer, *batch, **named)
