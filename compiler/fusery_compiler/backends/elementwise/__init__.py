"""Elementwise primitives as `arith` and `math` ops, and those ops as code that needs no libm."""

from fusery_compiler.backends.elementwise.expansion import expand as expand
from fusery_compiler.backends.elementwise.rules import apply as apply
from fusery_compiler.backends.elementwise.storage import (
    from_storage as from_storage,
    literal as literal,
    register_type as register_type,
    storage_type as storage_type,
    to_storage as to_storage,
)
