"""Views DLPack tensors as arrays. NumPy does that itself for every dtype of ours but bfloat16."""

import ctypes
from ctypes import c_int32, c_uint8, c_uint16, c_void_p
from typing import Any

import numpy as np

from fusery.graph.spec import BFLOAT16, Array
from fusery.runtime.abi import capsule_pointer

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode


class _TensorStart(ctypes.Structure):
    """A DLManagedTensor, as far as its dtype."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
    )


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
        tensor = _TensorStart.from_address(capsule_pointer(capsule, b"dltensor"))
        if (tensor.code, tensor.bits) != (_BFLOAT, 16):
            raise
    tensor.code = _UNSIGNED  # each export has its own description, so this one is ours to change
    return np.from_dlpack(_Exported(capsule)).view(BFLOAT16)
