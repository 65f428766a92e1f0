"""NumPy as a language for graphs: an array that records, and NumPy's functions over it."""

from fusery.array import (  # noqa: F401  (importing a family enters its functions in the table)
    calculus,
    creation,
    einsum,
    indexing,
    joining,
    ordering,
    products,
    reductions,
    shapes,
    statistics,
    taking,
    ufuncs,
)
from fusery.array.convert import asarray
from fusery.array.elementwise import erf
from fusery.array.tensor import Tensor

__all__ = ["Tensor", "asarray", "erf"]
