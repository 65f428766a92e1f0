"""The one type that some numbers or arrays can all be carried in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusery import sizes
from fusery.array import Tensor
from fusery.array.convert import NUMBERS, dtype_of, node_as, weak_type
from fusery.array.layout import dense_strides
from fusery.array.memory import ArrayMemory
from fusery.errors import TraceError
from fusery.graph import Node, ops
from fusery.graph.node import current_origin
from fusery.graph.primitives import SetSlice
from fusery.graph.spec import INT64, SHORT_NAMES, DType, Shape, Spec, as_dtype, kind_of


class Mismatch(Exception):
    """The values have no such type."""


@dataclass(frozen=True)
class Rules:
    """How far apart the values may be."""

    first_dim: int  # dims from this serial on are defined inside, and mean nothing outside
    may_shrink: bool = False  # whether an axis may get shorter than it is in the first value
    may_vary: bool = True  # whether open sizes may differ
    may_be_none: bool = False  # whether a variable may be None on some paths
    widens: bool = True  # whether the dtype of an array or of a NumPy integer may


@dataclass(frozen=True)
class Kind:
    spec: Spec  # with the bound of each axis whose size varies
    varying: tuple[int, ...]
    scalar: bool
    weak: bool
    strides: Shape | None
    rounds: bool = False  # whether on some path it holds integers, which would round a write

    def node(self, value: Any) -> Node:
        node = node_as(value.item() if isinstance(value, np.generic) else value, self.spec.dtype)
        if node.shape == self.spec.shape:
            return node
        room = ops.blank(self.spec.shape, self.spec.dtype)
        return SetSlice((0,) * node.ndim, (1,) * node.ndim)(room, node)

    def tensor(self, node: Node, lengths: Sequence[int]) -> Tensor:
        for axis, length in zip(self.varying, lengths):
            node = ops.slice_axis(node, axis, 0, length)
        strides = self.strides and dense_strides(node.shape) if self.varying else self.strides
        memory = ArrayMemory.strided(node, strides)
        memory.before_write = _refuse_write if self.rounds else None
        return Tensor.over(memory, self.scalar, self.weak)


def _refuse_write() -> None:
    raise TraceError(
        "this writes to an array whose dtype a traced branch or loop decides",
        hint="give it the wider dtype from the start, with .astype",
        where=current_origin(),
    )


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.scalar


def shape_of(value: Any) -> Shape:
    return value.storage.value.shape if isinstance(value, Tensor) else ()


def describe(value: Any) -> str:
    if isinstance(value, Tensor) and not value.weak:
        return str(value.storage.value.spec)
    kind = weak_type(value) or (bool if isinstance(value, Tensor) else type(value))
    return "None" if value is None else f"a {kind.__name__}".replace("a int", "an int")


def is_numeric(value: Any) -> bool:
    is_scalar = isinstance(value, np.generic) and value.dtype in SHORT_NAMES
    return isinstance(value, Tensor) or type(value) in NUMBERS or is_scalar


def is_number(value: Any) -> bool:
    return is_numeric(value) and not shape_of(value)


def common(values: Sequence[Any], rules: Rules) -> Kind:
    """Dtypes widen as they do in arithmetic, in which a Python number gives way."""
    shapes = [shape_of(x) for x in values]
    if not all(map(is_numeric, values)) or len(set(map(len, shapes))) > 1:
        raise Mismatch
    axes = list(zip(*shapes))
    varying = tuple(i for i, axis in enumerate(axes) if _varies(axis, rules))
    shape = [max(map(sizes.largest, x)) if i in varying else x[0] for i, x in enumerate(axes)]
    scalar, dtype = not all(map(is_array, values)), _common_dtype(values)
    changed = [x for x in values if isinstance(x, Tensor | np.generic) and x.dtype != dtype]
    were_whole = any(x.dtype.kind in "iu" and not weak_type(x) for x in changed)
    if not rules.widens and (were_whole if scalar else changed):
        raise Mismatch
    weak = all(x.weak if isinstance(x, Tensor) else type(x) in NUMBERS for x in values)
    by_rows = scalar or all(x.storage.strides == dense_strides(shape_of(x)) for x in values)
    strides = dense_strides(tuple(shape)) if by_rows else None
    rounds = not scalar and any(x.dtype.kind in "biu" for x in changed)
    return Kind(Spec(shape, dtype), varying, scalar, weak, strides, rounds)


def is_defined_since(shape: Shape, serial: int) -> bool:
    return any(dim.serial >= serial for dim in sizes.dims_in(shape))


def _varies(axis: Shape, rules: Rules) -> bool:
    if len(set(axis)) == 1 and not is_defined_since(axis, rules.first_dim):
        return False
    if rules.may_vary and any(map(sizes.is_open, axis)):
        return True
    if rules.may_shrink and max(axis) == axis[0]:
        return True
    raise Mismatch


def _common_dtype(values: Sequence[Any]) -> DType:
    kinds = [weak() if (weak := weak_type(x)) else dtype_of(x) for x in values]
    dtype = as_dtype(np.result_type(*kinds))
    if kind_of(dtype) not in "iu":
        if kind_of(dtype) != "b" and all(dtype_of(x).kind in "biu" for x in values):
            raise Mismatch  # NumPy makes a float of int64 and uint64
        return dtype
    for wider in (dtype, np.promote_types(dtype, INT64)):
        limits = np.iinfo(wider if wider.kind in "iu" else dtype)
        if all(limits.min <= x <= limits.max for x in values if type(x) is int):
            return np.dtype(limits.dtype)
    raise Mismatch
