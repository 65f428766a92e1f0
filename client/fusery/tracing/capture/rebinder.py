"""What the makers of stand-ins share, and how each asks for the stand-ins of a value's parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from fusery.tracing.guards import Provenance, Role
from fusery.tracing.session import Session


class Rebinder(ABC):
    def __init__(self, session: Session) -> None:
        self.session, self.guards = session, session.guards
        self.own_packages: set[str] = set()  # installed ones that count as the user's code
        self.twins: dict[type, type] = {}
        self.originals: dict[int, Any] = {}  # by the id of their stand-ins
        self._seen: dict[tuple[int, Role], tuple[Provenance, Any]] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._watched: list[tuple[Provenance, Callable[[], bool]]] = []

    @abstractmethod
    def rebind(self, value: Any, source: Provenance) -> Any:
        """The stand-in for a value, with guards for what a later call must find there."""

    @abstractmethod
    def from_library(self, value: Any, name: str) -> Any:
        """The same for a value that is taken not to change, or whose changes cannot be seen."""

    def remember(self, value: Any, source: Provenance, stand_in: Any) -> None:
        self._alive += [value, stand_in]
        self.originals[id(stand_in)] = value
        # The same array may be passed twice in one call and not in the next.
        if source.role is not Role.ARGUMENT:
            self._seen[id(value), source.role] = source, stand_in

    def watch(self, source: Provenance, has_changed: Callable[[], bool]) -> None:
        """For a stand-in that C code can write to without its knowing, as `list.append` does."""
        self._watched.append((source, has_changed))

    def report_writes(self) -> None:
        """Report the writes that did not announce themselves, since this was last asked."""
        for watched in [each for each in self._watched if each[1]()]:
            self._watched.remove(watched)
            self.session.replace(watched[0], None, None)
