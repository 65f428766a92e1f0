"""A loaded program, called like a function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusery.errors import ArgumentError
from fusery.formats.artifact import Manifest
from fusery.graph import Binding, Port, Spec
from fusery.graph.spec import Array, Shape
from fusery.runtime import arrays, donation, profile
from fusery.runtime.calls import Callee
from fusery.runtime.device_arrays import DeviceArray
from fusery.runtime.device_calls import AnyArray, DeviceCaller, viewed
from fusery.runtime.library import Library
from fusery.runtime.signature import Signature
from fusery.runtime.state import State
from fusery.sizes import Dim
from fusery.sizes.examples import usual_value, values_near
from fusery.sizes.expressions import terms
from fusery.sizes.solving import check_range
from fusery.sizes.text import renamed


class Program:
    """Compiled code with its weights. Any number of threads may call it at once.

    `input_names` and `output_names` are in the order of `flat`, and so are the `output_specs`.
    `state` has the arrays that it keeps and updates itself, such as a module's buffers.
    `fast(*arrays)` is the native call beneath the others. It takes a dense NumPy array for each of
    `ports`, and returns what `flat` does. Given anything else, it returns NotImplemented.
    """

    def __init__(
        self,
        library: Library,
        manifest: Manifest,
        binding: Binding,
        signature: Signature,
        fixed: Mapping[int, Array],
        prepared: Array,
        state: State,
    ) -> None:
        self.manifest, self.binding, self.prepared = manifest, binding, prepared
        self.target, self.runtime = manifest.target, library.runtime
        self.ports = signature.ports
        self.input_names = tuple(port.name for port in self.ports)
        self.output_names = binding.outputs[: binding.returned]
        self.state = state
        self._signature = signature
        ports = [*self.ports, *(port for port in binding.inputs if port.name in state)]
        self._kept = [port.name for port in ports[len(self.ports) :]]
        positions = {port.slot: position for position, port in enumerate(ports)}
        donors = {output: positions[slot] for output, slot in manifest.donated}
        self._donors = {output: at for output, at in donors.items() if at < len(self.ports)}
        self._is_flat, self._results = signature.is_flat, binding.nesting
        self._callee = Callee(library, manifest, binding, ports, donors, fixed, prepared)
        self.fast = state.passing(self._callee.function(), self._kept)
        self._on_gpu = DeviceCaller(self._callee) if manifest.gpu.startswith("cuda") else None

    @property
    def output_specs(self) -> tuple[Spec, ...]:
        return tuple(self._callee.outputs[: len(self.output_names)])

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        is_flat = self._is_flat and not named
        result = self.fast(*arguments) if is_flat else NotImplemented
        if result is NotImplemented:
            is_bound = is_flat and len(arguments) == len(self.ports)
            result = self.flat(*(arguments if is_bound else self._signature.bind(arguments, named)))
        return result if self._results is None else self.nest(result)

    def flat(self, *values: Any) -> Any:
        """Call with a value for each of `ports`. Returns the only output, or else a tuple.

        After the named outputs come the arrays that were only updated.
        """
        result = self.fast(*values)
        return self._convert_and_call(self.fast, values) if result is NotImplemented else result

    def nest(self, result: Any) -> Any:
        """What `flat` returned, nested as the traced function's result was."""
        if self._results is None:
            return result
        return self._results.unflatten(result if type(result) is tuple else [result])

    def profile(self, /, *arguments: Any, **named: Any) -> profile.Profile:
        """Time each kernel, on these arguments or else on made-up ones. It updates none of them."""
        if arguments or named:
            values = self._signature.bind(arguments, named)
        else:
            values = list(self.made_up_inputs().values())
        timed = self.timed(values)
        steps = [replace(x, label=renamed(x.label, self._callee.names)) for x in self.manifest.run]
        return profile.measure(steps, lambda: timed()[1])

    def timed(self, values: Sequence[Any]) -> Callable[[], tuple[Any, Array]]:
        """A call of `flat` that updates nothing, and also gives the nanoseconds of each step."""
        given = [self._as_called(value, port) for value, port in zip(values, self.ports)]
        nanoseconds = np.zeros(len(self.manifest.run), np.uint64)
        timed = self._callee.function(nanoseconds)

        def time_steps() -> tuple[Any, Array]:
            donors = self._donors.values()
            copies = [array.copy() if i in donors else array for i, array in enumerate(given)]
            state = [self.state[name].copy() for name in self._kept]
            views = [x if isinstance(x, DeviceArray) else None for x in (*copies, *state)]
            if any(views):
                result = DeviceCaller(self._callee, nanoseconds)([*copies, *state], views)
            else:
                result = self._convert_and_call(lambda *dense: timed(*dense, *state), copies)
            return result, nanoseconds.copy()

        return time_steps

    def _as_called(self, value: Any, port: Port) -> AnyArray:
        """The value as an array, on the GPU if a call would use it there."""
        if self._on_gpu and (view := viewed(value, port)):
            return view if self._on_gpu.stays_on_gpu else view.numpy()
        return arrays.checked(value, port)

    def dims_for(self, shapes: Sequence[Shape]) -> dict[Dim, int] | None:
        """The dims of a call. None if a fixed size differs; a `SizeError` if an open one does."""
        if not all(map(arrays.may_have, self.ports, shapes)):
            return None
        return self._callee.solver.solve(shapes)

    def made_up_inputs(self, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        """Arrays to time it with. An open size has a usual value, unless `sizes` names it."""
        values = self._made_up_sizes(sizes or {})
        return {port.name: profile.made_up(port.spec.at(values)) for port in self.ports}

    def _made_up_sizes(self, named: Mapping[str, int]) -> dict[Dim, int]:
        dims = {dim.name: dim for dim in self._callee.solver.steps}
        for name, value in named.items():
            if name not in dims:
                hint = f"it has {', '.join(dims)}" if dims else "its sizes are fixed"
                raise ArgumentError(f"the program has no open size '{name}'", hint=hint)
            check_range(dims[name], value, "the sizes to time at")
        chosen = {dims[name]: value for name, value in named.items()}
        certain = (step for step in self.manifest.run if not step.origin)  # not in a loop or branch
        needs = [step.condition.at(self._callee.names) for step in certain if step.condition]

        def fit(values: dict[Dim, int]) -> bool:
            return not any(condition.at(values | chosen).never_holds for condition in needs)

        usual = {dim: usual_value(dim) for dim in dims.values() if dim not in chosen}
        numbers = [abs(n) for condition in needs for n in terms(condition.margin).values()]
        found = values_near(usual, fit, numbers)
        if found is None:
            raise ArgumentError("cannot make up sizes that fit together", hint="pass arguments")
        return found | chosen

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port.spec}" for port in self.ports)
        outputs = ", ".join(f"{name}: {x}" for name, x in zip(self.output_names, self.output_specs))
        return f"<Program for {self.target}: ({inputs}) -> ({outputs})>"

    def _convert_and_call(self, builtin: Callable[..., Any], values: Sequence[Any]) -> Any:
        if len(values) != len(self.ports):
            raise ArgumentError(f"expected {len(self.ports)} arrays, not {len(values)}")
        if self._on_gpu and any(views := list(map(viewed, values, self.ports))):
            views += [None] * len(self._kept)
            if (on_gpu := self._on_gpu).stays_on_gpu:
                return self.state.passing(lambda *each: on_gpu(each, views), self._kept)(*values)
            values = self._on_gpu.to_host(values, views)
        given = [arrays.checked(value, port) for value, port in zip(values, self.ports)]
        dense = [
            array if arrays.is_dense(array) else arrays.dense_copy(array, port)
            for array, port in zip(given, self.ports)
        ]
        if self._donors:
            result = donation.call(builtin, self.ports, self._donors, given, dense)
        else:
            result = builtin(*dense)
        if result is NotImplemented:  # the arguments are in order, which leaves the state
            raise ArgumentError(
                "an array of the program's state was replaced, or passed as an argument",
                hint="write into it, as in run.state[name][...] = value, and pass copies",
            )
        return result
