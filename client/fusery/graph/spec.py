"""The type of a value: a shape and a dtype."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fusery.errors import DTypeError, ShapeError
from fusery.sizes import Dim, as_size, is_open, largest, substitute, text

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(bool)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
COMPLEX_OF = {FLOAT32: COMPLEX64, FLOAT64: COMPLEX128}
FLOAT_OF = {whole: part for part, whole in COMPLEX_OF.items()}

SHORT_NAMES: dict[DType, str] = {
    BOOL: "bool",
    **{np.dtype(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "f32",
    FLOAT64: "f64",
    COMPLEX64: "c64",
    COMPLEX128: "c128",
}
REAL_DTYPES = [dtype for dtype in SHORT_NAMES if dtype.kind != "c"]  # all that kernels know
_BY_NAME = {dtype.name: dtype for dtype in SHORT_NAMES}


def as_dtype(value: Any) -> DType:
    """One of our dtypes, from anything that NumPy accepts as one."""
    try:
        dtype = _BY_NAME.get(value) if isinstance(value, str) else None
        dtype = np.dtype(value) if dtype is None else dtype
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None and dtype in SHORT_NAMES:
        return dtype
    if dtype is not None and dtype.name in _BY_NAME:  # the other byte order
        return _BY_NAME[dtype.name]
    raise DTypeError(f"dtype {value} is not supported", hint=f"use one of {', '.join(_BY_NAME)}")


def kind_of(dtype: DType) -> str:
    """b, i, u, f or c, as NumPy's `dtype.kind`, but counting bfloat16 as a float."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def accumulator(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Spec:
    """The shape and dtype of an array. A size is a number, or a `Dim`, or arithmetic on those."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int] | int, dtype: Any = "float32") -> None:
        try:
            sizes = tuple(map(as_size, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise ShapeError(
                f"a shape is a sequence of integers, not {shape!r}",
                hint='for an axis whose size each call chooses, write fy.Dim("n", max=512)',
            ) from None
        if any(largest(size) < 0 for size in sizes):
            raise ShapeError(f"shape {sizes} has a negative size")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property
    def version(self) -> int:
        """Of the formats, the first that can hold its dtype."""
        return 4 if self.dtype.kind == "c" else 1

    @property
    def is_open(self) -> bool:
        return any(map(is_open, self.shape))

    def at(self, values: Mapping[Dim, int]) -> "Spec":
        """With numbers, or other sizes, in place of some dims."""
        return Spec([substitute(size, values) for size in self.shape], self.dtype)

    def to_data(self) -> dict[str, Any]:
        return {"shape": list(map(text.to_data, self.shape)), "dtype": self.dtype.name}

    @staticmethod
    def from_data(data: Any) -> "Spec":
        shape = data["shape"]
        return Spec(
            [*map(text.from_data, shape)] if type(shape) is list else shape, str(data["dtype"])
        )

    def __repr__(self) -> str:
        return f"{SHORT_NAMES[self.dtype]}[{','.join(map(str, self.shape))}]"
