"""A schedule on the thin client. Whatever needs MLIR is asked of the service."""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fusery import targets
from fusery.errors import ArgumentError, ScheduleError
from fusery.schedule import resolvers
from fusery.schedule.choices import MAIN, Choice, Constraint, Selection
from fusery.schedule.source import ScriptSource, clean
from fusery.service.connection import Connected, Connection

_ANY_CPU = "x86-64-v2"  # any worker that compiles for CPUs can read a script


@dataclass(frozen=True)
class Analysis:
    choices: list[Choice]  # in the order in which they are made
    constraints: list[Constraint]


class Schedule:
    """A Transform-dialect script: text, bytecode, a parsed module, or an operation within one.

    `sequence` names its entry point. Questions go to `client`, or else to a default `Client`.
    """

    def __init__(
        self,
        source: Any,
        sequence: str = MAIN,
        *,
        name: str = "schedule",
        client: Connected | None = None,
    ) -> None:
        self.source = _source(source, sequence, name)
        self.client = client

    @staticmethod
    def from_file(
        path: str | os.PathLike[str], sequence: str = MAIN, *, client: Connected | None = None
    ) -> "Schedule":
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise ScheduleError(
                f"cannot read the schedule: {error.strerror}", where=str(path)
            ) from None
        return Schedule(content, sequence, name=Path(path).name, client=client)

    @property
    def sequence(self) -> str:
        return self.source.sequence

    @property
    def text(self) -> str:
        content = self.source.content
        return content if isinstance(content, str) else str(self._description["text"])

    @property
    def bytecode(self) -> bytes:
        return base64.b64decode(self._description["bytecode"])

    @property
    def digest(self) -> str:
        """A SHA-256 that leaves out comments, spacing and locations."""
        return str(self._description["digest"])

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.text, encoding="utf-8")

    def analyze(self) -> Analysis:
        choices = [Choice.from_data(data) for data in self._description["choices"]]
        return Analysis(choices, self.constraints())

    def constraints(self) -> list[Constraint]:
        return [Constraint.from_data(data) for data in self._description["constraints"]]

    def enumerate(self, max_candidates: int | None = None) -> list[dict[str, Selection]]:
        """The selections that the constraints allow. The last choice varies fastest."""
        if max_candidates is not None and not (type(max_candidates) is int and max_candidates >= 0):
            raise ArgumentError(f"max_candidates is a count, not {max_candidates!r}")
        answer = self._ask("enumerate", max_candidates=max_candidates)
        return [dict(pairs) for pairs in answer["candidates"]]

    def resolve(
        self, chooser: resolvers.Chooser | None = None, *, solver: resolvers.Solving | None = None
    ) -> "ResolvedSchedule":
        """A copy with its choices made, by a dict, a function of a choice, or a `Resolver`."""
        if chooser is None or isinstance(chooser, Mapping):
            solution = resolvers.Solution(chooser or {})
        else:
            solution = resolvers.Solution(resolvers.ask(chooser, self.analyze().choices))
        if solver is not None:
            solution = resolvers.solve(solver, self.constraints(), solution.selections)
        selections = _plain_all(solution.selections)
        answer = self._ask("resolve", selections=selections, solved=solver is not None)
        return ResolvedSchedule(self, answer, solution.metadata)

    def for_kernels(
        self,
        selections: Mapping[str, Mapping[str, Selection]],
        target: str | None = None,
        decisions: Mapping[str, Selection] | None = None,
    ) -> "Schedule":
        """A copy that makes its choices kernel by kernel, with "*" for those not listed.

        A kernel that this script does not apply to takes them for its built-in schedule, though
        with a `target` only when it is built for that one. So does the planner take `decisions`.
        """
        chosen = {kernel: _plain_all(each) for kernel, each in selections.items()}
        answers = _plain_all(decisions or {})
        only = targets.resolve(target) if target == "host" else target
        answer = self._ask("assign", selections=chosen, only=only, decisions=answers)
        copy = Schedule(answer["text"], self.sequence, name=self.source.name, client=self.client)
        copy._description = answer
        return copy

    def apply(
        self, payload: str, *, expensive_checks: bool = True, single_top_level_op: bool = True
    ) -> str:
        """Transform any linalg payload, given as MLIR text."""
        checks = {"expensive_checks": expensive_checks, "single_top_level_op": single_top_level_op}
        return str(self._ask("apply", payload=str(payload), **checks)["payload"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} @{self.sequence} of {self.source.name}>"

    @cached_property
    def _description(self) -> Mapping[str, Any]:
        return self._ask("describe")

    def _ask(self, query: str, **fields: Any) -> Mapping[str, Any]:
        request = {"query": query, "schedule": self.source.to_data(), **fields}
        connection = self.client.connection if self.client else Connection()
        return dict(connection.start("schedule", request, target=_ANY_CPU).wait())


class ResolvedSchedule(Schedule):
    """A schedule with its selections written in. Its text or bytecode replays with no resolver."""

    def __init__(self, origin: Schedule, answer: Mapping[str, Any], metadata: Any) -> None:
        name = origin.source.name
        super().__init__(answer["text"], origin.sequence, name=name, client=origin.client)
        self.choices: dict[str, Selection] = dict(answer["selections"])  # the active ones
        self.metadata = metadata  # the solver's
        self._description = answer


def as_schedule(given: Any) -> Schedule:
    """A script in any form, or the path of one."""
    is_name = isinstance(given, str) and not set(given) & set("{\n")
    return (
        Schedule.from_file(given) if is_name or isinstance(given, os.PathLike) else Schedule(given)
    )


def _source(given: Any, sequence: str, name: str) -> ScriptSource:
    if isinstance(given, Schedule):
        source = given.source
        return ScriptSource(
            source.content, source.sequence if sequence == MAIN else sequence, source.name
        )
    if isinstance(given, str | bytes):
        return ScriptSource(clean(given), sequence, name)
    if not hasattr(given, "operation"):
        raise ArgumentError(
            f"a schedule is text, bytecode or a parsed module, not {given!r:.60}",
            hint="use Schedule.from_file for a path",
        )
    op = given.operation
    while op.name != "builtin.module" and op.attached:
        if op.name == "transform.named_sequence" and sequence == MAIN:
            sequence = op.attributes["sym_name"].value
        op = op.parent
    return ScriptSource(op.get_asm(enable_debug_info=True, use_local_scope=True), sequence, name)


def _plain_all(selections: Mapping[str, Any]) -> dict[str, Selection]:
    return {name: _plain(name, value) for name, value in selections.items()}


def _plain(name: str, value: Any) -> Selection:
    """A selection as JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if not isinstance(value, bool | int | float | str):
        raise ArgumentError(f"{value!r:.60} cannot be selected for '{name}'")
    return value
