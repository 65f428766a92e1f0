"""Memory on the first CUDA GPU, for arrays that stay there between calls."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NoReturn

from fusery.errors import FuseryError, OutOfMemoryError
from fusery.gpus import CUDA_LIBRARY

_OUT_OF_MEMORY = 2
_IDLE_BYTES = 1 << 30
_IDLE_BLOCKS = 512

# Freeing stops the whole GPU, so blocks are kept: their bytes by address, the oldest first.
# A finalizer may run at any moment, and so this is changed only by single, atomic calls.
_idle: dict[int, int] = {}
# The blocks that another library's stream has been given. It may drop one with work still queued.
_lent: set[int] = set()


@cache
def _driver() -> tuple[ctypes.CDLL, c_void_p]:
    """The library, and the context that the native runtime and other frameworks use too."""
    library, device, context = ctypes.CDLL(CUDA_LIBRARY), c_int(), c_void_p()
    _check(library, library.cuInit(0), "cuInit")
    _check(library, library.cuDeviceGet(byref(device), 0), "cuDeviceGet")
    _check(library, library.cuDevicePrimaryCtxRetain(byref(context), device), "retaining a context")
    return library, context


def _check(library: ctypes.CDLL, result: int, action: str) -> None:
    if result == _OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU has not enough memory", hint="drop some of its arrays")
    if result:
        library.cuGetErrorString(result, byref(text := c_char_p()))
        reason = (text.value or b"unknown").decode()
        raise FuseryError(f"{action} failed: {reason} (CUDA error {result})")


def _call(name: str, *arguments: Any) -> None:
    library, context = _driver()
    _check(library, library.cuCtxPushCurrent_v2(context), "cuCtxPushCurrent")
    try:
        _check(library, getattr(library, name)(*arguments), name)
    finally:
        library.cuCtxPopCurrent_v2(byref(c_void_p()))


def copy(target: int, source: int, nbytes: int) -> None:
    """Either address may be the host's or the device's."""
    if nbytes:
        _call("cuMemcpy", c_uint64(target), c_uint64(source), c_size_t(nbytes))


def wait_for(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


class Block:
    """Device memory, which is kept for another block when nothing refers to this one."""

    address = 0

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes = nbytes or 1
        self.address = _take_idle(nbytes) or _allocate(nbytes)
        if self.address in _lent:
            _call("cuCtxSynchronize")
            _lent.discard(self.address)

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():
            _idle[self.address] = self._nbytes
            free_idle(_IDLE_BYTES)

    def __reduce__(self) -> NoReturn:
        raise TypeError("memory on a GPU has one owner: use the array's .copy() or .numpy()")

    def lend(self) -> None:
        """A stream that ours do not wait for will use it."""
        _lent.add(self.address)


def free_idle(down_to: int = 0) -> None:
    """Give kept blocks back to the driver, until at most so many bytes are left."""
    while len(idle := _idle.copy()) > _IDLE_BLOCKS or sum(idle.values()) > down_to:
        if _idle.pop(oldest := next(iter(idle)), None):
            _lent.discard(oldest)
            _call("cuMemFree_v2", c_uint64(oldest))


def _take_idle(nbytes: int) -> int | None:
    for address, size in reversed(_idle.copy().items()):
        if size == nbytes and (taken := _idle.pop(address, None)):  # unless another thread has
            if taken == nbytes:
                return address
            _idle[address] = taken
    return None


def _allocate(nbytes: int) -> int:
    address = c_uint64()
    try:
        _call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    except OutOfMemoryError:
        free_idle()
        _call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    return address.value
