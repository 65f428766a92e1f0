"""Sees that every accepted job ends, whatever dies. Any number of reapers may run at once."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from fusery.errors import FuseryError, TargetError, UnavailableError
from fusery_registry.jobs.job import Job
from fusery_registry.jobs.table import LEASE_S
from fusery_registry.registry import Registry
from fusery_registry.settings import number

PERIOD_S = 1.0
IDLE_PERIOD_S = 20.0  # between looks at the store, while nothing hints at a job
_SHARE_OF_A_CORE = 0.1
_UNHEARD_S = 3.0  # how long a job is queued before its ring may count as lost
_UNSERVED_S = 6.0  # how long a queue may lack a worker, unless FUSERY_WORKER_WAIT_SECONDS says

log = logging.getLogger("fusery.reaper")


def unserved(backend: str) -> TargetError:
    extras = "server,cuda" if backend == "cuda" else "server"
    return TargetError(
        f"no worker serves the {backend} back end",
        hint=f'start `fusery worker` where "fusery[{extras}]" is installed',
    )


def _superseded() -> UnavailableError:
    return UnavailableError(
        "the workers changed to another toolchain while the job waited", hint="submit it again"
    )


class Reaper:
    def __init__(self, registry: Registry) -> None:
        self.jobs, self.workers = registry.jobs, registry.workers
        self._patience = number("FUSERY_WORKER_WAIT_SECONDS", _UNSERVED_S)
        self._unserved_since: dict[str, float] = {}
        self._steady_since = time.time()
        self._without_ticket: set[tuple[str, float]] = set()  # at the last sweep
        self._idle_until, self._changes = 0.0, 0

    def start(self) -> None:
        threading.Thread(target=self._patrol, name="reaper", daemon=True).start()

    def _patrol(self) -> None:
        while True:
            began = time.thread_time()
            try:
                self.sweep(time.time())
            except UnavailableError as error:
                log.warning("%s", error.message)
                # Nobody could renew anything meanwhile, so silence proves nothing.
                self._unserved_since.clear()
                self._steady_since = time.time()
            except Exception:
                log.exception("a sweep failed")
            # A sweep lists every active job, and a long queue must not slow the API's answers.
            time.sleep(max(PERIOD_S, (time.thread_time() - began) / _SHARE_OF_A_CORE))

    def sweep(self, now: float) -> None:
        try:
            workers, tickets = self.workers.read(), self.jobs.tickets()
        except UnavailableError as error:
            log.warning("%s", error.message)
            self._unserved_since.clear()
            workers, tickets = None, []
        if tickets or now >= self._idle_until or self.jobs.changes != self._changes:
            self._changes, self._idle_until = self.jobs.changes, 0
            active = self.jobs.active(tickets)
            self._see_to_leases_and_parents(active, now)
            if workers is not None:
                served = {queue for worker in workers if worker.alive for queue in worker.queues}
                self._see_to_queues(active, tickets, served, now)
            self._idle_until = 0 if active else now + IDLE_PERIOD_S

    def _see_to_leases_and_parents(self, active: Sequence[Job], now: float) -> None:
        ids, steady = {job.id for job in active}, now - self._steady_since > LEASE_S / 2
        for job in active:
            if job.state == "waiting":
                ended = [child for child in job.pending if child not in ids]
                if ended or not job.pending or job.ending:
                    self.jobs.settle(job.id, ended)
            elif job.state == "running" and now - job.updated > LEASE_S and steady:
                self.jobs.interrupt(job, "its worker died, or lost the store")

    def _see_to_queues(
        self, active: Sequence[Job], tickets: Sequence[Job], served: set[str], now: float
    ) -> None:
        queued, markers = defaultdict(list), {job.marker for job in active}
        for job in active:
            if job.state == "queued":
                queued[job.queue].append(job)
        for ticket in tickets:
            if ticket.marker not in markers:
                self.jobs.take_ticket(ticket.id)
        self._post_again([job for jobs in queued.values() for job in jobs], tickets)

        self._unserved_since = {
            queue: self._unserved_since.get(queue, now) for queue in queued.keys() - served
        }
        for queue, jobs in queued.items():
            if queue in served:
                unheard = sum(now - job.updated > _UNHEARD_S for job in jobs)
                for _ in range(unheard and unheard - self.jobs.broker.depth(queue)):
                    self.jobs.broker.ring(queue)
            else:
                backend, waited = queue.partition("-")[0], now - self._unserved_since[queue]
                if any(other.startswith(f"{backend}-") for other in served):
                    if waited > _UNSERVED_S:
                        self._abandon(jobs, _superseded())
                elif waited > self._patience:
                    self._abandon(jobs, unserved(backend))

    def _post_again(self, queued: Sequence[Job], tickets: Sequence[Job]) -> None:
        """A job is without its ticket for a moment as it is queued or claimed, but not twice."""
        posted, before = {ticket.marker for ticket in tickets}, self._without_ticket
        lacking = {(job.marker, job.updated): job for job in queued if job.marker not in posted}
        self._without_ticket = lacking.keys() - before
        for key in lacking.keys() & before:
            self.jobs.ring(lacking[key])

    def _abandon(self, jobs: Sequence[Job], error: FuseryError) -> None:
        """Fail jobs that nobody will run. A parent would only wait for the same workers."""
        for job in jobs:
            if any(job.queue in worker.queues for worker in self.workers.read() if worker.alive):
                return  # one has come back meanwhile
            self.jobs.fail(job, error)
            self.jobs.take_ticket(job.id)  # even one that was left from an earlier wait
            parent = self.jobs.find(job.parent) if job.parent else None
            if parent and parent.state == "queued":
                self.jobs.fail(parent, error)
