"""What the makers of stand-ins share, and how each asks for the stand-ins of a value's parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from fusery.tracing import ownership
from fusery.tracing.guards import Provenance
from fusery.tracing.session import Session

MISSING: Any = object()


class Rebinder(ABC):
    def __init__(self, session: Session) -> None:
        self.session, self.guards = session, session.guards
        self.own_packages: set[str] = set()  # installed ones that count as the user's code
        self.twins: dict[int, type] = {}  # by the id of their classes
        self.unchanged: set[int] = set()  # ids of what has no stand-in, and is guarded whole
        self._origins: dict[int, tuple[Any, Any, Provenance | None]] = {}  # by the stand-in's id
        self._watched: list[tuple[Provenance, Callable[[], bool]]] = []

    @abstractmethod
    def rebind(self, value: Any, source: Provenance) -> Any:
        """The stand-in for a value, with guards for what a later call must find there."""

    @abstractmethod
    def from_library(self, value: Any, name: str) -> Any:
        """The same for a value that is taken not to change, or whose changes cannot be seen."""

    @abstractmethod
    def remember(self, value: Any, source: Provenance, stand_in: Any) -> None:
        """Use this stand-in if the value is met again, as it may be among its own parts."""

    def part(self, value: Any, source: Provenance, name: str) -> Any:
        """What a method or a partial function holds, which is captured and not an argument."""
        variable = self.guards.attribute(source, name).variable
        return self.rebind(getattr(value, name), Provenance(variable, source.name))

    def copy_attributes(
        self, real: Any, copy: Any, source: Provenance, but: Collection[str] = ()
    ) -> None:
        """Give the copy of a function or a tuple what has been stored on the real one."""
        self.guards.require_names(self.guards.attribute(source, "__dict__"), vars(real))
        for name, value in vars(real).items():
            if name not in but:
                is_pythons = name.startswith("__") and name != "__wrapped__"
                place = None if is_pythons else self.guards.attribute(source, name)
                vars(copy)[name] = self.rebind(value, place) if place else value

    def is_users(self, kind: type) -> bool:
        return ownership.is_users_module(str(kind.__module__), self.own_packages)

    def note_origin(self, stand_in: Any, real: Any, source: Provenance | None = None) -> None:
        """Without a source, the stand-in is for the very same object on every call."""
        if stand_in is not real:
            self._origins[id(stand_in)] = stand_in, real, source

    def origin(self, value: Any) -> tuple[Any, Provenance | None]:
        return self._origins.get(id(value), (None, value, None))[1:]

    def original(self, value: Any) -> Any:
        """The very object that a value stands for, which a later call must then have too."""
        real, source = self.origin(value)
        if source is not None:
            self.guards.require_identity(source, real)
        return real

    def is_same(self, a: Any, b: Any) -> bool:
        """Whether two values stand for one object. A later call must agree."""
        (first, here), (second, there) = self.origin(a), self.origin(b)
        if a is not b and type(first) is type(second) and (here or there):
            here, there = here or self.guards.fixed(first), there or self.guards.fixed(second)
            self.guards.require_alias(here, there, first is second)
        return first is second

    def watch(self, source: Provenance, has_changed: Callable[[], bool]) -> None:
        """For a stand-in that C code can write to without its knowing, as `list.append` does."""
        self._watched.append((source, has_changed))

    def report_writes(self) -> None:
        """Report the writes that did not announce themselves, since this was last asked."""
        for watched in [each for each in self._watched if each[1]()]:
            self._watched.remove(watched)
            self.session.replace(watched[0], None, None)
