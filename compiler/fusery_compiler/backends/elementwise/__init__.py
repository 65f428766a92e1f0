"""Elementwise primitives as `arith` and `math` ops, and those ops as code that needs no libm."""

from fusery_compiler.backends.elementwise.expansion import expand
from fusery_compiler.backends.elementwise.rules import apply
from fusery_compiler.backends.elementwise.storage import (
    from_storage,
    literal,
    register_type,
    storage_type,
    to_storage,
)

__all__ = [
    "apply",
    "expand",
    "from_storage",
    "literal",
    "register_type",
    "storage_type",
    "to_storage",
]
