"""How each dtype is held in memory, and how in registers.

In memory a bool is a byte and a half-precision float is its 16 bits, so that moving one needs no
support from the target. In registers they are an `i1`, and an `f32` that is already rounded.
"""

from typing import Any

import numpy as np

from fusery.graph.spec import BFLOAT16, BOOL, FLOAT16, DType, accumulator
from fusery_compiler.backends.elementwise.number import Number, Scope, element_type, signed
from fusery_compiler.ir.emitter import Emitter, Value


def _stored_as(dtype: DType) -> DType:
    return signed(dtype) if dtype in (BOOL, FLOAT16, BFLOAT16) else dtype


def storage_type(dtype: DType) -> str:
    return element_type(_stored_as(dtype))


def register_type(dtype: DType) -> str:
    return element_type(accumulator(dtype))


def from_storage(emit: Emitter, raw: Value, dtype: DType, lanes: int | None = None) -> Value:
    stored = Number(Scope(emit, lanes), raw, _stored_as(dtype))
    if dtype == BOOL:
        return (stored != 0).value
    return stored.view(dtype).astype(accumulator(dtype)).value


def to_storage(emit: Emitter, value: Value, dtype: DType, lanes: int | None = None) -> Value:
    """Also rounds, so `value` may be the float32 accumulator of a half-precision result."""
    x = Number(Scope(emit, lanes), value, accumulator(dtype))
    if dtype == BOOL:
        return x.astype(_stored_as(dtype)).value
    return x.astype(dtype).view(_stored_as(dtype)).value


def literal(emit: Emitter, value: Any, dtype: DType) -> Value:
    """A constant in a register, from a Python or NumPy scalar."""
    held = accumulator(dtype)
    with np.errstate(all="ignore"):
        exact = np.asarray(value, dtype).astype(held).reshape(())
    return Scope(emit).constant(exact.item(), held).value
