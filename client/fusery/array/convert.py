"""Anything array-like as a tensor, and NumPy 2's promotion with weak Python numbers."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from fusery.array import lazy, recording, sizing
from fusery.array.layout import strides_of
from fusery.array.memory import ArrayMemory
from fusery.array.tensor import ESCAPED, Tensor, traced
from fusery.errors import ArgumentError, DTypeError, ShapeError, TraceError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node, current_origin
from fusery.graph.primitives import SizeValue
from fusery.graph.spec import FLOAT64, INT64, DType, Shape, accumulator, as_dtype, kind_of
from fusery.sizes import OpenSize, always

Axes: TypeAlias = int | Iterable[int] | None

NUMBERS = (bool, int, float, complex)


def asarray(a: Any, dtype: Any = None) -> Tensor:
    """`a` as a tensor. It shares a NumPy array's memory: nothing is read until it is needed."""
    a = traced(a)
    if isinstance(a, Tensor):
        tensor = Tensor(a.node) if a.scalar else a
    elif isinstance(a, Node):
        tensor = Tensor(a)
    elif isinstance(a, list | tuple) and holds_arrays(a):
        tensor = Tensor(_stacked(a, dtype))
    elif isinstance(a, bool | int | float | complex | str | np.generic | list | tuple | range):
        return Tensor(recording.literal(a, None if dtype is None else as_dtype(dtype)))
    else:
        tensor = _shared(a)
    if dtype is None or as_dtype(dtype) == tensor.dtype:
        return tensor
    if weak_type(a) or tensor.dtype.kind == "c":
        return Tensor(node_as(a if weak_type(a) else tensor, as_dtype(dtype)))
    converted: Tensor = tensor.astype(dtype)
    return converted


def _shared(a: Any) -> Tensor:
    if isinstance(a, np.matrix) or (isinstance(a, np.ndarray) and hasattr(a, "mask")):
        hint = "use plain arrays, with @ for the * of matrices, and where= for a mask"
        raise UnsupportedError(f"a {type(a).__name__} cannot be traced", hint=hint)
    array = np.asarray(a)
    memory = ArrayMemory.strided(recording.capture(array), strides_of(array))
    if recording.active.get() is not None:
        memory.before_write = _refuse_write
    return Tensor.over(memory)


def _refuse_write() -> None:
    raise TraceError(
        "this writes to a NumPy array that is not traced",
        hint="write to fy.asarray(a).copy() instead",
        where=current_origin(),
    )


def holds_arrays(items: Iterable[Any]) -> bool:
    return any(
        holds_arrays(x)
        if isinstance(x, list | tuple)
        else isinstance(x, Tensor | np.ndarray | OpenSize)
        for x in items
    )


def _stacked(items: Iterable[Any], dtype: Any) -> Node:
    parts = [x.node for x in sizing.alike([asarray(item, dtype) for item in items])]
    if any(part.shape != parts[0].shape for part in parts):
        shapes = list(dict.fromkeys(part.shape for part in parts))
        raise ShapeError(f"cannot make one array of shapes {shapes}", where=current_origin())
    common = np.result_type(*{part.dtype for part in parts})
    return ops.concat([ops.reshape(ops.cast(x, common), (1, *x.shape)) for x in parts], 0)


def operand(x: Any) -> Any:
    """A tensor, or a Python number, which takes its dtype from what it meets."""
    x = traced(x)
    return x if isinstance(x, Tensor) or type(x) in NUMBERS else asarray(x)


def destination(x: Any) -> Tensor:
    """An array that a function is about to write to."""
    if isinstance(x, np.ndarray):
        raise TraceError("cannot store traced values in a NumPy array", hint=ESCAPED)
    if not isinstance(x, Tensor) or x.scalar:
        raise ArgumentError("only an array can be written to, not a scalar")
    return x


