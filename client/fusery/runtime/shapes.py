"""Several shapes of one model, loaded as one callable that picks by the shapes it is given."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusery.errors import ArgumentError
from fusery.formats.artifact import Artifact
from fusery.graph import Binding, Port
from fusery.graph.spec import Array, Shape
from fusery.runtime.arrays import as_array
from fusery.runtime.device_arrays import on_gpu
from fusery.runtime.loading import load_all
from fusery.runtime.profile import Profile
from fusery.runtime.program import Program
from fusery.runtime.signature import Signature

# One axis's size in each program. Axes with equal sizes throughout are one dimension of the model.
Sizes: TypeAlias = tuple[int, ...]


def load_shapes(
    variants: Sequence[tuple[Artifact, Binding]],
    weights: Mapping[str, Any] | None = None,
    pad: Mapping[str, Any] | None = None,
) -> "Program | ProgramSet":
    """Load every shape of a build. With `pad`, inputs are padded up to the next built shape."""
    programs = load_all(variants, weights)
    return programs[0] if len(programs) == 1 and pad is None else ProgramSet(programs, pad)


def _by_axis(shapes: Sequence[Shape]) -> list[Sizes]:
    if len(set(map(len, shapes))) > 1:
        raise ArgumentError("padding needs values that have as many axes at every built shape")
    return list(zip(*shapes))


def _varies(sizes: Sizes) -> bool:
    return len(set(sizes)) > 1


class _Padding:
    """Pads inputs along the dimensions that were built in several sizes, and trims the outputs."""

    def __init__(self, programs: Sequence[Program], values: Mapping[str, Any]) -> None:
        self._programs, ports = programs, programs[0].ports
        if not isinstance(values, Mapping) or not set(values) <= {port.name for port in ports}:
            example = {port.name: 0 for port in ports}
            raise ArgumentError(f"cannot pad with {values!r}", hint=f"pass one such as {example}")
        self._values = {p.name: _fill(values[p.name], p) for p in ports if p.name in values}
        inputs = zip(*[[port.spec.shape for port in p.ports] for p in programs])
        outputs = zip(*[[spec.shape for spec in p.manifest.outputs] for p in programs])
        self._inputs, self._outputs = list(map(_by_axis, inputs)), list(map(_by_axis, outputs))
        dimensions = {sizes for axes in self._inputs for sizes in axes if _varies(sizes)}
        if not dimensions:
            raise ArgumentError(
                "padding needs a build of several shapes",
                hint='give a dimension a list of sizes, as in dims={"sequence_length": [32, 128]}',
            )
        for name, axes in zip(programs[0].binding.outputs, self._outputs):
            if any(_varies(sizes) and sizes not in dimensions for sizes in axes):
                raise ArgumentError(
                    f"output '{name}' cannot be trimmed: its size is not that of an input's axis",
                    hint="pad the inputs yourself, and load without pad",
                )

    def fit(self, arrays: Sequence[Array]) -> tuple[Program, dict[Sizes, int]] | None:
        """The smallest program with room for the arrays, and their size in each dimension."""
        given: dict[Sizes, int] = {}
        for array, axes in zip(arrays, self._inputs):
            if array.ndim != len(axes):
                return None
            for size, sizes in zip(array.shape, axes):
                if size != given.setdefault(sizes, size if _varies(sizes) else sizes[0]):
                    return None
        roomy = [
            program
            for index, program in enumerate(self._programs)
            if all(sizes[index] >= size for sizes, size in given.items())
        ]
        if not roomy:
            return None
        return min(roomy, key=lambda p: sum(port.spec.size for port in p.ports)), given

    def grow(self, array: Array, port: Port) -> Array:
        if array.shape == port.spec.shape:
            return array
        if port.name not in self._values:
            raise ArgumentError(
                f"input '{port.name}' needs padding to {port.spec}, but has no pad value",
                hint=f"add it to pad, as in pad={{'{port.name}': 0}}",
            )
        grown = np.full(port.spec.shape, self._values[port.name], array.dtype)
        grown[tuple(map(slice, array.shape))] = array
        return grown

    def trim(self, result: Any, given: Mapping[Sizes, int]) -> Any:
        outputs = result if isinstance(result, tuple) else (result,)
        trimmed = tuple(
            np.asarray(output[tuple(slice(given.get(sizes)) for sizes in axes)], order="C")
            for output, axes in zip(outputs, self._outputs)
        )
        return trimmed if isinstance(result, tuple) else trimmed[0]


def _fill(value: Any, port: Port) -> Array:
    try:
        fill = np.array(value, port.spec.dtype).reshape(())
        if port.spec.kind == "f" or fill == value:
            return fill
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"the pad value of '{port.name}' must be one {port.spec.dtype}: {value!r}")


def _shaped(value: Any) -> Any:
    """The value as an array, left on the GPU if it is there."""
    try:
        return on_gpu(value) or as_array(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ArgumentError(f"cannot use this {type(value).__name__}: {error}") from None


class ProgramSet:
    """Called like a `Program`. `programs` holds one for each shape, and they share the weights."""

    def __init__(self, programs: Sequence[Program], pad: Mapping[str, Any] | None = None) -> None:
        self.programs = tuple(programs)
        first = programs[0]
        self.target, self.binding, self.ports = first.target, first.binding, first.ports
        self._names = [port.name for port in first.ports]
        if any([port.name for port in program.ports] != self._names for program in programs):
            raise ArgumentError(
                "the graphs of this build take different inputs, so they are not one model",
                hint="load one of build.variants",
            )
        fixed = {port.name for port in first.binding.inputs} - set(self._names)
        self._signature = Signature(first.binding, fixed)
        self._by_shapes: dict[tuple[Shape, ...], list[Program]] = {}
        for program in programs:
            shapes = tuple(port.spec.shape for port in program.ports)
            self._by_shapes.setdefault(shapes, []).append(program)
        self._padding = None if pad is None else _Padding(programs, pad)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        program, values, given = self._choose(self._signature.bind(arguments, named))
        result = program.flat(*values)
        return program.nest(
            self._padding.trim(result, given) if self._padding and given else result
        )

    def profile(self, /, *arguments: Any, **named: Any) -> Profile:
        """Time each kernel of the shape that these arguments pick, or else of the first."""
        if not (arguments or named):
            return self.programs[0].profile()
        program, values, _ = self._choose(self._signature.bind(arguments, named))
        return program.profile(**dict(zip(self._names, values)))

    def __repr__(self) -> str:
        return f"<Programs for {self.target}: {'; '.join(self._built())}>"

    def _choose(self, values: list[Any]) -> tuple[Program, list[Any], dict[Sizes, int]]:
        arrays: list[Any] = list(map(_shaped, values))
        shapes = tuple(array.shape for array in arrays)
        if exact := self._by_shapes.get(shapes):
            dtypes = [array.dtype for array in arrays]
            alike = (p for p in exact if [port.spec.dtype for port in p.ports] == dtypes)
            return next(alike, exact[0]), values, {}
        if self._padding and (found := self._padding.fit(arrays := list(map(np.asarray, arrays)))):
            program, given = found
            return program, list(map(self._padding.grow, arrays, program.ports)), given
        lines = [f"no shape was built for {self._describe(shapes)}. These were:", *self._built()]
        otherwise = "" if self._padding else ", or load with pad={input: value} to pad up to one"
        raise ArgumentError("\n  ".join(lines), hint=f"add these sizes to dims{otherwise}")

    def _built(self) -> list[str]:
        return [self._describe(shapes) for shapes in self._by_shapes]

    def _describe(self, shapes: Sequence[Shape]) -> str:
        return ", ".join(f"{name} {shape}" for name, shape in zip(self._names, shapes))
