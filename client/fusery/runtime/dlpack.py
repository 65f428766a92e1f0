"""Views DLPack tensors as arrays. NumPy does that itself for every dtype of ours but bfloat16."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from fusery.graph.spec import BFLOAT16, Array, DType
from fusery.runtime.abi import capsule_pointer

_UNSIGNED, BFLOAT = 1, 4  # DLDataTypeCode
_KINDS = {0: "i", _UNSIGNED: "u", 2: "f", 5: "c", 6: "b"}


class Tensor(ctypes.Structure):
    """The DLTensor with which a DLManagedTensor starts."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @staticmethod
    def inside(capsule: Any) -> "Tensor":
        return Tensor.from_address(capsule_pointer(capsule, b"dltensor"))

    @property
    def dtype(self) -> DType:
        if (self.code, self.bits, self.lanes) == (BFLOAT, 16, 1):
            return BFLOAT16
        if self.code not in _KINDS or self.lanes != 1:
            raise TypeError(f"its DLPack type {self.code} is none of ours")
        return np.dtype(f"{_KINDS[self.code]}{self.bits // 8}")


class _Exported:
    """Offers a capsule that has been exported already."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def from_dlpack(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (RuntimeError, BufferError):
        capsule = value.__dlpack__()
        tensor = Tensor.inside(capsule)
        if (tensor.code, tensor.bits) != (BFLOAT, 16):
            raise
    tensor.code = _UNSIGNED  # each export has its own description, so this one is ours to change
    return np.from_dlpack(_Exported(capsule)).view(BFLOAT16)
