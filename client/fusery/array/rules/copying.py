"""Functions that give an array a dtype and a layout, and copy it only if NumPy would."""

from typing import Any

import numpy as np

from fusery.array import convert, recording
from fusery.array.layout import order_of
from fusery.array.memory import ArrayMemory
from fusery.array.rules import shapes
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import DTypeError
from fusery.graph import complexes, ops
from fusery.graph.spec import DType, as_dtype


def _converted(x: Tensor, dtype: DType, order: str, copy: bool | None) -> Tensor:
    suits = not copy and dtype == x.dtype and x.layout.is_contiguous(order)
    if suits:
        return x
    drops_a_part = x.dtype.kind == "c" and dtype.kind not in "bc"
    kept = complexes.parts(x.node)[0] if drops_a_part else x.node
    memory = ArrayMemory.strided(ops.cast(kept, dtype), x.layout.of_copy(order))
    if suits is None:
        memory.may_share_with(x.storage.memory)
    return Tensor.over(memory)


@implements(np.astype, as_is=True)
def astype(
    x: Tensor,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tensor:
    dtype = as_dtype(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise DTypeError(f"cannot cast {x.node.spec} to {dtype} under the rule '{casting}'")
    result = _converted(x, dtype, order_of(order, "K"), copy)
    return Tensor.over(result.storage, scalar=True) if x.scalar else result


@implements(np.copy, creates=True)
def copy(a: Any, order: Any = "K") -> Tensor:
    return array(a, order=order)


@implements(np.array, creates=True)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    ndmin: int = 0,
    ndmax: int | None = None,
) -> Tensor:
    is_array = isinstance(object, Tensor | np.ndarray)
    x = given = convert.asarray(object, None if is_array else dtype)
    if ndmax is not None and ndmax < max(x.ndim, ndmin):
        raise ValueError(f"the array would have more than {ndmax} axes")
    if isinstance(x, shapes.Flat):
        x = shapes.ravel(x.source)
    dtype, order = x.dtype if dtype is None else as_dtype(dtype), order_of(order, "K")
    if order == "A" and not (copy and dtype == x.dtype):
        order = "K"  # which, unlike in astype, any layout suits
    x = _converted(x, dtype, order, copy)
    is_copy = x.storage.memory is not given.storage.memory and not x.storage.memory.kin
    if copy is False:
        recording.note_layout()
        if is_copy or not is_array or getattr(object, "scalar", False):
            raise ValueError("this takes a copy, which copy=False forbids")
    return x if x.ndim >= ndmin else shapes.reshape(x, (1,) * (ndmin - x.ndim) + x.shape)


@implements(np.asarray, np.asanyarray, creates=True)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Tensor:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray, creates=True)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray, creates=True)
def asfortranarray(a: Any, dtype: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="F", ndmin=1)
