"""Calling a CUDA program on arrays that are on the GPU, where its results then stay."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from fusery.errors import ArgumentError, OutOfMemoryError
from fusery.graph import Port, Spec
from fusery.graph.spec import INT64, Array, Shape
from fusery.placement import CPU
from fusery.runtime import abi, arrays, memory
from fusery.runtime.calls import SHAPES_KEPT, Callee
from fusery.runtime.device_arrays import UNUSABLE, DeviceArray, on_gpu, refusal
from fusery.sizes import Dim, is_open, largest, substitute

AnyArray: TypeAlias = DeviceArray | Array


def viewed(value: Any, port: Port) -> DeviceArray | None:
    """The value as an array of the port's type, if it is on the GPU."""
    try:
        array = on_gpu(value)
    except UNUSABLE as error:
        raise refusal(value, error, f"input '{port.name}'", port.spec) from None
    if array is None or array.spec == port.spec:
        return array
    if array.dtype != port.spec.dtype or not arrays.may_have(port, array.shape):
        raise ArgumentError(f"expected {port.spec}, not {array.spec}", where=f"input '{port.name}'")
    return array


class _Sizes:
    """What calls with the same shapes have in common."""

    def __init__(self, callee: Callee, *shapes: Shape) -> None:
        self.dims = callee.solver.solve(shapes)
        self.told = callee.given(self.dims)
        self.address = memory.address(self.told)
        self.shapes = [tuple(substitute(n, self.dims) for n in x.shape) for x in callee.outputs]
        self.rooms = list(map(_room, self.shapes, callee.outputs))


class _Frame:
    """The host's memory for one call at a time."""

    def __init__(self, callee: Callee, arena_bytes: int, step_nanoseconds: Array | None) -> None:
        self.inputs = (ctypes.c_void_p * (len(callee.manifest.inputs) + 1))()
        for slot, array in callee.fixed.items():
            self.inputs[slot] = memory.address(array)
        self.found = np.zeros(len(callee.defined), INT64)  # the dims that depend on data
        self.outputs = (ctypes.c_void_p * (len(callee.outputs) + 1))()
        self.outputs[-1] = memory.address(self.found)
        self.arena = memory.allocate(arena_bytes)
        addresses = map(memory.address, (callee.prepared, self.arena))
        self.call = abi.Call(self.inputs, self.outputs, *addresses, arena_bytes)
        if step_nanoseconds is not None:
            self.call.step_nanoseconds = memory.address(step_nanoseconds)


class DeviceCaller:
    """A kernel may take a few microseconds, so all that calls can share is kept for the next."""

    def __init__(self, callee: Callee, step_nanoseconds: Array | None = None) -> None:
        self.callee, self._step_nanoseconds = callee, step_nanoseconds
        # CPU kernels could not reach the GPU's arrays, so a mixed program takes copies.
        kernels = (step for step in callee.manifest.run if step.kernel)
        self.stays_on_gpu = all(step.device != CPU or step.only_sizes for step in kernels)
        self._sizes = lru_cache(SHAPES_KEPT)(partial(_Sizes, callee))
        self._idle_frames: list[_Frame] = []

    def to_host(self, values: Sequence[Any], views: Sequence[DeviceArray | None]) -> list[Any]:
        for position in self.callee.donors.values():
            if views[position]:
                raise ArgumentError(
                    "it is donated and on the GPU, but the program runs partly on the CPU",
                    where=f"input '{self.callee.ports[position].name}'",
                    hint="pass a NumPy array",
                )
        return [view.numpy() if view else value for value, view in zip(values, views)]

    def __call__(self, values: Sequence[Any], views: Sequence[DeviceArray | None]) -> Any:
        donors = self.callee.donors
        given = [view or self._dense(position, values) for position, view in enumerate(views)]
        sizes = self._sizes(*[array.shape for array in given])
        self._check_donors(given)
        outputs = [
            given[donors[index]] if index in donors else _allocate(room, sizes.shapes[index])
            for index, room in enumerate(sizes.rooms)
        ]
        if defined := self._run(given, outputs, sizes):
            outputs = [_trimmed(x, shape, defined) for x, shape in zip(outputs, sizes.shapes)]
        for index, position in donors.items():
            outputs[index] = values[position]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(
        self, given: Sequence[AnyArray], results: Sequence[AnyArray], sizes: _Sizes
    ) -> dict[Dim, int]:
        """Returns the dims that depend on data."""
        callee, frame = self.callee, self._take_frame()
        for port, array in zip(callee.ports, given):
            if port.slot is not None:
                frame.inputs[port.slot] = _address(array)
        frame.inputs[-1] = sizes.address
        for index, array in enumerate(results):
            frame.outputs[index] = _address(array)
        if status := callee.library.run(callee.library.runtime.table, frame.call):
            callee.failure(sizes.dims)(status, frame.call.failed_step, frame.call.failed_index)
        defined = dict(zip(callee.defined, frame.found.tolist())) if callee.defined else {}
        self._idle_frames.append(frame)
        return defined

    def _take_frame(self) -> _Frame:
        library = self.callee.library
        needed = library.arena_bytes(library.runtime.table, abi.RUN)  # which follows the threads
        try:
            if (frame := self._idle_frames.pop()).arena.nbytes >= needed:
                return frame
        except IndexError:
            pass
        return _Frame(self.callee, needed, self._step_nanoseconds)

    def _dense(self, position: int, values: Sequence[Any]) -> Array:
        port = self.callee.ports[position]
        array = arrays.checked(values[position], port)
        if arrays.is_dense(array) or position in self.callee.donors.values():
            return array
        return arrays.dense_copy(array, port)

    def _check_donors(self, given: Sequence[AnyArray]) -> None:
        ports = self.callee.ports
        spans = [(at := _address(x), at + x.nbytes) for x in given] if self.callee.donors else []
        for position in self.callee.donors.values():
            (begin, end), where = spans[position], f"input '{ports[position].name}'"
            if not _can_be_updated(given[position]):
                message = "it is donated, to be updated in place, but it is read-only or strided"
                raise ArgumentError(message, where=where, hint="pass a copy")
            for other, (low, high) in enumerate(spans):
                if other != position and max(begin, low) < min(end, high):
                    message = f"it is donated, and shares memory with '{ports[other].name}'"
                    raise ArgumentError(message, where=where, hint="pass a copy of one")


def _can_be_updated(array: AnyArray) -> bool:
    if isinstance(array, DeviceArray):
        return array.writeable
    return array.flags.writeable and arrays.is_dense(array)


def _address(array: AnyArray) -> int:
    return array.address if isinstance(array, DeviceArray) else memory.address(array)


def _room(shape: Shape, output: Spec) -> Spec:
    """A size below 0 breaks a condition, which the call will report."""
    if any(is_open(size) or size < 0 for size in shape):
        shape = (max(largest(math.prod(shape)), 0),)
    return Spec(shape, output.dtype)


def _allocate(room: Spec, shape: Shape) -> DeviceArray:
    try:
        return DeviceArray.empty(room)
    except OutOfMemoryError as error:
        if room.shape == shape:
            raise
        hint = "a result whose size depends on data needs room for its bound: lower that"
        raise OutOfMemoryError(error.message, hint=hint) from None


def _trimmed(room: AnyArray, shape: Shape, defined: Mapping[Dim, int]) -> AnyArray:
    if not isinstance(room, DeviceArray):  # which is a donated one
        return room
    return replace(room, spec=Spec(tuple(substitute(n, defined) for n in shape), room.dtype))
