"""Which workers there are. Only they know their toolchains, so they write them down for the API."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from fusery_registry.stores import Store, records

SILENCE_S = 8.0  # a worker that has said nothing for this long is taken to be gone
_FORGET_S = 600.0
_FRESH_S = 1.0


def queue_name(backend: str, toolchain: str) -> str:
    """One queue per back end, and during an upgrade one for each of its toolchains."""
    return f"{backend}-{toolchain[:12]}"


@dataclass(frozen=True)
class Advert:
    id: str
    toolchains: dict[str, str]  # by back end
    kinds: Sequence[str]  # the jobs that a client may submit by name
    started: float = field(default_factory=time.time)
    seen: float = field(default_factory=time.time)
    state: str = "starting"  # then "ready", and at last "stopped"
    slots: int = 0
    runs: Sequence[tuple[str, str, int, float]] = ()  # kind, outcome, how many, and their seconds

    @property
    def alive(self) -> bool:
        return self.state != "stopped" and time.time() - self.seen < SILENCE_S

    @property
    def queues(self) -> list[str]:
        return [queue_name(backend, toolchain) for backend, toolchain in self.toolchains.items()]


class Roster:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: list[Advert] = []
        self._expires = 0.0

    def announce(self, advert: Advert) -> None:
        self.store.put(f"workers/{advert.id}", records.encode("worker", vars(advert)))

    def workers(self) -> list[Advert]:
        found = [
            records.read(self.store, item.key, "worker") for item in self.store.list("workers")
        ]
        self._known = [Advert(**fields) for fields in found if fields]
        self._expires = time.monotonic() + _FRESH_S
        return self._known

    def lately(self) -> list[Advert]:
        """The workers as they were at most a second ago."""
        return self._known if time.monotonic() < self._expires else self.workers()

    def newest(self, backend: str) -> Advert | None:
        """The worker whose toolchain new requests get. One that is gone still names past builds."""
        if time.monotonic() < self._expires and (found := _newest(self._known, backend)):
            return found
        return _newest(self.workers(), backend)

    def forget_departed(self, adverts: Sequence[Advert]) -> None:
        for advert in adverts:
            needed = any(_newest(adverts, backend) is advert for backend in advert.toolchains)
            if not needed and time.time() - advert.seen > _FORGET_S:
                self.store.delete(f"workers/{advert.id}")


def _newest(adverts: Sequence[Advert], backend: str) -> Advert | None:
    serving = [advert for advert in adverts if backend in advert.toolchains]
    return max(serving, key=lambda advert: (advert.alive, advert.started), default=None)
