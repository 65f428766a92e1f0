"""Where a call's time goes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from fusery.formats.artifact import StepInfo
from fusery.graph import Spec
from fusery.graph.spec import Array

_BUDGET_SECONDS = 0.25
_FEWEST_CALLS, _MOST_CALLS = 3, 200


@dataclass(frozen=True)
class KernelTime:
    label: str  # what it computes
    kernel: str | None  # its hash; None for checks, jumps and transfers
    launches: int  # in the table of steps, where one in a loop counts once
    seconds: float  # for all their runs in one call


@dataclass(frozen=True, repr=False)
class Profile(Sequence[KernelTime]):
    """The median time of each kernel in one call, slowest first. It prints as a table."""

    kernels: tuple[KernelTime, ...]
    step_seconds: tuple[float, ...]  # for each step of the manifest's `run`, in order

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds)

    def to_data(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "kernels": [vars(row) for row in self.kernels]}

    @overload
    def __getitem__(self, index: int) -> KernelTime: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[KernelTime]: ...
    def __getitem__(self, index: int | slice) -> KernelTime | Sequence[KernelTime]:
        return self.kernels[index]

    def __len__(self) -> int:
        return len(self.kernels)

    def __repr__(self) -> str:
        lines = [f"{'ms':>10} {'share':>6} {'launches':>8}  {'kernel':8}  computes"]
        for row in self.kernels:
            share = row.seconds / (self.seconds or 1)
            numbers = f"{row.seconds * 1e3:10.4f} {share:6.1%} {row.launches:8}"
            lines.append(f"{numbers}  {row.kernel or '':8.8}  {row.label}")
        return "\n".join([*lines, f"{self.seconds * 1e3:10.4f} in all"])


def made_up(spec: Spec) -> Array:
    """An input to time with. Zero is a valid index into anything, and ordinary floats take the
    usual path through every function."""
    if spec.kind not in "fc":
        return np.zeros(spec.shape, spec.dtype)
    return np.asarray(np.random.default_rng(0).uniform(0.1, 0.9, spec.shape)).astype(spec.dtype)


def measure(steps: Sequence[StepInfo], time_steps: Callable[[], Array]) -> Profile:
    """Profile with a function that makes one call and returns each step's nanoseconds."""
    time_steps()  # the first call meets cold caches and fresh pages
    samples: list[Array] = []
    deadline = time.perf_counter() + _BUDGET_SECONDS
    while len(samples) < (_MOST_CALLS if time.perf_counter() < deadline else _FEWEST_CALLS):
        samples.append(time_steps())
    seconds = (np.median(samples, axis=0) * 1e-9).tolist()
    by_kernel: dict[str, list[int]] = {}
    for index, step in enumerate(steps):
        by_kernel.setdefault(step.kernel or step.label, []).append(index)
    rows = [
        KernelTime(
            steps[each[0]].label, steps[each[0]].kernel, len(each), sum(seconds[i] for i in each)
        )
        for each in by_kernel.values()
    ]
    return Profile(tuple(sorted(rows, key=lambda row: -row.seconds)), tuple(seconds))
