"""The real and imaginary parts of an array, as views, and what else is asked of complex numbers."""

from typing import Any

import numpy as np

from fusery.array import dispatch
from fusery.array.convert import asarray, operand
from fusery.array.memory import ArrayMemory
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import UnsupportedError
from fusery.graph import complexes, ops
from fusery.graph.node import Node
from fusery.graph.primitives import Pairs
from fusery.graph.spec import COMPLEX_OF, FLOAT_OF, DType


def _number(node: Node, like: Tensor) -> Tensor:
    return Tensor.over(ArrayMemory(node), scalar=True, weak=like.weak)


def _part(z: Tensor, index: int) -> Tensor:
    def write(whole: Node, part: Node) -> Node:
        parts = list(complexes.parts(whole))
        parts[index] = part
        return complexes.from_parts(*parts)

    if z.scalar:
        return _number(complexes.parts(z.node)[index], z)
    strides = z.storage.strides and tuple(2 * stride for stride in z.storage.strides)
    return z.viewed(lambda whole: complexes.parts(whole)[index], write, strides)


@implements(np.real, as_is=True)
def real(val: Any) -> Any:
    x = operand(val)
    return _part(x, 0) if isinstance(x, Tensor) and x.dtype.kind == "c" else x


@implements(np.imag, as_is=True)
def imag(val: Any) -> Tensor:
    x = val if isinstance(val, Tensor) else asarray(val)
    if x.dtype.kind == "c":
        return _part(x, 1)
    zeros = ops.full_like(x.node, 0)
    if x.scalar:
        return _number(zeros, x)
    return Tensor.over(dispatch.fresh(zeros, dispatch.copy_by_rows([x])).storage)


@implements(np.ndarray.conjugate, as_is=True)
def conjugate(x: Tensor) -> Any:
    """Unlike the ufunc, the method gives a real array itself."""
    if x.dtype.kind != "c":
        return x
    return _number(complexes.conjugate(x.node), x) if x.scalar else np.conjugate(x)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    x = asarray(z)
    radians = np.arctan2(x.imag, x.real) if x.dtype.kind == "c" else np.arctan2(0, x)
    return radians * (180 / np.pi) if deg else radians


@implements(np.iscomplex)
def iscomplex(x: Any) -> Any:
    return asarray(x).imag != 0


@implements(np.isreal)
def isreal(x: Any) -> Any:
    return asarray(x).imag == 0


def view_of_pairs(x: Tensor, dtype: DType) -> Tensor:
    """`x.view(dtype)`, between complex numbers and twice as many floats."""
    if dtype not in (FLOAT_OF.get(x.dtype), COMPLEX_OF.get(x.dtype)):
        hint = "view complex64 as float32, and complex128 as float64"
        raise UnsupportedError(f"cannot view {x.node.spec} as {dtype}", hint=hint)
    strides, old = x.storage.strides, x.shape
    if not old or (strides and strides[-1] != 1 and old[-1] != 1 and x.size != 0):
        raise ValueError("it takes an array whose last axis is contiguous")
    if dtype.kind == "c" and old[-1] % 2:
        raise ValueError("it takes an even number of floats along the last axis")
    new = (*old[:-1], old[-1] // 2 if dtype.kind == "c" else old[-1] * 2)

    def converted(value: Node, shape: tuple[int, ...]) -> Node:
        if value.spec.kind == "c":
            return ops.reshape(Pairs()(value), shape)
        return Pairs()(ops.reshape(value, (*shape, 2)))

    dense = Tensor(converted(x.node, new)).storage.strides if x.layout.is_contiguous("C") else None
    return x.viewed(lambda v: converted(v, new), lambda _, v: converted(v, old), dense)
