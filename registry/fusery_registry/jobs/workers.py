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
class WorkerRecord:
    id: str
    toolchains: dict[str, str]  # by back end
    kinds: Sequence[str]  # the jobs that a client may submit by name
    started: float = field(default_factory=time.time)
    seen: float = field(default_factory=time.time)
    state: str = "starting"  # then "ready" or "disconnected" from the broker; last "stopped"
    slots: int = 0
    runs: Sequence[tuple[str, str, int, float]] = ()  # kind, outcome, how many, and their seconds

    @property
    def alive(self) -> bool:
        return self.state != "stopped" and time.time() - self.seen < SILENCE_S

    @property
    def ready(self) -> bool:
        return self.alive and self.state == "ready"

    @property
    def queues(self) -> list[str]:
        return [queue_name(backend, toolchain) for backend, toolchain in self.toolchains.items()]


class WorkerDirectory:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: list[WorkerRecord] = []
        self._expires = 0.0

    def announce(self, worker: WorkerRecord) -> None:
        self.store.put(f"workers/{worker.id}", records.encode("worker", vars(worker)))

    def read(self) -> list[WorkerRecord]:
        found = [
            records.read(self.store, item.key, "worker") for item in self.store.list("workers")
        ]
        self._known = [WorkerRecord(**fields) for fields in found if fields]
        self._expires = time.monotonic() + _FRESH_S
        return self._known

    def lately(self) -> list[WorkerRecord]:
        """The workers as they were at most a second ago."""
        return self._known if time.monotonic() < self._expires else self.read()

    def newest(self, backend: str) -> WorkerRecord | None:
        """The worker whose toolchain new requests get. One that is gone still names past builds."""
        if time.monotonic() < self._expires and (found := _newest(self._known, backend)):
            return found
        return _newest(self.read(), backend)

    def forget_departed(self, workers: Sequence[WorkerRecord]) -> None:
        for worker in workers:
            needed = any(_newest(workers, backend) is worker for backend in worker.toolchains)
            if not needed and time.time() - worker.seen > _FORGET_S:
                self.store.delete(f"workers/{worker.id}")


def _newest(workers: Sequence[WorkerRecord], backend: str) -> WorkerRecord | None:
    serving = [worker for worker in workers if backend in worker.toolchains]
    return max(serving, key=lambda worker: (worker.alive, worker.started), default=None)
