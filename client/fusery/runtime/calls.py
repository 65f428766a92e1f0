"""A program's native function, and for open sizes one such function for each set of shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from fusery.formats.artifact import Manifest
from fusery.graph import Binding, Port, Spec
from fusery.graph.spec import INT64, Array, Shape
from fusery.runtime import abi, memory
from fusery.runtime.failures import Failure
from fusery.runtime.library import Library
from fusery.runtime.ports import PortTable
from fusery.sizes import Dim, bounds, dims_in, largest, substitute
from fusery.sizes.solving import Solver

SHAPES_KEPT = 1024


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
        solver = Solver([p.spec.shape for p in self.ports], [p.name for p in self.ports])
        solver.require(self._given)
        return solver

    @cached_property
    def names(self) -> dict[Dim, Dim]:
        """The user's dim for each of the manifest's."""
        return dict(zip(self.manifest.dims, self.binding.dims))

    @cached_property
    def outputs(self) -> list[Spec]:
        return [spec.at(self.names) for spec in self.manifest.outputs]

    def given(self, values: Mapping[Dim, int]) -> Array:
        """The input that follows the program's own."""
        return np.array([values[dim] for dim in self._given], INT64)

    def failure(self, values: Mapping[Dim, int]) -> Failure:
        steps, dims = self.manifest.run, self.manifest.dims
        return Failure(self.library.runtime, steps, self.binding, dims, values)

    def function(self, step_nanoseconds: Array | None = None) -> Callable[..., Any]:
        if not (self.solver.axes or self.manifest.dims):
            return self._native({}, step_nanoseconds)
        ranks = [port.spec.ndim for port in self.ports]

        @lru_cache(SHAPES_KEPT)
        def for_shapes(*given: Shape) -> Callable[..., Any]:
            if list(map(len, given)) != ranks:
                return lambda *_: NotImplemented
            return self._at(self.solver.solve(given), step_nanoseconds)

        def call(*arrays: Any) -> Any:
            given = [array.shape for array in arrays if type(array) is np.ndarray]
            return for_shapes(*given)(*arrays)

        return call

    def _at(self, values: Mapping[Dim, int], step_nanoseconds: Array | None) -> Callable[..., Any]:
        if self._needs:
            least = sum(max(bounds(substitute(size, values))[0], 0) for size in self._needs)
            memory.check_available(least, "a call of these sizes")
        native = self._native(values, step_nanoseconds)
        if not self.defined:
            return native
        return partial(_trimming, native, self.defined, self._true_shapes, values)

    @cached_property
    def _needs(self) -> list[int]:
        """The bytes of things that a call holds at once. None, if even the bounds would fit."""
        results = [spec.nbytes for i, spec in enumerate(self.outputs) if i not in self.donors]
        buffers = [substitute(size, self.names) for size in self.manifest.largest_buffers]
        return (
            [] if sum(map(largest, results + buffers)) <= memory.installed() else results + buffers
        )

    @cached_property
    def _given(self) -> tuple[Dim, ...]:
        return self.binding.dims[: len(self.manifest.given_dims)]

    @cached_property
    def defined(self) -> tuple[Dim, ...]:
        return self.binding.dims[len(self.manifest.given_dims) :]

    @cached_property
    def _true_shapes(self) -> dict[int, Shape]:
        """Of the outputs whose sizes depend on data."""
        shapes = enumerate(spec.shape for spec in self.outputs)
        return {i: shape for i, shape in shapes if set(dims_in(shape)) & set(self.defined)}

    @cached_property
    def _table(self) -> PortTable:
        arguments = [(p.spec, abi.UNLINKED if p.slot is None else p.slot) for p in self.ports]
        results = [(x, self.donors.get(i, abi.UNLINKED)) for i, x in enumerate(self.outputs)]
        for index in self._true_shapes:  # flat, with room for the most that it can be
            results[index] = Spec(self.outputs[index].size, self.outputs[index].dtype), abi.SPARSE
        if self.defined:
            results.append((Spec(len(self.defined), INT64), abi.UNLINKED))
        slots = range(len(self.manifest.inputs))
        inputs = [memory.address(self.fixed[slot]) if slot in self.fixed else 0 for slot in slots]
        return PortTable(arguments, results, inputs, self._given)

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return {
            "run": abi.address_of(self.library.run),
            "arena_bytes": abi.address_of(self.library.arena_bytes),
            "prepared": memory.address(self.prepared),
            "sparse": bool(self.manifest.dims),
        }

    def _native(
        self, values: Mapping[Dim, int], step_nanoseconds: Array | None
    ) -> Callable[..., Any]:
        library = self.library
        words, fields = self._table.at(values)
        callee = abi.Callee(
            **self._constants,
            **fields,
            step_nanoseconds=None if step_nanoseconds is None else memory.address(step_nanoseconds),
            fail=self.failure(values),
        )
        # The function may outlive this object, so it holds all that its addresses point into.
        owners = library, self.fixed, self.prepared, step_nanoseconds, self._table, words
        vars(callee)["owners"] = owners
        return library.runtime.builtin(callee)


def _trimming(
    native: Callable[..., Any],
    defined: Sequence[Dim],
    shapes: Mapping[int, Shape],
    given: Mapping[Dim, int],
    *arrays: Any,
) -> Any:
    """Call, and give these outputs their true shapes."""
    results = native(*arrays)
    if results is NotImplemented:
        return results
    *outputs, found = results if type(results) is tuple else [results]
    values = {**given, **dict(zip(defined, found.tolist()))}
    for index, shape in shapes.items():
        true = [substitute(size, values) for size in shape]
        part = outputs[index][: math.prod(true)].reshape(true)
        outputs[index] = part if part.size * 2 > outputs[index].size else part.copy()
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
