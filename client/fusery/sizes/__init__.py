"""Open sizes: `Dim`s, arithmetic on them, and their values in a call. See docs/sizes.md."""

from fusery.sizes.conditions import Condition, common
from fusery.sizes.expressions import (
    Dim,
    OpenSize,
    always,
    as_size,
    bounds,
    dims_in,
    divide,
    is_open,
    largest,
    maximum,
    minimum,
    substitute,
)

__all__ = [
    "Condition",
    "Dim",
    "OpenSize",
    "always",
    "as_size",
    "bounds",
    "common",
    "dims_in",
    "divide",
    "is_open",
    "largest",
    "maximum",
    "minimum",
    "substitute",
]
