"""What the code of a job is given, and how a new kind of job is declared."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fusery.documents import Data
from fusery.errors import CompileError, UnavailableError
from fusery_registry.jobs.job import Job
from fusery_registry.registry import Registry
from fusery_registry.stores.records import digest_of
from fusery_workers import reproducers
from fusery_workers.sandbox import Call, Child, Crash, Limits, Sandbox


@dataclass(frozen=True)
class Suspend:
    """Return this from a job to be run again, with `memo`, once the children have ended."""

    children: Sequence[Job]
    memo: Data


class Run:
    """One worker's attempt at one job."""

    def __init__(self, job: Job, registry: Registry, sandbox: Sandbox, limits: Limits) -> None:
        self.job, self.payload, self.registry = job, job.payload, registry
        self.stopped = threading.Event()  # set when the job is cancelled or no longer ours
        self._sandbox, self._limits = sandbox, limits
        self.process = Child()  # which the worker closes

    def isolated(
        self, function: str, arguments: Data, *, seconds: float | None = None, shared: bool = False
    ) -> Any:
        """Call `module:function` in the sandbox.

        The calls that are `shared` take turns in one process, so none may run a user's script.
        """
        call, longest = Call(function, arguments), self._limits.seconds
        limits = replace(self._limits, seconds=min(seconds or longest, longest))
        try:
            return self._sandbox.call(call, limits, self.stopped, self.process if shared else None)
        except Crash as crash:
            kept = reproducers.keep(self.registry.store, call, crash)
            raise CompileError(
                str(crash),
                where=crash.where,
                hint=f"this is a fault in Fusery; please report it with the reproducer {kept}",
                details={"reproducer": kept, "timed_out": crash.timed_out},
            ) from None

    def graph(self, graph_hash: str) -> bytes:
        """The JSON of a graph that came with a request."""
        document = self.registry.builds.graph(graph_hash)
        if document is None:
            raise UnavailableError("the job's graph is no longer in the store")
        return document

    def child(self, kind: str, payload: Data) -> Job:
        """A job for `Suspend`. An attempt that is repeated finds the same children."""
        job = self.job
        child_id = digest_of(job.id, job.run, kind, payload)
        return Job(child_id, kind, job.queue, payload, parent=job.id, who=job.who, share=job.share)

    def children(self) -> list[Job]:
        """Those that the job last waited for, in order."""
        return list(self.registry.store.each(self.registry.jobs.get, self.job.children))


Handler: TypeAlias = Callable[[Run], Any]


@dataclass(frozen=True)
class Kind:
    """A handler returns a JSON value or `Suspend`, or raises. It may be interrupted and rerun."""

    handler: Handler
    public: bool = False  # whether clients may submit it, in which case its payload is theirs
