"""Sees that every accepted job ends, whatever dies. Any number of reapers may run at once."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from fusery.errors import FuseryError, TargetError, UnavailableError
from fusery_registry.jobs.table import LEASE_S, Job
from fusery_registry.registry import Registry

PERIOD_S = 1.0
_SHARE_OF_A_CORE = 0.1
_UNHEARD_S = 3.0  # how long a job is queued before its message may count as lost
_UNSERVED_S = 6.0  # how long a queue may lack a worker, as it does during a restart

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
    """`depth` gives the number of messages that the broker holds for a queue."""

    def __init__(self, registry: Registry, depth: Callable[[str], int]) -> None:
        self.jobs, self.workers, self.depth = registry.jobs, registry.workers, depth
        self._unserved_since: dict[str, float] = {}
        self._steady_since = time.time()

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
            # A sweep reads every active job, and a long queue must not slow the API's answers.
            time.sleep(max(PERIOD_S, (time.thread_time() - began) / _SHARE_OF_A_CORE))

    def sweep(self, now: float) -> None:
        active = {job.id: job for job in self.jobs.active()}
        queued = defaultdict(list)
        for job in active.values():
            if job.state == "queued":
                queued[job.queue].append(job)
            elif job.state == "waiting":
                self.jobs.settle(job.id, [child for child in job.pending if child not in active])
            elif now - job.updated > LEASE_S and now - self._steady_since > LEASE_S / 2:
                self.jobs.interrupt(job, "its worker died, or lost the store")

        records = self.workers.read()
        self.workers.forget_departed(records)
        served = {queue for worker in records if worker.alive for queue in worker.queues}
        self._unserved_since = {
            queue: self._unserved_since.get(queue, now) for queue in queued.keys() - served
        }
        for queue, jobs in queued.items():
            if queue in served:
                self._ring_again(queue, [job for job in jobs if now - job.updated > _UNHEARD_S])
            elif now - self._unserved_since[queue] > _UNSERVED_S:
                backend = queue.partition("-")[0]
                upgraded = any(other.startswith(f"{backend}-") for other in served)
                for job in jobs:
                    self._abandon(job, _superseded() if upgraded else unserved(backend))

    def _ring_again(self, queue: str, jobs: list[Job]) -> None:
        """A backlog has a message for each job. Fewer means that some were lost."""
        try:
            lost = bool(jobs) and self.depth(queue) < len(jobs)
        except UnavailableError as error:
            log.warning("%s", error.message)
            return
        for job in jobs if lost else ():
            self.jobs.ring(job)

    def _abandon(self, job: Job, error: FuseryError) -> None:
        """Fail a job that nobody will run. A parent would only wait for the same workers."""
        self.jobs.fail(job, error)
        parent = self.jobs.find(job.parent) if job.parent else None
        if parent and parent.state == "queued":
            self.jobs.fail(parent, error)
