"""What a rule is, and what it is told about the ATen call that it translates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload

from fusery.graph import Node, complexes, ops
from fusery.graph.primitives import Gradient, StraightThrough, Watch
from fusery.graph.spec import INT32, DType, Shape, accumulator, kind_of
from fusery.sizes import is_open
from fusery.torch.tensors import Dims, dtype_of, spec_of

Scalar: TypeAlias = Node | int | float | bool  # a number, an open size, or a node without axes
Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*operators: str) -> Callable[[R], R]:
    """Enter a function in the table. It takes a `Call` and the arguments, with their defaults.

    A name is an overload, such as `max.dim`. Without one, it stands for all that have a kernel of
    their own and write nothing. The importer rounds each result to the dtype that PyTorch gives it,
    adds or drops the axes of one with a single element, and makes those that are empty.
    """

    def enter(function: R) -> R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return enter


def rule_for(operator: OpOverload) -> Rule | None:
    name, overload = name_of(operator), operator._overloadname or "default"
    if exact := RULES.get(f"{name}.{overload}"):
        return exact
    is_composite = torch._C._dispatch_has_kernel(operator._name) and (
        operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    )
    return None if is_composite or operator._schema.is_mutable else RULES.get(name)


def name_of(operator: OpOverload) -> str:
    """Without the overload. To us a view and its copy are the same."""
    name = operator._schema.name.removeprefix("aten::")
    return name.removesuffix("_copy") if torch.Tag.view_copy in operator.tags else name


@dataclass(frozen=True)
class Call:
    """One use of an operator."""

    node: fx.Node
    dims: Dims
    state: Callable[[], Node]  # of a stream of random numbers, a new one each time
    check: Callable[[Node, str], None]  # makes a call fail unless all of these bools are true

    @property
    def name(self) -> str:
        assert isinstance(self.node.target, OpOverload)
        return name_of(self.node.target)

    @property
    def result(self) -> Any:
        """PyTorch's example of the first result."""
        value = self.node.meta["val"]
        several = isinstance(value, tuple | list)
        return next(x for x in value if x is not None) if several else value

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result.dtype)

    @property
    def shape(self) -> Shape:
        return spec_of(self.result, self.dims).shape

    def example(self, position: int) -> Any:
        """PyTorch's example of an argument."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, fx.Node) else argument

    def typed(self, x: Scalar) -> Node:
        """In the dtype of the result."""
        return converted(x, self.dtype)

    def wide(self, x: Scalar) -> Node:
        """In the dtype in which the result is worked out. A number is not rounded on the way."""
        return converted(self.typed(x) if isinstance(x, Node) else x, accumulator(self.dtype))


def converted(x: Scalar, dtype: DType) -> Node:
    """As C converts: integers wrap around, and complex numbers lose their imaginary parts."""
    if not isinstance(x, Node):
        if is_open(x):
            return ops.constant(x, dtype)
        with np.errstate(all="ignore"):
            return ops.constant(np.asarray(x).astype(dtype))
    if x.spec.kind == "c" and kind_of(dtype) not in "bc":
        x = complexes.parts(x)[0]
    if x.spec.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        x = ops.cast(x, INT32)
    return ops.cast(x, dtype)


def with_an_axis(x: Node) -> Node:
    """PyTorch takes a tensor without axes for a vector, wherever it asks for an axis."""
    return x if x.ndim else ops.reshape(x, [1])


def axes_of(x: Node, dims: int | Sequence[int] | None) -> list[int]:
    """None of them means all."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(ops.normalize_axis(axis, x.ndim) for axis in chosen) if x.ndim else []


def differentiated_as(other: Node, x: Node) -> Node:
    """x, with the gradient of another formula for it, which differs at ties and kinks."""
    return StraightThrough()(other, x) if x.spec.kind == "f" else x


def pulled_back(function: Callable[..., Node], grad: Node, *operands: Node) -> list[Node]:
    """The gradients of the operands, from that of what the function makes of them."""
    watched = [Watch()(x) for x in operands]
    result = function(*watched)
    cotangent = ops.reshape(ops.cast(grad, result.dtype), result.shape)
    return [Gradient()(x, result, cotangent) for x in watched]
