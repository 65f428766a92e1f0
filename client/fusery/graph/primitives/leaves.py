"""Primitives without operands."""

import itertools
from typing import Any

import numpy as np

from fusery.documents import since
from fusery.errors import GraphError
from fusery.graph.node import Primitive, primitive
from fusery.graph.spec import BOOL, INT64, Array, DType, Spec

_serials = itertools.count()


@primitive
class Input(Primitive):
    """A value that the caller supplies: on every call, or once at load if it is a weight."""

    name: str
    spec: Spec
    weight: bool = since(1, False)

    distinct = True
    sized = ("spec",)

    def __post_init__(self) -> None:
        vars(self)["_serial"] = next(_serials)

    @property
    def serial(self) -> int:
        """Larger for an input that was made later."""
        return int(vars(self)["_serial"])

    def hold(self, value: Array, lazy: bool = False) -> "Input":
        """Keep a weight's value with it, for `Graph.weights`. No file or hash contains it."""
        vars(self).update(_value=value, _lazy=lazy)
        return self

    @property
    def value(self) -> Array | None:
        return vars(self).get("_value")

    @property
    def lazy(self) -> bool:
        """Whether it is an array that a lazy tensor reads, and not a weight that someone named."""
        return bool(vars(self).get("_lazy"))

    def infer(self) -> Spec:
        if self.weight and self.spec.is_open:
            raise GraphError(f"weight '{self.name}' is fixed at load, so cannot be {self.spec}")
        return self.spec

    def evaluate(self) -> Array:
        raise GraphError(f"input '{self.name}' has no value")


@primitive
class Constant(Primitive):
    """A literal, as row-major little-endian bytes. Its bits are part of the graph's hash."""

    spec: Spec
    data: bytes

    sized = ("spec",)  # of an empty one

    @staticmethod
    def of(value: Any, dtype: Any = None) -> "Constant":
        array = np.asarray(value, dtype)
        spec = Spec(array.shape, array.dtype)
        return Constant(spec, array.astype(spec.dtype, copy=False).tobytes())

    def infer(self) -> Spec:
        if len(self.data) != self.spec.nbytes:
            raise GraphError(f"a {self.spec} takes {self.spec.nbytes} bytes, not {len(self.data)}")
        if self.spec.dtype == BOOL and self.data.strip(b"\0\1"):
            raise GraphError("the bytes of a bool constant must be 0 or 1")
        return self.spec

    def evaluate(self) -> Array:
        return np.frombuffer(self.data, self.spec.dtype).reshape(self.spec.shape)


@primitive
class Blank(Primitive):
    """Any value. A loop that starts from an array of it, to fill a part, need not clear that."""

    dtype: DType

    version = 4

    def infer(self) -> Spec:
        return Spec((), self.dtype)

    def evaluate(self) -> Array:
        return np.zeros((), self.dtype)


@primitive
class Iota(Primitive):
    """0, 1, ..., size - 1 as int64."""

    size: int

    sized = ("size",)

    def infer(self) -> Spec:
        return Spec((self.size,), INT64)

    def evaluate(self) -> Array:
        return np.arange(self.size, dtype=INT64)
