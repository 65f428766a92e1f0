"""Turns a program's status codes into errors that name its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from fusery.errors import FuseryError, OutOfMemoryError, OutOfRangeError, TargetError
from fusery.formats.artifact import StepInfo
from fusery.graph import Binding
from fusery.runtime.abi import Status
from fusery.runtime.library import Runtime
from fusery.runtime.signature import listed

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

    def __call__(self, status: int, step: int, index: int) -> NoReturn:
        text = self.runtime.status_text(status).decode()
        if status == Status.INDEX_OUT_OF_RANGE:
            raise self._out_of_range(self.steps[step], index)
        if status == Status.OUT_OF_MEMORY:
            raise OutOfMemoryError(f"{text} for this call", hint="use smaller shapes")
        if status == Status.GPU_OUT_OF_MEMORY:
            raise OutOfMemoryError(text, hint="use smaller shapes, or place less on the GPU")
        if status in _TARGET_HINTS:
            raise TargetError(text, hint=_TARGET_HINTS[status])
        raise FuseryError(text)

    def _out_of_range(self, step: StepInfo, index: int) -> OutOfRangeError:
        names = [f"'{port.name}'" for port in self.binding.inputs if port.slot in step.sources]
        hint = f"use indices from {-step.size} to {step.size - 1}" if step.size else None
        if step.size == 1:  # which is also how a traced function checks a value
            hint = (
                f"{hint}; an int argument must fit the dtype beside it, 2 ** n needs n >= 0, and "
                "bins, ranges and weights must be ones that NumPy accepts"
            )
        return OutOfRangeError(
            f"index {index} is out of range for an axis of size {step.size}",
            where=f"input {listed(names)}" if names else None,
            hint=hint,
            details={"index": index, "size": step.size},
        )
