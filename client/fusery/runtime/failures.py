"""Turns a program's status codes into errors that name its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from fusery.errors import FuseryError, OutOfMemoryError, OutOfRangeError, TargetError
from fusery.formats.artifact import StepInfo
from fusery.graph import Binding
from fusery.runtime.abi import Status
from fusery.runtime.library import Runtime
from fusery.runtime.signature import listed
from fusery.sizes import Dim, is_open, substitute
from fusery.sizes.solving import Solver, check_range, unmet

_TARGET_HINTS: dict[int, str] = {
    Status.WRONG_PROCESSOR: "compile for a lower x86-64 level",
    Status.NO_GPU: "install the GPU's driver, or compile for host as well",
    Status.OLD_DRIVER: "upgrade the GPU's driver",
    Status.WRONG_GPU: "compile for this GPU's own target, or for host",
}


@dataclass(frozen=True)
class Failure:
    """Raises the error for a status of one phase of a program."""

    runtime: Runtime
    steps: Sequence[StepInfo]
    binding: Binding
    dims: Sequence[Dim] = ()  # as the steps name them
    values: Mapping[Dim, int] = field(default_factory=dict)  # as the binding does

    def __call__(self, status: int, step: int, index: int) -> NoReturn:
        self.runtime.raise_if_interrupted(status)
        text = self.runtime.status_text(status).decode()
        if status == Status.INDEX_OUT_OF_RANGE:
            raise self._out_of_range(self.steps[step], index)
        # A runtime that an older program has loaded takes an assertion for a check of sizes.
        if status in (Status.BAD_DATA, Status.BAD_SIZE) and (failed := self.steps[step].assertion):
            where = self._line(failed.origin)
            problem = {"code": failed.error, "detail": failed.message, "where": where}
            raise FuseryError.from_problem(problem)
        if status == Status.BAD_SIZE:
            try:
                self._raise_bad_size(self.steps[step], index)
            except FuseryError as error:
                error.where = self._line(self.steps[step].origin) or error.where
                raise
        if status == Status.OUT_OF_MEMORY:
            raise OutOfMemoryError(f"{text} for this call", hint="use smaller shapes")
        if status == Status.GPU_OUT_OF_MEMORY:
            raise OutOfMemoryError(text, hint=f"{self._less_memory}, or place less on the GPU")
        if status in _TARGET_HINTS:
            raise TargetError(text, hint=_TARGET_HINTS[status])
        raise FuseryError(text)

    def _line(self, origin: str) -> str:
        return dict(self.binding.lines).get(origin, origin)

    def _raise_bad_size(self, step: StepInfo, value: int) -> None:
        """A dim that a loop or a branch defines for itself has no name of the user's."""
        if step.condition:
            ports = self.binding.inputs
            solver = Solver([x.spec.shape for x in ports], [x.name for x in ports])
            raise unmet(step.condition.at(self._names), self.values, value, solver)
        if step.bounds:
            check_range(self._names.get(step.bounds, step.bounds), value, "the data")

    @property
    def _names(self) -> dict[Dim, Dim]:
        return dict(zip(self.dims, self.binding.dims))

    @property
    def _less_memory(self) -> str:
        if not self.dims:
            return "use smaller shapes"
        bounds = ", ".join(f"{dim} up to {dim.max}" for dim in self.binding.dims)
        return f"a GPU needs memory for the bounds ({bounds}), whatever a call uses: lower them"

    def _out_of_range(self, step: StepInfo, index: int) -> OutOfRangeError:
        names = [f"'{port.name}'" for port in self.binding.inputs if port.slot in step.sources]
        size = substitute(substitute(step.size, self._names), self.values)
        hint = f"use indices from {-size} to {size - 1}" if size else None
        if step.size == 1:  # which is also how a traced function checks a value
            hint = (
                f"{hint}; an int argument must fit the dtype beside it, 2 ** n needs n >= 0, and "
                "bins, ranges and weights must be ones that NumPy accepts"
            )
        return OutOfRangeError(
            f"index {index} is out of range for an axis of size {size}",
            where=self._line(step.origin) or (f"input {listed(names)}" if names else None),
            hint=hint,
            details={"index": index, "size": str(size) if is_open(size) else size},
        )
