"""Between what users pass to `fusery.nn` and the nodes that it computes with."""

from typing import Any, TypeAlias

import numpy as np

from fusery.array import Tensor, asarray
from fusery.graph import Node, ops
from fusery.graph.spec import FLOAT32, DType, accumulator, kind_of

Value: TypeAlias = Any  # an array, a Tensor, or anything else that `fy.asarray` takes


def node_of(x: Value) -> Node:
    return asarray(x).node


def float_type(*values: Value) -> DType:
    """The type of a result: the widest float among `values`, ignoring None, or else float32."""
    dtypes = [x.dtype if hasattr(x, "dtype") else node_of(x).dtype for x in values if x is not None]
    found = {np.dtype(dtype) for dtype in dtypes if kind_of(dtype) == "f"}
    return found.pop() if len(found) == 1 else np.result_type(FLOAT32, *map(accumulator, found))


def as_type(x: Value, dtype: DType) -> Node:
    return ops.cast(node_of(x), dtype)


def wide(x: Value, dtype: DType) -> Node:
    """x in the type in which a formula with a result of `dtype` is worked out."""
    return as_type(x, accumulator(dtype))


def result(x: Node, dtype: DType) -> Tensor:
    return Tensor(ops.cast(x, dtype))


def by_channel(x: Node, ndim: int) -> Node:
    """A vector, shaped to broadcast along axis 1 of an array with `ndim` axes."""
    return ops.reshape(x, x.shape + (1,) * (ndim - 2))
