"""A program's native function, and for open sizes one such function for each set of shapes."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from fusery.errors import ArgumentError
from fusery.formats.artifact import Manifest
from fusery.graph import Binding, Port, Spec
from fusery.graph.spec import INT64, Array, Shape
from fusery.runtime import abi, memory
from fusery.runtime.failures import Failure
from fusery.runtime.library import Library
from fusery.sizes import Dim, is_open, largest, substitute
from fusery.sizes.solving import Solver

_SHAPES_KEPT = 1024


@dataclass(frozen=True)
class Callee:
    """Makes functions that take a dense array for each port, and else return NotImplemented."""

    library: Library
    manifest: Manifest
    binding: Binding
    ports: Sequence[Port]
    donors: Mapping[int, int]  # for each output that has one, the place of its port
    fixed: Mapping[int, Array]
    prepared: Array

    @cached_property
    def solver(self) -> Solver:
        return Solver([port.spec.shape for port in self.ports], [port.name for port in self.ports])

    def given(self, values: Mapping[Dim, int]) -> Array:
        """The input that follows the program's own."""
        return np.array([values[dim] for dim in self.binding.dims if dim in values], INT64)

    def failure(self, values: Mapping[Dim, int]) -> Failure:
        steps, dims = self.manifest.run, self.manifest.dims
        return Failure(self.library.runtime, steps, self.binding, dims, values)

    def function(self, step_nanoseconds: Array | None = None) -> Callable[..., Any]:
        shapes = [port.spec.shape for port in self.ports]
        solver = self.solver
        if not (solver.axes or self.manifest.dims):
            return self._native({}, step_nanoseconds)
        for dim in self.binding.dims[: len(self.manifest.given_dims)]:
            if dim not in solver.steps:
                raise ArgumentError(
                    f"no input's shape says what {dim} is",
                    hint=f"give an input an axis of size {dim}, and pass that input with each call",
                )

        @lru_cache(_SHAPES_KEPT)
        def for_shapes(*given: Shape) -> Callable[..., Any]:
            if list(map(len, given)) != list(map(len, shapes)):
                return lambda *_: NotImplemented
            return self._at(solver.solve(given), step_nanoseconds)

        def call(*arrays: Any) -> Any:
            given = [array.shape for array in arrays if type(array) is np.ndarray]
            return for_shapes(*given)(*arrays)

        return call

    def _at(self, values: Mapping[Dim, int], step_nanoseconds: Array | None) -> Callable[..., Any]:
        native = self._native(values, step_nanoseconds)
        defined = self.manifest.defined_dims
        if not defined:
            return native
        return partial(_trimming, native, defined, self.output_shapes(values))

    def output_shapes(self, values: Mapping[Dim, int]) -> list[Shape]:
        """Those that depend on data are still open."""
        pairs = zip(self.binding.dims, self.manifest.given_dims)
        known = {numbered: values[dim] for dim, numbered in pairs}
        return [tuple(substitute(n, known) for n in spec.shape) for spec in self.manifest.outputs]

    def _native(
        self, values: Mapping[Dim, int], step_nanoseconds: Array | None
    ) -> Callable[..., Any]:
        library, manifest = self.library, self.manifest
        arguments = [_port(port.spec.at(values).shape, port.spec, port.slot) for port in self.ports]
        outputs = enumerate(zip(self.output_shapes(values), manifest.outputs))
        results = [_port(shape, spec, self.donors.get(i)) for i, (shape, spec) in outputs]
        if count := len(manifest.defined_dims):
            results.append(_port((count,), Spec((), INT64), None))
        given = self.given(values)
        slots = len(manifest.inputs)
        fixed_inputs = (ctypes.c_void_p * (slots + 1))(*[None] * slots, memory.address(given))
        for slot, address in self._addresses.items():
            fixed_inputs[slot] = address
        callee = abi.Callee(
            run=abi.address_of(library.run),
            arena_bytes=abi.address_of(library.arena_bytes),
            arguments=(abi.Port * len(arguments))(*arguments),
            results=(abi.Port * len(results))(*results),
            fixed_inputs=fixed_inputs,
            argument_count=len(arguments),
            result_count=len(results),
            slot_count=len(fixed_inputs),
            prepared=memory.address(self.prepared),
            step_nanoseconds=None if step_nanoseconds is None else memory.address(step_nanoseconds),
            fail=self.failure(values),
            sparse=bool(manifest.dims),
        )
        # The function may outlive this object, so it holds all that its addresses point into.
        vars(callee)["owners"] = library, self.fixed, self.prepared, step_nanoseconds, given
        return library.runtime.builtin(callee)

    @cached_property
    def _addresses(self) -> dict[int, int]:
        return {slot: memory.address(array) for slot, array in self.fixed.items()}


def _port(shape: Shape, spec: Spec, link: int | None) -> abi.Port:
    """One whose shape depends on data is flat, with room for the most that it can be."""
    sparse = any(map(is_open, shape))
    # A size below 0 breaks a condition, which the call will report.
    sizes = [max(largest(n), 0) for n in ([math.prod(shape)] if sparse else shape)]
    nbytes = math.prod(sizes) * spec.dtype.itemsize
    array = (ctypes.c_ssize_t * len(sizes))(*sizes)
    return abi.Port(spec.dtype, array, len(sizes), nbytes, -1 if link is None else link, sparse)


def _trimming(
    native: Callable[..., Any], defined: Sequence[Dim], shapes: Sequence[Shape], *arrays: Any
) -> Any:
    """Call, and give the outputs their true shapes."""
    results = native(*arrays)
    if results is NotImplemented:
        return results
    *outputs, found = results if shapes else [results]
    values = dict(zip(defined, found.tolist()))
    for index, shape in enumerate(shapes):
        if any(map(is_open, shape)):
            true = [substitute(size, values) for size in shape]
            part = outputs[index][: math.prod(true)].reshape(true)
            outputs[index] = part if part.size * 2 > outputs[index].size else part.copy()
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
