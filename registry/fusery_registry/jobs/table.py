"""Jobs. They live in the store and change by compare-and-swap.

A queued job also has a ticket on the broker's board, from which workers choose, and which spares
everyone else the reading of its record.
"""

import bisect
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fusery.documents import Data
from fusery.errors import CancelledError, FuseryError, NotFoundError, UnavailableError
from fusery.service.answers import Event, JobState
from fusery_registry.audit import Audit
from fusery_registry.jobs import entries
from fusery_registry.jobs.boards import Broker
from fusery_registry.jobs.job import ACTIVE, Job, Marker
from fusery_registry.stores import Listed, Store, Stored, records

LEASE_S = 8.0
ATTEMPTS = 3
_TICKETS = "tickets"
_EARLIER_KEPT = 10

T = TypeVar("T")
log = logging.getLogger("fusery.jobs")


class Jobs:
    def __init__(self, store: Store, broker: Broker, audit: Audit) -> None:
        self.store, self.broker, self._audit = store, broker, audit
        self.changes = 0  # that this process has made
        self._changed = threading.Condition()
        self._watchers = 0
        self._closing = False

    def find(self, job_id: str) -> Job | None:
        return self._read(job_id)[0]

    def get(self, job_id: str) -> Job:
        job = self.find(records.checked_id(job_id, "job"))
        if job is None:
            raise NotFoundError(f"there is no job {job_id}")
        return job

    def starting_with(self, digits: str) -> list[Job]:
        keys = (item.key for item in self.store.list("jobs", after=f"jobs/{digits[:-1]}"))
        ids = (key.removeprefix("jobs/") for key in keys)
        near = itertools.takewhile(lambda each: each.startswith(digits[:-1]), ids)
        return [job for each in near if each.startswith(digits) and (job := self.find(each))]

    def submit(self, job: Job, needed: Callable[[], bool] = lambda: True) -> bool:
        """Start a job unless one of its id is under way, and say whether this call started it.

        One that has ended starts again if it is still `needed`: a failure is never cached.
        """
        (old, stored), position, _ = self.store.together(
            partial(self._read, job.id),
            self._audit.position,
            partial(self.store.put, job.marker, b""),
        )
        if old is None or (old.ended and needed()):
            job = replace(job, logs_after=position, earlier=_outcomes(old) if old else ())
            if self._write(job, stored):
                _log_state(job)
                self._notify()
                self.ring(job)
                return True
            old = self.find(job.id)
        if old and old.run == job.run:  # our write was sent twice, and a worker came between
            return True
        self.store.delete(job.marker)
        return False

    def claim(self, job_id: str) -> Job | None:
        """Take a queued job under a lease. Of all who try, one gets it."""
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

    def cancel(self, job_id: str, who: str | None = None) -> None:
        """End a job and its children. Whoever runs them finds out at the next renewal."""
        error = CancelledError("the job was cancelled").to_problem()
        fields = {"state": "cancelled", "error": error, "cancelled_by": who, "lease": None}
        self._change(job_id, lambda job: not job.ended, **fields)

    def suspend(self, held: Job, children: Sequence[Job], memo: Data) -> None:
        """Start other jobs, and free the worker. The last of them to end queues this one again."""
        self.store.each(self.submit, children)
        ids = [child.id for child in children]
        fields = {"state": "waiting", "children": ids, "pending": ids, "memo": memo, "lease": None}
        if self._change_held(held, **fields):
            self.settle(held.id, ids)

    def settle(self, parent_id: str, child_ids: Sequence[str]) -> None:
        """Strike those of the children that have ended off a waiting parent's list."""
        children = zip(child_ids, self.store.each(self.find, child_ids))
        ended = {child_id for child_id, child in children if child is None or child.ended}

        def strike(job: Job) -> Job | None:
            pending = [child for child in job.pending if child not in ended]
            if job.state != "waiting" or (pending and pending == job.pending):
                return None
            return replace(job, pending=pending, state="waiting" if pending else "queued")

        self._update(parent_id, strike)

    def ring(self, job: Job) -> None:
        try:
            self.broker.post(_TICKETS, job.id, job.outline.encode())
            self.broker.ring(job.queue)
        except UnavailableError as error:
            log.warning("job %s waits for the broker: %s", job.id, error.message, extra=job.labels)

    def tickets(self) -> list[Job]:
        """The outlines of the jobs that wait for a worker, as far as the broker knows."""
        return [job for note in self.broker.read(_TICKETS) if (job := Job.decode(Stored(note, "")))]

    def take_ticket(self, job_id: str) -> bool:
        return self.broker.remove(_TICKETS, job_id)

    def active(self, tickets: Collection[Job] = (), abandoned_s: float = 600) -> list[Job]:
        """Every job that has not ended: as one of the tickets, or else as its record.

        Markers that a crash left behind go on the way.
        """

        def read(marker: Listed) -> Job | None:
            job = self.find(Marker.of(marker.key).job)
            current = job is not None and job.marker == marker.key
            if job and current and not job.ended:
                return job
            if current or time.time() - marker.modified > abandoned_s:
                self.store.delete(marker.key)
            return None

        known, markers = {job.marker: job for job in tickets}, list(self.store.list(ACTIVE))
        others = self.store.each(read, [marker for marker in markers if marker.key not in known])
        return [known[each.key] for each in markers if each.key in known] + [*filter(None, others)]

    def census(self) -> list[Job]:
        """`active`, in a number of requests that does not grow with the queue."""
        tickets = []
        with suppress(UnavailableError):
            tickets = self.tickets()
        return self.active(tickets)

    def requested(self) -> dict[str, str]:
        """The group of each active job that is no child. No record is read, so some have ended."""
        markers = (Marker.of(item.key) for item in self.store.list(ACTIVE))
        return {job: group for job, group in markers if group is not None}

    def emit(self, job: Job, event: Data, after: int = 0) -> int:
        """Append to a job's event stream, and give the event's number. They count from 1."""
        number = after + 1
        data = records.encode("event", {"time": time.time(), "event": event})
        while not self.store.create(_event_key(job, number), data):
            number += 1
        self._notify()
        return number

    def emit_once(self, job: Job, event: Data, request_id: str | None) -> int:
        """`emit`, unless the request has come before."""
        key = f"{_events_folder(job)}/by-{request_id}"
        if request_id and (earlier := records.read(self.store, key, "event")):
            return int(earlier["number"])
        number = self.emit(job, event, self.last_event(job))
        if request_id:
            self.store.put(key, records.encode("event", {"number": number}))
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
            changes, seen = self.changes, look()
            elapsed = time.monotonic() - start
            if enough(seen) or elapsed >= seconds or self._closing:
                return seen
            with self._changed:
                if changes == self.changes:
                    share = 0.04 if self.store.remote else 0.01  # of the time so far
                    pause = min(0.005 + elapsed * share, 0.25) + 0.015 * self._watchers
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
        return Job.decode(stored), stored

    def _write(self, job: Job, old: Stored | None) -> bool:
        return self.store.replace(f"jobs/{job.id}", job.encode(), old)

    def _change_held(self, held: Job, **fields: Any) -> Job | None:
        """Change a job only if it is still in the hands, and the state, that `held` shows."""
        mark = held.run, held.state, held.lease
        return self._change(held.id, lambda job: (job.run, job.state, job.lease) == mark, **fields)

    def _change(self, job_id: str, allowed: Callable[[Job], bool], **fields: Any) -> Job | None:
        return self._update(job_id, lambda job: replace(job, **fields) if allowed(job) else None)

    def _update(self, job_id: str, change: Callable[[Job], Job | None]) -> Job | None:
        """Apply a change to the newest record, and do what follows from its new state.

        A requested job that ends badly is first marked as `ending`. That settles any race before
        the log is told, and whoever finds the mark after a crash finishes the work.
        """
        while True:
            old, stored = self._read(job_id)
            if old and old.ending:
                self._finish(old, old.ending)
                return None
            if old is None or (job := change(old)) is None:
                return None
            job = replace(job, updated=time.time())
            if job.error and not job.parent:
                job = replace(job, state=old.state, ending=job.state)
            if self._write(job, stored):
                break
        if job.ending:
            self._finish(job, job.ending)
        else:
            self._follow(old, job)
        return job

    def _finish(self, marked: Job, state: JobState) -> None:
        job = replace(marked, state=state, ending=None)
        entries.record_end(self._audit, job)
        old, stored = self._read(job.id)
        if old and old.ending and old.run == job.run and self._write(job, stored):
            self._follow(old, job)

    def _follow(self, old: Job, job: Job) -> None:
        if job.state != old.state:
            _log_state(job)  # first, or a waiter might fork while this holds the log file's lock
        self._notify()
        if job.state == "queued":
            self.ring(job)
        elif job.ended:
            if old.state == "queued":
                with suppress(UnavailableError):  # the reaper clears what is left
                    self.take_ticket(job.id)
            if job.parent:
                self.settle(job.parent, [job.id])
            self.store.delete(job.marker)
            if job.state == "cancelled":
                self.store.each(partial(self.cancel, who=job.cancelled_by), job.pending)

    def _notify(self) -> None:
        with self._changed:
            self.changes += 1
            self._changed.notify_all()


def _log_state(job: Job) -> None:
    seconds = round(job.updated - job.created, 3)
    extra = job.labels | {"state": job.state, "seconds": seconds, "error": job.error}
    log.info("job %s (%s) %s after %.2f s", job.id, job.kind, job.state, seconds, extra=extra)


def _outcomes(job: Job) -> list[Data]:
    """What a new run keeps of those before it."""
    own = {
        name: getattr(job, name) for name in ("state", "updated", "who", "cancelled_by", "error")
    }
    return [*job.earlier, *([own] if job.error else [])][-_EARLIER_KEPT:]


def _events_folder(job: Job) -> str:
    return f"events/{job.id}.{job.run}"


def _event_key(job: Job, number: int) -> str:
    return f"{_events_folder(job)}/{number:09}"
