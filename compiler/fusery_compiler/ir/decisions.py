"""The planner's open questions. A rule gives each its default, and a schedule may say otherwise.

Every answer must give right results, so only what is a matter of speed is asked.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from fusery.graph import Node
from fusery.graph.node import current_origin
from fusery.schedule.choices import Selection

T = TypeVar("T", bound=int | str)


@dataclass
class Decision:
    default: Selection
    answer: Selection
    options: list[Selection] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)  # of the nodes that it was asked for


_Sheet = tuple[Mapping[str, Selection], dict[str, Decision]]
_sheet: ContextVar[_Sheet | None] = ContextVar("decisions", default=None)


def decide(
    name: str,
    default: T,
    options: Iterable[T],
    about: Callable[[], str],
    nodes: Iterable[Node | None] = (),
) -> T:
    """The default, unless the schedule has another of the options for `name` and `about`.

    `about` describes the work by its sizes, and not by its place in the graph, so that equal layers
    are decided together. The tuner times the kernels of the `nodes`, or else of the current origin.
    """
    sheet = _sheet.get()
    if sheet is None or len(offered := list(dict.fromkeys([default, *options]))) == 1:
        return default
    (answers, asked), key = sheet, f"{name}: {about()}"
    answer = next((option for option in offered if option == answers.get(key)), default)
    decision = asked.setdefault(key, Decision(default, answer))
    decision.options += [option for option in offered if option not in decision.options]
    decision.origins += [node.origin for node in nodes if node] or [current_origin()]
    return answer


@contextmanager
def answering(answers: Mapping[str, Selection]) -> Iterator[dict[str, Decision]]:
    """Plan with these answers, by key. Gives the decisions, which fill in as they are asked."""
    asked: dict[str, Decision] = {}
    token = _sheet.set((answers, asked))
    try:
        yield asked
    finally:
        _sheet.reset(token)