def weak_type(x: Any) -> type | None:
    """int, float or complex for such a Python number, be it a literal or a traced argument."""
    if isinstance(x, Tensor):
        return {"i": int, "f": float, "c": complex}.get(x.dtype.kind) if x.weak else None
    return type(x) if type(x) in (int, float, complex) else None


def dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, Tensor) else np.dtype(type(x))


def result_type(*operands: Any) -> DType:
    kinds = [weak() if (weak := weak_type(x)) else dtype_of(x) for x in operands]
    return as_dtype(np.result_type(*kinds))


def node_as(x: Any, dtype: DType) -> Node:
    """An operand in a given dtype. As in NumPy, a Python integer that does not fit is an error."""
    if not isinstance(x, Tensor):
        return ops.constant(x, as_dtype(dtype))
    node = x.node
    if weak_type(x) is int and dtype.kind in "iu" and dtype != node.dtype:
        if isinstance(node.op, SizeValue) and always(node.op.size):
            return ops.cast(ops.require(node, node.op.size, int(np.iinfo(dtype).max)), dtype)
        fits = ops.compare("eq", ops.cast(ops.cast(node, dtype), node.dtype), node)
        node = checked(node, fits & ops.compare("ge", node, np.iinfo(dtype).min))
    return ops.cast(node, dtype)


def checked(number: Node, valid: Node) -> Node:
    """An int64 scalar that the program reports as out of range unless it is valid."""
    outside = ops.select(ops.compare("eq", number, -1), 1, number)  # -1 would be a valid index
    return ops.gather(ops.reshape(number, (1,)), ops.select(valid, 0, outside))


def provided(valid: Any, x: Any, problem: str) -> Any:
    """`x`, if all of `valid` is true. Where only the program can tell, it reports a bad index."""
    holds = ops.reduce("min", truth(valid))
    known = recording.obvious_value(holds, within=2000)
    if known is None:
        node = asarray(x).node
        return Tensor(ops.gather(ops.reshape(node, (1, *node.shape)), ops.cast(~holds, INT64)))
    if not known:
        raise ValueError(problem)
    return x


def check_cast(x: Any, target: DType, casting: Any) -> None:
    """Refuse an operand that the rule does not let become `target`."""
    weak = None if casting == "equiv" else weak_type(x)
    source = np.result_type(weak(), target) if weak else dtype_of(x)
    if not np.can_cast(source, target, casting):
        raise DTypeError(f"cannot cast {source} to {target} under the rule '{casting}'")


def promoted(*values: Any) -> list[Node]:
    """Array-likes as nodes of their common dtype."""
    operands = [operand(x) for x in values]
    dtype = result_type(*operands)
    return [node_as(x, dtype) for x in operands]


def truth(x: Any) -> Node:
    return ops.cast(asarray(x).node, bool)


def floating(x: Any) -> tuple[Any, DType]:
    """`x` in the float or complex type to compute in, and the type that NumPy's result has."""
    tensor = asarray(x)
    dtype = tensor.dtype if kind_of(tensor.dtype) in "fc" else FLOAT64
    return asarray(tensor, accumulator(dtype)), dtype


def integers(value: Any) -> Shape:
    """Axes or the like, given as one integer or as several. Unlike sizes, none may be open."""
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return tuple(map(operator.index, value if several else [value]))


def axes_of(axis: Axes, ndim: int) -> Shape:
    """Different axes, counted from the front. None stands for all."""
    if axis is None:
        return tuple(range(ndim))
    return np.lib.array_utils.normalize_axis_tuple(integers(axis), ndim)


def static(value: Any, what: str) -> Any:
    """An argument on which a shape depends, as a NumPy array."""
    value = traced(value)
    if not (isinstance(value, Tensor) or (isinstance(value, list | tuple) and holds_arrays(value))):
        return np.asarray(value)
    hint = "use a literal, or list the argument in static_argnums"
    return lazy.concrete(asarray(value).node, what, hint)
