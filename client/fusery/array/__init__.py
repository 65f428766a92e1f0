"""NumPy as a language for graphs: an array that records, and NumPy's functions over it."""

from fusery.array.convert import asarray
from fusery.array.rules.elementwise import erf
from fusery.array.tensor import Tensor

__all__ = ["Tensor", "asarray", "erf"]
