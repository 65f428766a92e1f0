"""Whatever a caller passes, as a NumPy array of the type that an input needs."""

import sys
from typing import Any

import numpy as np

from fusery.errors import ArgumentError, FuseryError
from fusery.graph import Port
from fusery.graph.spec import BFLOAT16, SHORT_NAMES, Array, Shape
from fusery.runtime.dlpack import from_dlpack
from fusery.sizes import is_open

# The kinds of input that can take Python numbers of each kind.
_ACCEPTS = {"b": "biufc", "i": "iufc", "u": "iufc", "f": "fc", "c": "c"}


def as_array(value: Any) -> Array:
    """A plain array that shares the memory of an array, a tensor, a buffer or a DLPack object."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            return np.asarray(value.view(torch.int16).numpy()).view(BFLOAT16)
        return np.asarray(value.numpy())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return from_dlpack(value)
    return np.asarray(memoryview(value) if isinstance(value, bytes) else value)


def checked(value: Any, port: Port) -> Array:
    """The value as an array of the port's type, in whatever layout and byte order it came."""
    where = f"{'weight' if port.weight else 'input'} '{port.name}'"
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):  # slow to import
        raise ArgumentError("a mask would be ignored", where=where, hint="pass x.filled(...)")
    try:
        array = as_array(value)
        if type(value) in (bool, int, float, complex, list, tuple, range):
            array = _from_python(value, array, port)
    except FuseryError:
        raise
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        message = f"expected {port.spec}, and cannot use this {type(value).__name__}: {error}"
        raise ArgumentError(message, where=where) from None
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if not may_have(port, array.shape):
        hint = "reshape it, compile for this shape, or leave the axes that vary open with fy.Dim"
    elif dtype != port.spec.dtype:
        hint = f"convert it with .astype('{port.spec.dtype.name}')"
    else:
        return array
    if dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise ArgumentError(f"expected {port.spec}, not {type(value).__name__}", where=where)
    given = f"{SHORT_NAMES.get(dtype, dtype.name)}[{','.join(map(str, array.shape))}]"
    raise ArgumentError(f"expected {port.spec}, not {given}", where=where, hint=hint)


def may_have(port: Port, shape: Shape) -> bool:
    """Whether a shape has the port's rank and its fixed sizes."""
    sizes = zip(shape, port.spec.shape)
    return len(shape) == port.spec.ndim and all(a == b or is_open(b) for a, b in sizes)


def is_dense(array: Array) -> bool:
    """Whether kernels can read the array where it lies."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def dense_copy(array: Array, port: Port) -> Array:
    return np.array(array, port.spec.dtype, order="C")


def _from_python(value: Any, guess: Array, port: Port) -> Array:
    """Python numbers have no width, so they take the port's if they are of its kind."""
    kind = "i" if type(value) is int else guess.dtype.kind  # NumPy takes a huge one for an object
    if guess.size and port.spec.kind not in _ACCEPTS.get(kind, ""):
        return guess
    with np.errstate(over="ignore"):  # a float that is too large is infinite, as in NumPy
        return np.array(value, port.spec.dtype)
