"""Job records. They live in the store and change by compare-and-swap; a broker only rings a bell.

queued -> running -> done | failed | cancelled
  ^         |
  +---------+  interrupted, or woken once the children that it is `waiting` for have ended
"""

import bisect
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, cast

from fusery.documents import Data
from fusery.errors import CancelledError, FuseryError, NotFoundError, UnavailableError
from fusery.service.answers import Event, JobReport, JobState
from fusery.service.protocol import ENDED
from fusery_registry.stores import Store, Stored, records

LEASE_S = 8.0
ATTEMPTS = 3
_CHILD = ".child"

T = TypeVar("T")
log = logging.getLogger("fusery.jobs")


class Broker(Protocol):
    """Carries job ids to workers. It may lose or repeat them."""

    def send(self, queue: str, job_id: str) -> None: ...

    def depth(self, queue: str) -> int: ...


@dataclass(frozen=True)
class Job:
    id: str
    kind: str
    queue: str
    payload: Data
    parent: str | None = None
    who: str | None = None
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # new each time an id is reused
    state: JobState = "queued"
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    interruptions: int = 0
    lease: str | None = None  # only its holder may end a running job
    children: Sequence[str] = ()
    pending: Sequence[str] = ()  # the children that have not ended
    memo: Data | None = None  # what the job noted for itself before it began to wait
    result: Any = None
    error: Data | None = None  # a problem document

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def marker(self) -> str:
        """A key that exists until the job ends, so that nothing has to scan finished jobs."""
        return f"active/{self.id}.{self.run}{_CHILD if self.parent else ''}"

    @property
    def labels(self) -> Data:
        """The fields of a line in the log that is about this job."""
        return {"job": self.id, "kind": self.kind, "parent": self.parent, "who": self.who}

    def report(self) -> JobReport:
        """What a client may see."""
        shown = "id", "kind", "state", "created", "updated", "interruptions", "result", "error"
        progress = [len(self.children) - len(self.pending), len(self.children)]
        fields = {name: getattr(self, name) for name in shown}
        return cast(JobReport, fields | {"progress": progress})


