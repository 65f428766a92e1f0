"""Calling a CUDA program on arrays that are on the GPU, where its results then stay."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusery.errors import ArgumentError, FuseryError
from fusery.formats.artifact import Manifest
from fusery.graph import Port
from fusery.graph.spec import Array
from fusery.placement import CPU
from fusery.runtime import abi, arrays, memory
from fusery.runtime.device_arrays import DeviceArray, on_gpu
from fusery.runtime.failures import Failure
from fusery.runtime.library import Library


def viewed(value: Any, port: Port) -> DeviceArray | None:
    """The value as an array of the port's type, if it is on the GPU."""
    where = f"input '{port.name}'"
    try:
        array = on_gpu(value)
    except (FuseryError, TypeError, ValueError, KeyError, BufferError, RuntimeError) as error:
        message = f"expected {port.spec}, and cannot use this {type(value).__name__}: {error}"
        raise ArgumentError(message, where=where) from None
    if array and array.spec != port.spec:
        raise ArgumentError(f"expected {port.spec}, not {array.spec}", where=where)
    return array


@dataclass(frozen=True)
class DeviceCaller:
    library: Library
    manifest: Manifest
    ports: Sequence[Port]
    fixed: Mapping[int, Array]
    prepared: Array
    donors: Mapping[int, int]  # for each output that takes over an argument, its position
    fail: Failure

    @cached_property
    def stays_on_gpu(self) -> bool:
        """CPU kernels could not reach the GPU's arrays, so a mixed program takes copies."""
        return all(step.device != CPU for step in self.manifest.run if step.kernel)

    def to_host(self, values: Sequence[Any], views: Sequence[DeviceArray | None]) -> list[Any]:
        for position in self.donors.values():
            if views[position]:
                raise ArgumentError(
                    "it is donated and on the GPU, but the program runs partly on the CPU",
                    where=f"input '{self.ports[position].name}'",
                    hint="pass a NumPy array",
                )
        return [view.numpy() if view else value for value, view in zip(values, views)]

    def __call__(self, values: Sequence[Any], views: Sequence[DeviceArray | None]) -> Any:
        given = [view or self._dense(position, values) for position, view in enumerate(views)]
        addresses = [x.address if isinstance(x, DeviceArray) else memory.address(x) for x in given]
        for position in self.donors.values():
            self._check_donor(position, given[position], addresses)
        inputs = (ctypes.c_void_p * len(self.manifest.inputs))()
        for slot, array in self.fixed.items():
            inputs[slot] = memory.address(array)
        for port, address in zip(self.ports, addresses):
            if port.slot is not None:
                inputs[port.slot] = address
        results, outputs = [], (ctypes.c_void_p * len(self.manifest.outputs))()
        for index, spec in enumerate(self.manifest.outputs):
            donor = self.donors.get(index)
            results.append(DeviceArray.empty(spec) if donor is None else values[donor])
            outputs[index] = results[index].address if donor is None else addresses[donor]

        runtime = self.library.runtime.table
        arena = memory.allocate(self.library.arena_bytes(runtime, abi.RUN))
        prepared = memory.address(self.prepared)
        call = abi.Call(inputs, outputs, prepared, memory.address(arena), arena.nbytes)
        if status := self.library.run(runtime, call):
            self.fail(status, call.failed_step, call.failed_index)
        return results[0] if len(results) == 1 else tuple(results)

    def _dense(self, position: int, values: Sequence[Any]) -> Array:
        port = self.ports[position]
        array = arrays.checked(values[position], port)
        if arrays.is_dense(array) or position in self.donors.values():
            return array
        return arrays.dense_copy(array, port)

    def _check_donor(self, position: int, array: DeviceArray | Array, addresses: list[int]) -> None:
        where = f"input '{self.ports[position].name}'"
        if isinstance(array, DeviceArray):
            usable = array.writeable
        else:
            usable = array.flags.writeable and arrays.is_dense(array)
        if not usable:
            message = "it is donated, to be updated in place, but it is read-only or strided"
            raise ArgumentError(message, where=where, hint="pass a copy")
        begin, end = addresses[position], addresses[position] + self.ports[position].spec.nbytes
        for other, (port, start) in enumerate(zip(self.ports, addresses)):
            if other != position and max(begin, start) < min(end, start + port.spec.nbytes):
                message = f"it is donated, and shares memory with '{port.name}'"
                raise ArgumentError(message, where=where, hint="pass a copy of one")
