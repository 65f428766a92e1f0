"""Arrays on a CUDA GPU, exchanged by DLPack and by `__cuda_array_interface__`."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusery.graph import Spec
from fusery.graph.spec import BFLOAT16, Array, DType, Shape
from fusery.runtime import cuda, dlpack, memory

_CUDA, _CUDA_MANAGED = 2, 13  # DLDeviceType
_DEFAULT_STREAM = 1  # in both protocols; the runtime's streams wait for it


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """A finished, row-major array on the GPU. `torch.from_dlpack` and the like take it as it is."""

    address: int
    spec: Spec
    owner: Any  # keeps the memory alive
    writeable: bool = True

    @staticmethod
    def empty(spec: Spec) -> "DeviceArray":
        block = cuda.Block(spec.nbytes)
        return DeviceArray(block.address, spec, block)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def numpy(self) -> Array:
        """A copy on the host."""
        result = np.empty(self.shape, self.dtype)
        cuda.copy(memory.address(result), self.address, result.nbytes)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address if self.spec.size else 0, not self.writeable)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self, *, stream: Any = None, dl_device: Any = None, copy: bool | None = None, **_: Any
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can be shared only where it is; .numpy() copies it")
        if stream not in (None, _DEFAULT_STREAM) and isinstance(self.owner, cuda.Block):
            self.owner.lend()
        # NumPy makes a capsule that keeps its base alive, and never looks at the data.
        dtype = np.dtype(np.uint16) if self.dtype == BFLOAT16 else self.dtype
        layout = {"version": 3, "shape": self.shape, "typestr": dtype.str}
        base = SimpleNamespace(
            __array_interface__=layout | {"data": (self.address, False)}, of=self
        )
        capsule = np.asarray(base).__dlpack__()
        tensor = dlpack.Tensor.inside(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if self.dtype == BFLOAT16:
            tensor.code = dlpack.BFLOAT
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray {self.spec}>"


def on_gpu(value: Any) -> DeviceArray | None:
    """A view of the value, if it is on a CUDA GPU. What is writing it will finish first."""
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, np.ndarray):
        return None
    if hasattr(value, "__dlpack_device__"):
        kind, number = value.__dlpack_device__()
        if kind == _CUDA and number:
            raise ValueError(f"it is on GPU {number}, and programs run on the first visible one")
        return _from_dlpack(value) if kind in (_CUDA, _CUDA_MANAGED) else None
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _from_interface(value, interface)


def _from_dlpack(value: Any) -> DeviceArray:
    value = value.detach() if getattr(value, "requires_grad", False) else value
    capsule = value.__dlpack__(stream=_DEFAULT_STREAM)  # left unconsumed, it frees the tensor
    tensor = dlpack.Tensor.inside(capsule)
    spec = Spec(tuple(tensor.shape[: tensor.ndim]), tensor.dtype)
    if tensor.strides:
        _check_row_major(spec, [n * spec.dtype.itemsize for n in tensor.strides[: tensor.ndim]])
    return DeviceArray((tensor.data or 0) + tensor.byte_offset, spec, capsule)


def _from_interface(value: Any, interface: dict[str, Any]) -> DeviceArray:
    if interface.get("mask") is not None:
        raise ValueError("its mask would be ignored")
    typestr = interface["typestr"]
    spec = Spec(tuple(interface["shape"]), BFLOAT16 if typestr[1:] == "V2" else np.dtype(typestr))
    if typestr.startswith(">"):
        raise ValueError("it is big-endian")
    if interface.get("strides"):
        _check_row_major(spec, interface["strides"])
    if interface.get("stream") not in (None, _DEFAULT_STREAM):
        cuda.wait_for(interface["stream"])
    address, is_read_only = interface["data"]
    return DeviceArray(address, spec, value, not is_read_only)


def _check_row_major(spec: Spec, strides: Sequence[int]) -> None:
    expected = spec.dtype.itemsize
    for size, stride in zip(spec.shape[::-1], strides[::-1]):
        if size > 1 and spec.size and stride != expected:
            raise ValueError("an array on the GPU must be contiguous")
        expected *= size
