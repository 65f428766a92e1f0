"""Runs jobs under leases, as many at once as it has slots, whichever way it is called to them."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from fusery.errors import CompileError, FuseryError, UnavailableError, missing_extra
from fusery_compiler import toolchain
from fusery_registry.jobs.job import Job
from fusery_registry.jobs.turns import Turns
from fusery_registry.jobs.workers import WorkerRecord
from fusery_registry.registry import Registry
from fusery_workers.kinds import KINDS
from fusery_workers.run import Run, Suspend
from fusery_workers.sandbox import Limits, Sandbox

BACKENDS = ("cpu", "cuda", "opencl", "vulkan")
PAUSE_S = 1.0

log = logging.getLogger("fusery.worker")


def compiler_sandbox() -> Sandbox:
    return Sandbox("fusery_workers.steps:warm_up")


def describe_worker(backends: Sequence[str] | None = None) -> WorkerRecord:
    """What this installation serves: the back ends asked for, or all that it can."""
    # PyTorch brings the bindings too, but not our NVRTC. A parent must be found before its child.
    has_nvrtc = all(map(find_spec, ("cuda", "cuda.bindings", "nvidia", "nvidia.cuda_nvrtc")))
    if backends and "cuda" in backends and not has_nvrtc:
        raise missing_extra("the cuda back end", "cuda")
    served = backends or [backend for backend in BACKENDS if backend != "cuda" or has_nvrtc]
    public = [name for name, kind in KINDS.items() if kind.public]
    return WorkerRecord(secrets.token_hex(8), dict.fromkeys(served, toolchain.digest()), public)


class Worker:
    def __init__(self, registry: Registry, sandbox: Sandbox, slots: int) -> None:
        self.registry, self.jobs, self.sandbox = registry, registry.jobs, sandbox
        self._limits, self._slots = Limits.from_environment(), slots
        self._runs: set[Run] = set()
        self._turns = Turns()
        self._totals: dict[tuple[str, str], tuple[int, float]] = {}
        self._changed = threading.Condition()

    def take(self, queue: str) -> None:
        """Start a job, and return once there is room for the next."""
        self.start(queue)
        self.await_room()

    def start(self, queue: str) -> None:
        """Start, in a free slot, the job of that queue whose turn it is."""
        self.await_room()
        try:
            job = self._claim(queue)
        except UnavailableError as error:
            log.warning("a job stays queued: %s", error.message)
            return
        if job is None:
            return
        run = Run(job, self.registry, self.sandbox, self._limits)
        with self._changed:
            self._runs.add(run)
        threading.Thread(target=self._attempt, args=(run,), daemon=True).start()

    def renew_leases(self) -> None:
        runs = self._running()
        for run, held in zip(runs, self.jobs.store.each(self.jobs.renew, [x.job for x in runs])):
            if not held:
                run.stopped.set()

    def drain(self, seconds: float) -> None:
        """Take no more jobs, let those that run end, and hand back any that do not in time."""
        with self._changed:
            self._slots = 0
            self._changed.wait_for(lambda: not self._runs, seconds)
        for run in self._running():
            self.jobs.release(run.job)
            run.stopped.set()

    def totals(self) -> list[tuple[str, str, int, float]]:
        """For each kind of job and outcome, the runs so far and their seconds."""
        with self._changed:
            return [(*key, *total) for key, total in self._totals.items()]

    def await_room(self, seconds: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: len(self._runs) < self._slots, seconds)

    def _claim(self, queue: str) -> Job | None:
        tickets = [ticket for ticket in self.jobs.tickets() if ticket.queue == queue]
        for ticket in self._turns.in_order(tickets, [run.job for run in self._running()]):
            if self.jobs.take_ticket(ticket.id) and (job := self.jobs.claim(ticket.id)):
                self._turns.serve(job)
                return job
        return None

    def _running(self) -> list[Run]:
        with self._changed:
            return list(self._runs)

    def _attempt(self, run: Run) -> None:
        job, began, outcome = run.job, time.monotonic(), "interrupted"
        try:
            outcome = self._conclude(run)
        except UnavailableError as error:
            self._hand_back(run, error.message)
        except OSError as error:  # a full disk, or too many processes
            self._hand_back(run, f"the worker met an error: {error}")
        finally:
            run.process.close()
            with self._changed:
                count, seconds = self._totals.get((job.kind, outcome), (0, 0.0))
                self._totals[job.kind, outcome] = count + 1, seconds + time.monotonic() - began
                self._runs.discard(run)
                self._changed.notify_all()

    def _conclude(self, run: Run) -> str:
        """Run a job, and record and give what came of it."""
        job = run.job
        try:
            outcome = KINDS[job.kind].handler(run)
            if isinstance(outcome, Suspend):
                self.jobs.suspend(job, outcome.children, outcome.memo)
            else:
                self.jobs.succeed(job, outcome)
            return "ok"
        except UnavailableError:
            raise
        except FuseryError as error:  # some of which are OSErrors too
            self.jobs.fail(job, error)
            return "interrupted" if run.stopped.is_set() else "failed"
        except OSError:
            raise
        except Exception as error:
            log.exception("job %s broke its worker's code", job.id, extra=job.labels)
            message = f"the worker failed with {type(error).__name__}: {error}"
            self.jobs.fail(job, CompileError(message, hint="this is a fault in Fusery"))
            return "failed"

    def _hand_back(self, run: Run, reason: str) -> None:
        """Queue a job again once the store takes it. A pause keeps a blip to one attempt."""
        log.warning("job %s was interrupted: %s", run.job.id, reason, extra=run.job.labels)
        while not run.stopped.wait(PAUSE_S):
            with suppress(UnavailableError):
                return self.jobs.interrupt(run.job, reason)
