"""Arrays on a CUDA GPU, exchanged by DLPack and by `__cuda_array_interface__`."""

import sys
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusery.errors import ArgumentError, FuseryError
from fusery.graph import Spec
from fusery.graph.spec import BFLOAT16, Array, DType, Shape
from fusery.runtime import cuda, dlpack, memory

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13  # DLDeviceType
_DEFAULT_STREAM = 1  # in both protocols; the runtime's streams wait for it
UNUSABLE = FuseryError, TypeError, ValueError, KeyError, BufferError, RuntimeError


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

    def copy(self) -> "DeviceArray":
        result = DeviceArray.empty(self.spec)
        cuda.copy(result.address, self.address, self.nbytes)
        cuda.wait_for(_DEFAULT_STREAM)  # a copy within the device returns before it is done
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend()  # the consumer does not say which stream it will use
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.spec.size else 0, not self.writeable),
            "strides": None,
            "stream": None,  # nothing is still writing it
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        device = tuple(dl_device or (_CUDA, 0))
        if device == (_CPU, 0) and copy is not False:
            return _capsule(self.numpy(), max_version, is_copy=True)
        if device != (_CUDA, 0):
            raise BufferError("this array is on the first GPU, and can be copied only to the host")
        _check_stream(stream)
        shared = self.copy() if copy else self
        if stream not in (None, _DEFAULT_STREAM):
            shared._lend()
        # NumPy makes a capsule that keeps its base alive, and never looks at the data.
        layout = {"version": 3, "shape": self.shape, "typestr": self.dtype.str}
        layout["data"] = shared.address, not shared.writeable
        base = np.asarray(SimpleNamespace(__array_interface__=layout, of=shared))
        capsule = _capsule(base.view(self.dtype), max_version, is_copy=bool(copy))
        tensor = dlpack.Tensor.inside(capsule)
        tensor.device_type, tensor.device_id = device
        return capsule

    def _lend(self) -> None:
        if isinstance(self.owner, cuda.Block):
            self.owner.lend()

    def __repr__(self) -> str:
        return f"<DeviceArray {self.spec}>"


def _capsule(array: Array, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    """NumPy marks a read-only array, and refuses it to a consumer that could not see the mark."""
    plain: Any = array.view(np.uint16) if array.dtype == BFLOAT16 else array
    capsule = plain.__dlpack__(max_version=max_version)
    tensor = dlpack.Tensor.inside(capsule)
    if array.dtype == BFLOAT16:
        tensor.code = dlpack.BFLOAT
    if not array.size:
        tensor.data = None
    if is_copy and (header := dlpack.Versioned.inside(capsule)):
        header.flags |= dlpack.IS_COPIED
    return capsule


def on_gpu(value: Any) -> DeviceArray | None:
    """A view of the value, if it is on a CUDA GPU. What is writing it will finish first."""
    array, strides = _strided_view(value)
    if array and strides and not _is_row_major(array.spec, strides):
        raise ValueError("an array on the GPU must be contiguous")
    return array


def on_host(value: Any, where: str) -> Any:
    """A copy of what is on a CUDA GPU, in whatever layout. Anything else is left as it is."""
    try:
        array, strides = _strided_view(value)
    except UNUSABLE as error:
        raise refusal(value, error, where) from None
    if array is None:
        return value
    if _is_row_major(array.spec, strides):
        return array.numpy()
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides)]
    before, after = -sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0)
    span = Spec((before + after + array.dtype.itemsize,), np.dtype(np.uint8))
    data = replace(array, address=array.address - before, spec=span).numpy()
    return np.ndarray(array.shape, array.dtype, data, before, strides)


def refusal(value: Any, error: Exception, where: str, wanted: Spec | None = None) -> ArgumentError:
    """For whatever has stopped a value from being viewed."""
    problem = f"cannot use this {type(value).__name__}: {error}"
    return ArgumentError(f"expected {wanted}, and {problem}" if wanted else problem, where=where)


