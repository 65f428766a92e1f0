"""Runs jobs under leases, as many at once as it has slots, whichever way their ids arrive."""

import logging
import os
import secrets
import threading
from collections.abc import Sequence
from importlib.util import find_spec

from fusery.errors import CompileError, FuseryError, UnavailableError, missing_extra
from fusery_compiler import toolchain
from fusery_registry.registry import Registry
from fusery_registry.roster import Advert
from fusery_workers.kinds import KINDS
from fusery_workers.run import Run, Suspend
from fusery_workers.sandbox import Limits, Sandbox

BACKENDS = ("cpu", "cuda", "opencl")

log = logging.getLogger("fusery.worker")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compiler_sandbox() -> Sandbox:
    return Sandbox("fusery_workers.steps:warm_up")


def advertise(backends: Sequence[str] | None = None) -> Advert:
    """What this installation serves: the back ends asked for, or all that it can."""
    has_nvrtc = find_spec("cuda") is not None and find_spec("cuda.bindings") is not None
    if backends and "cuda" in backends and not has_nvrtc:
        raise missing_extra("the cuda back end", "cuda")
    served = backends or [backend for backend in BACKENDS if backend != "cuda" or has_nvrtc]
    public = [name for name, kind in KINDS.items() if kind.public]
    return Advert(secrets.token_hex(8), dict.fromkeys(served, toolchain.digest()), public)


class Worker:
    def __init__(self, registry: Registry, sandbox: Sandbox, slots: int) -> None:
        self.registry, self.jobs, self.sandbox = registry, registry.jobs, sandbox
        self._limits, self._slots = Limits.from_environment(), slots
        self._runs: set[Run] = set()
        self._changed = threading.Condition()

    def take(self, job_id: str) -> None:
        """Start a job unless someone else has it, and return once there is room for the next."""
        self._await_room()
        try:
            job = self.jobs.claim(job_id)
        except UnavailableError as error:
            log.warning("job %s stays queued: %s", job_id, error.message)
            return
        if job is None:
            return
        run = Run(job, self.registry, self.sandbox, self._limits)
        with self._changed:
            self._runs.add(run)
        threading.Thread(target=self._attempt, args=(run,), daemon=True).start()
        self._await_room()

    def renew_leases(self) -> None:
        for run in self._running():
            if not self.jobs.renew(run.job):
                run.stopped.set()

    def drain(self, seconds: float) -> None:
        """Take no more jobs, let those that run end, and hand back any that do not in time."""
        with self._changed:
            self._slots = 0
            self._changed.wait_for(lambda: not self._runs, seconds)
        for run in self._running():
            self.jobs.release(run.job)
            run.stopped.set()

    def _await_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._runs) < self._slots)

    def _running(self) -> list[Run]:
        with self._changed:
            return list(self._runs)

    def _attempt(self, run: Run) -> None:
        try:
            self._conclude(run)
        except UnavailableError as error:
            log.warning("job %s is left to its lease: %s", run.job.id, error.message)
        finally:
            with self._changed:
                self._runs.discard(run)
                self._changed.notify_all()

    def _conclude(self, run: Run) -> None:
        job = run.job
        try:
            outcome = KINDS[job.kind].handler(run)
            if isinstance(outcome, Suspend):
                self.jobs.suspend(job, outcome.children, outcome.memo)
            else:
                self.jobs.succeed(job, outcome)
        except UnavailableError as error:
            self.jobs.interrupt(job, error.message)
        except FuseryError as error:
            self.jobs.fail(job, error)
        except OSError as error:  # a full disk, or too many processes
            self.jobs.interrupt(job, f"the worker met an error: {error}")
        except Exception as error:
            log.exception("job %s broke its worker's code", job.id)
            message = f"the worker failed with {type(error).__name__}: {error}"
            self.jobs.fail(job, CompileError(message, hint="this is a fault in Fusery"))
