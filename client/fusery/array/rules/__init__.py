"""NumPy's functions over tensors, a family to a module. Importing one enters it in the table."""

from fusery.array.rules import (  # noqa: F401
    calculus,
    copying,
    creation,
    einsum,
    elementwise,
    fft,
    indexing,
    joining,
    linalg,
    ordering,
    padding,
    parts,
    products,
    quantiles,
    reductions,
    selecting,
    shapes,
    statistics,
    taking,
    ufuncs,
)
