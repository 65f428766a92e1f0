"""The ways in which a caller makes a schedule's choices: by resolver, and by solver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from fusery.errors import ArgumentError, ScheduleError
from fusery.schedule.choices import Choice, Constraint, Selection


class Resolver(Protocol):
    def select(self, choice: Choice, earlier: Mapping[str, Selection]) -> Selection | None:
        """One of `choice.options`, or None to leave the choice to the script or the solver."""


@dataclass(frozen=True)
class Solution:
    """A solver's word that the constraints hold, once `selections` fill the open choices."""

    selections: Mapping[str, Selection] = field(default_factory=dict)
    metadata: Any = None


class Solver(Protocol):
    def solve(
        self, constraints: Sequence[Constraint], selections: Mapping[str, Selection]
    ) -> Solution | Any:
        """A `Solution`, or just its metadata. False means that the constraints cannot hold."""


Chooser: TypeAlias = Mapping[str, Selection] | Callable[[Choice], Selection | None] | Resolver
Solving: TypeAlias = Solver | Callable[[Sequence[Constraint], Mapping[str, Selection]], Any]


def ask(chooser: Any, choices: Sequence[Choice]) -> dict[str, Selection]:
    """Put each choice to a function or a resolver in order, but none in an unselected region."""
    if not callable(chooser) and not hasattr(chooser, "select"):
        raise ArgumentError(
            f"cannot resolve with {chooser!r:.60}",
            hint="pass a dict, a function of a choice, or an object with select(choice, earlier)",
        )
    selections: dict[str, Selection] = {}
    for choice in choices:
        if choice.name in selections or not _reachable(choice, selections):
            continue
        if hasattr(chooser, "select"):
            selection = chooser.select(choice, dict(selections))
        else:
            selection = chooser(choice)
        selection = choice.selected if selection is None else selection
        if selection is not None:
            selections[choice.name] = selection
    return selections


def solve(
    solver: Solving, constraints: Sequence[Constraint], selections: Mapping[str, Selection]
) -> Solution:
    """Hand a solver the constraints that the selections leave in play. It cannot overrule them."""
    function = getattr(solver, "solve", solver)
    if not callable(function):
        raise ArgumentError("a solver is a function, or has solve(constraints, selections)")
    answer = function([c for c in constraints if _reachable(c, selections)], dict(selections))
    if answer is False:
        raise ScheduleError(f"the solver finds that the constraints rule out {dict(selections)}")
    solution = answer if isinstance(answer, Solution) else Solution(metadata=answer)
    return Solution({**solution.selections, **selections}, solution.metadata)


def _reachable(item: Choice | Constraint, selections: Mapping[str, Selection]) -> bool:
    return all(selections.get(name, region) == region for name, region in item.guards)
