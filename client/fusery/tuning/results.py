"""What a search has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fusery.documents import Data
from fusery.errors import FuseryError
from fusery.schedule import Schedule
from fusery.schedule.choices import Selection
from fusery.tuning import keys


@dataclass(frozen=True)
class Trial:
    """One candidate, and how it fared."""

    index: int | None  # None if it is from an earlier search
    kernel: str
    choices: dict[str, Selection]
    digest: str
    status: Literal["ok", "failed", "timeout", "cancelled"]
    value: float | None = None  # seconds, or what the evaluator gave
    score: float | None = None  # by which trials are ranked, the lowest first
    metadata: Mapping[str, Any] = field(default_factory=dict)
    error: FuseryError | None = None

    @staticmethod
    def from_data(data: Data) -> "Trial":
        error = FuseryError.from_problem(data["error"]) if data.get("error") else None
        naming = data.get("index"), data["kernel"], data["choices"], data["digest"]
        outcome = data.get("value"), data.get("score"), data.get("metadata", {})
        return Trial(*naming, data["status"], *outcome, error)


@dataclass(frozen=True)
class KernelResult:
    """`before` and `after` are the default's value and the winner's, if they were measured."""

    kernel: str
    label: str
    launches: int
    default: dict[str, Selection]
    choices: dict[str, Selection]
    before: float | None
    after: float | None
    exhausted: bool  # whether every candidate has been tried


@dataclass(frozen=True, repr=False)
class TuneResult:
    """It prints as the times before and after, with what has changed."""

    schedule: Schedule
    kernels: list[KernelResult]
    trials: list[Trial]  # in candidate order
    cancelled: bool
    job: str
    timed: bool  # whether the values are seconds, rather than an evaluator's
    scope: str = "kernels"  # or "model", which then stands in `kernels` as the only one

    @property
    def speedup(self) -> float:
        """Of the kernels that were measured, together."""
        before, after = self._totals()
        return before / after if after else 1.0

    def to_data(self) -> Data:
        trials = [vars(t) | {"error": t.error and t.error.to_problem()} for t in self.trials]
        return {
            "job": self.job,
            "scope": self.scope,
            "cancelled": self.cancelled,
            "speedup": self.speedup,
            "schedule": self.schedule.text,
            "kernels": [vars(kernel) for kernel in self.kernels],
            "trials": trials,
        }

    def __repr__(self) -> str:
        return self._changes() if self.scope == "model" else self._table()

    def _changes(self) -> str:
        before, after = self._totals()
        times = f": {before * 1e3:.4g} ms before and {after * 1e3:.4g} ms after" if after else ""
        lines = [f"{self.speedup:.2f}× from {len(self.trials)} trials{times}"]
        choices = self.kernels[0].choices
        for kernel, knobs in keys.knobs_in(choices).items():
            lines.append(f"  kernel {kernel:.8}: {' '.join(f'{k}={v}' for k, v in knobs.items())}")
        lines += [f"  {key} = {answer}" for key, answer in keys.decisions_in(choices).items()]
        return "\n".join(lines)

    def _table(self) -> str:
        unit, scale = (" µs", 1e6) if self.timed else ("", 1)

        def row(name: str, before: float, after: float, tried: int, rest: str) -> str:
            gain = f"{before / after:.2f}×" if after else ""
            numbers = f"{before * scale:11.1f} {after * scale:11.1f} {gain:>6} {tried:5}"
            return f"{name:8.8} {numbers}  {rest}".rstrip()

        lines = [
            f"{'kernel':8} {'before' + unit:>11} {'after' + unit:>11} {'gain':>6} tried  computes"
        ]
        for each in self.kernels:
            if each.before is not None and each.after is not None:
                tried = sum(trial.kernel == each.kernel for trial in self.trials)
                changes = [f"{k}={v}" for k, v in each.choices.items() if each.default.get(k) != v]
                times = f" × {each.launches}" if each.launches > 1 else ""
                rest = f"{each.label}{times}  {' '.join(changes)}"
                lines.append(row(each.kernel, each.before, each.after, tried, rest))
        return "\n".join([*lines, row("in all", *self._totals(), len(self.trials), "")])

    def _totals(self) -> tuple[float, float]:
        before = sum((each.before or 0) * each.launches for each in self.kernels)
        return before, sum((each.after or 0) * each.launches for each in self.kernels)