def _strided_view(value: Any) -> tuple[DeviceArray | None, Shape]:
    """It lies as the strides say, in bytes. With none, it is row-major."""
    if isinstance(value, DeviceArray):
        return value, ()
    if isinstance(value, np.ndarray):
        return None, ()
    if _is_plain_tensor(value):
        return DeviceArray(value.data_ptr(), _spec_of(value.shape, value.dtype), value), ()
    if hasattr(value, "__dlpack_device__"):
        kind, number = value.__dlpack_device__()
        if kind == _CUDA and number:
            raise ValueError(f"it is on GPU {number}, and programs run on the first visible one")
        return _from_dlpack(value) if kind in (_CUDA, _CUDA_MANAGED) else (None, ())
    interface = getattr(value, "__cuda_array_interface__", None)
    return (None, ()) if interface is None else _from_interface(value, interface)


def _is_plain_tensor(value: Any) -> bool:
    """One that needs nothing of DLPack, which takes longer than a small kernel does."""
    torch = sys.modules.get("torch")
    return bool(
        torch
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cuda
        and value.get_device() == 0
        and value.is_contiguous()
        and not (value.is_conj() or value.is_neg())
        and not torch._C._cuda_getCurrentRawStream(0)  # is the default one
    )


@lru_cache(1024)
def _spec_of(shape: Shape, torch_dtype: Any) -> Spec:
    return Spec(shape, str(torch_dtype).removeprefix("torch."))


def _from_dlpack(value: Any) -> tuple[DeviceArray, Shape]:
    value = value.detach() if getattr(value, "requires_grad", False) else value
    if hasattr(value, "is_neg") and value.is_neg():  # which PyTorch would export without its sign
        raise ValueError("it is a negated view: pass x.resolve_neg()")
    capsule = dlpack.exported(value, stream=_DEFAULT_STREAM)
    tensor = dlpack.Tensor.inside(capsule)
    spec = Spec(tuple(tensor.shape[: tensor.ndim]), tensor.dtype)
    steps = tensor.strides[: tensor.ndim] if tensor.strides else ()
    if header := dlpack.Versioned.inside(capsule):  # an update of a copy would be lost
        writeable = not header.flags & (dlpack.READ_ONLY | dlpack.IS_COPIED)
    else:
        writeable = not _says_read_only(value)
    array = DeviceArray((tensor.data or 0) + tensor.byte_offset, spec, capsule, writeable)
    return array, tuple(step * spec.dtype.itemsize for step in steps)


def _says_read_only(value: Any) -> bool:
    """A capsule from before version 1 has no flags, but its array may have the other protocol."""
    try:
        return bool(value.__cuda_array_interface__["data"][1])
    except (AttributeError, TypeError, KeyError, RuntimeError):  # perhaps not for this dtype
        return False


def _from_interface(value: Any, interface: dict[str, Any]) -> tuple[DeviceArray, Shape]:
    if interface.get("mask") is not None:
        raise ValueError("its mask would be ignored")
    typestr, stream = interface["typestr"], interface.get("stream")
    spec = Spec(tuple(interface["shape"]), BFLOAT16 if typestr[1:] == "V2" else np.dtype(typestr))
    if typestr.startswith(">"):
        raise ValueError("it is big-endian")
    _check_stream(stream)
    if stream is not None and stream != _DEFAULT_STREAM:
        cuda.wait_for(stream)
    address, is_read_only = interface["data"]
    array = DeviceArray(address, spec, value, not is_read_only)
    return array, tuple(interface.get("strides") or ())


def _check_stream(stream: int | None) -> None:
    if stream == 0:
        raise ValueError("stream 0 is ambiguous: the default streams are 1 and 2")


def _is_row_major(spec: Spec, strides: Shape) -> bool:
    expected = spec.dtype.itemsize
    for size, stride in zip(spec.shape[::-1], strides[::-1]):
        if size > 1 and spec.size and stride != expected:
            return False
        expected *= size
    return True