class Jobs:
    """`failing` is told of a client's job that is about to end with an error."""

    def __init__(
        self, store: Store, broker: Broker, failing: Callable[[Job], None] = lambda _: None
    ) -> None:
        self.store, self.broker, self._failing = store, broker, failing
        self._changed = threading.Condition()
        self._changes = self._watchers = 0
        self._closing = False

    def find(self, job_id: str) -> Job | None:
        return self._read(job_id)[0]

    def get(self, job_id: str) -> Job:
        job = self.find(records.checked_id(job_id, "job"))
        if job is None:
            raise NotFoundError(f"there is no job {job_id}")
        return job

    def submit(self, job: Job, needed: Callable[[], bool] = lambda: True) -> bool:
        """Start a job unless one of its id is under way, and say whether this call started it.

        One that has ended starts again if it is still `needed`: a failure is never cached.
        """
        existing, stored = self._read(job.id)
        if existing and (not existing.ended or not needed()):
            return False
        self.store.put(job.marker, b"")
        started = self._write(job, stored)
        if started:
            _log_state(job)
            self.ring(job)
        elif (winner := self.find(job.id)) and winner.run != job.run:
            self.store.delete(job.marker)
        return started

    def claim(self, job_id: str) -> Job | None:
        """Take a queued job under a lease. Of all who are sent its id, one gets it."""
        lease = secrets.token_hex(8)
        return self._change(job_id, lambda job: job.state == "queued", state="running", lease=lease)

    def renew(self, held: Job) -> bool:
        """Extend a lease. False means that the job was cancelled, or given to someone else."""
        return self._change_held(held) is not None

    def succeed(self, held: Job, result: Any) -> None:
        self._change_held(held, state="done", result=result, lease=None)

    def fail(self, job: Job, error: FuseryError) -> None:
        self._change_held(job, state="failed", error=error.to_problem(), lease=None)

    def release(self, held: Job) -> None:
        """Hand a job back untried, as a worker does that is shutting down."""
        self._change_held(held, state="queued", lease=None)

    def interrupt(self, held: Job, reason: str) -> None:
        """Queue a job again after a fault that was not its own, up to a point."""
        count = held.interruptions + 1
        if count < ATTEMPTS:
            self._change_held(held, state="queued", lease=None, interruptions=count)
        else:
            message = f"the job was interrupted {count} times, last because {reason}"
            self.fail(held, UnavailableError(message, hint="submit it again once that is mended"))

    def cancel(self, job_id: str) -> None:
        """End a job and its children. Whoever runs them finds out at the next renewal."""
        error = CancelledError("the job was cancelled").to_problem()
        job = self._change(
            job_id, lambda job: not job.ended, state="cancelled", error=error, lease=None
        )
        for child in job.pending if job else ():
            self.cancel(child)

    def suspend(self, held: Job, children: Sequence[Job], memo: Data) -> None:
        """Start other jobs, and free the worker. The last of them to end queues this one again."""
        for child in children:
            self.submit(child)
        ids = [child.id for child in children]
        fields = {"state": "waiting", "children": ids, "pending": ids, "memo": memo, "lease": None}
        if self._change_held(held, **fields):
            self.settle(held.id, ids)

    def settle(self, parent_id: str, child_ids: Sequence[str]) -> None:
        """Strike those of the children that have ended off a waiting parent's list."""
        ended = {c for c in child_ids if (child := self.find(c)) is None or child.ended}

        def strike(job: Job) -> Job | None:
            pending = [child for child in job.pending if child not in ended]
            if job.state != "waiting" or (pending and pending == job.pending):
                return None
            return replace(job, pending=pending, state="waiting" if pending else "queued")

        self._update(parent_id, strike)

    def ring(self, job: Job) -> None:
        try:
            self.broker.send(job.queue, job.id)
        except UnavailableError as error:
            log.warning("job %s waits for the broker: %s", job.id, error.message, extra=job.labels)

    def active(self, abandoned_s: float = 600) -> Iterator[Job]:
        """Every job that has not ended. Markers that a crash left behind go on the way."""
        for marker in self.store.list("active"):
            job = self.find(_marked(marker.key))
            current = job is not None and job.marker == marker.key
            if job and current and not job.ended:
                yield job
            elif current or time.time() - marker.modified > abandoned_s:
                self.store.delete(marker.key)

    def requested_ids(self) -> set[str]:
        """The active jobs that are no other's child. No record is read, so some may have ended."""
        markers = (marker.key for marker in self.store.list("active"))
        return {_marked(marker) for marker in markers if not marker.endswith(_CHILD)}

    def emit(self, job: Job, event: Data, after: int = 0) -> int:
        """Append to a job's event stream, and give the event's number. They count from 1."""
        number = after + 1
        data = records.encode("event", {"time": time.time(), "event": event})
        while not self.store.create(_event_key(job, number), data):
            number += 1
        self._notify()
        return number

    def last_event(self, job: Job) -> int:
        """The number of the latest event, found by bisection."""

        def missing(number: int) -> bool:
            return self.store.stat(_event_key(job, number)) is None

        beyond = 1
        while not missing(beyond):
            beyond *= 2
        return bisect.bisect_left(range(1, beyond), True, key=missing)

    def events(self, job: Job, after: int = 0, limit: int = 1000) -> list[Event]:
        found: list[Event] = []
        for number in range(after + 1, after + 1 + limit):
            record = records.read(self.store, _event_key(job, number), "event")
            if record is None:
                break
            found.append({"number": number, "time": record["time"], "event": record["event"]})
        return found

    def watch(self, look: Callable[[], T], enough: Callable[[T], bool], seconds: float) -> T:
        """Look until what is seen is enough, or the time is up.

        A change made in this process ends the pause at once. Those of other processes are found
        by looking again: the less often the longer it has taken, and the more others are looking.
        """
        start = time.monotonic()
        while True:
            changes, seen = self._changes, look()
            elapsed = time.monotonic() - start
            if enough(seen) or elapsed >= seconds or self._closing:
                return seen
            with self._changed:
                if changes == self._changes:
                    pause = min(0.005 + elapsed / 25, 0.25) + 0.015 * self._watchers
                    self._watchers += 1
                    self._changed.wait(min(pause, seconds - elapsed))
                    self._watchers -= 1

    def await_end(self, job_id: str, seconds: float) -> Job:
        """The job, once it has ended or the time is up."""
        return self.watch(lambda: self.get(job_id), lambda job: job.ended, seconds)

    def stop_watching(self) -> None:
        """End every `watch` at its next look, since the process is about to end."""
        self._closing = True
        self._notify()

    def _read(self, job_id: str) -> tuple[Job | None, Stored | None]:
        stored = self.store.get(f"jobs/{job_id}")
        fields = records.decode("job", stored)
        return Job(**fields) if fields else None, stored

    def _write(self, job: Job, old: Stored | None) -> bool:
        return self.store.replace(f"jobs/{job.id}", records.encode("job", vars(job)), old)

    def _change_held(self, held: Job, **fields: Any) -> Job | None:
        """Change a job only if it is still in the hands, and the state, that `held` shows."""
        mark = held.run, held.state, held.lease
        return self._change(held.id, lambda job: (job.run, job.state, job.lease) == mark, **fields)

    def _change(self, job_id: str, allowed: Callable[[Job], bool], **fields: Any) -> Job | None:
        return self._update(job_id, lambda job: replace(job, **fields) if allowed(job) else None)

    def _update(self, job_id: str, change: Callable[[Job], Job | None]) -> Job | None:
        """Apply a change to the newest record, and do what follows from its new state."""
        while True:
            old, stored = self._read(job_id)
            if old is None or (job := change(old)) is None:
                return None
            job = replace(job, updated=time.time())
            if job.error and not job.parent:
                self._failing(job)
            if self._write(job, stored):
                break
        if job.state != old.state:
            _log_state(job)  # first, or a waiter might fork while this holds the log file's lock
        self._notify()
        if job.state == "queued":
            self.ring(job)
        elif job.ended:
            if job.parent:
                self.settle(job.parent, [job.id])
            self.store.delete(job.marker)
        return job

    def _notify(self) -> None:
        with self._changed:
            self._changes += 1
            self._changed.notify_all()


def _log_state(job: Job) -> None:
    seconds = round(job.updated - job.created, 3)
    extra = job.labels | {"state": job.state, "seconds": seconds, "error": job.error}
    log.info("job %s (%s) %s after %.2f s", job.id, job.kind, job.state, seconds, extra=extra)


def _marked(marker: str) -> str:
    return marker.removeprefix("active/").partition(".")[0]


def _event_key(job: Job, number: int) -> str:
    return f"events/{job.id}.{job.run}/{number:09}"
