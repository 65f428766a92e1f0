"""Work that a service has accepted, and that a caller may wait for."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from fusery.documents import Data
from fusery.errors import FuseryError, GoneError, NotFoundError, UnavailableError, WaitError
from fusery.graph import Graph
from fusery.graph.anonymous import anonymize
from fusery.schedule.source import TUNED
from fusery.service.build import Build
from fusery.service.cache import Cache
from fusery.service.protocol import ENDED, LONGEST_WAIT_S, Service
from fusery.service.request import Request
from fusery.service.source import ATTEMPTS, Source
from fusery.trust.store import Trust

_OUTAGE_S = 30.0  # an accepted job outlives a restart of the service, and so does the wait for it
_RETRY_S = 0.25


class Job:
    """A build on its way."""

    def __init__(self, request: Request, service: Service, cache: Cache, trust: Trust) -> None:
        self._request, self._service, self._cache, self._trust = request, service, cache, trust
        self._send()

    def _send(self) -> None:
        self._report = self._request.send(self._service)
        self._schedule = self._report.get("schedule")
        self._cached = bool(self._report["cached"])
        self._started = {item["job"] for item in self._report["artifacts"] if item["started"]}
        self.id: str = self._report["id"]

    @property
    def state(self) -> str:
        """running, done, failed, or partial if some of its targets failed."""
        if self._report["state"] == "running":
            self._report = self._service.build(self.id)
        return str(self._report["state"])

    @property
    def progress(self) -> tuple[int, int]:
        """The tasks that had ended when we last looked, and all that were known then."""
        counts = [item.get("progress", (0, 0)) for item in self._report["artifacts"]]
        return sum(ended for ended, _ in counts), sum(known for _, known in counts)

    def done(self) -> bool:
        return self.state != "running"

    def cancel(self) -> None:
        """Stop what this request started. Targets that are already built stay."""
        for job_id in self._started:
            self._service.cancel_job(job_id)

    def wait(self, timeout: float | None = None) -> Build:
        """The build. If no target could be built this raises, and if only some could, it warns."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._await_end(timeout)
                break
            except (GoneError, NotFoundError):  # garbage collection came before we did
                if attempt == ATTEMPTS:
                    raise
                self._send()
        items = self._report["artifacts"]
        compiled = sum(i.get("kernels_compiled", 0) for i in items if i["job"] in self._started)
        source = Source(self._service, self._cache, self._trust, self._schedule, self._again)
        build = Build(self._report, self._request, source, self._cached, compiled)
        for variant in build.variants:
            if not variant.targets:
                raise next(iter(variant.errors.values()))
        for target, error in build.errors.items():
            warnings.warn(f"{target} was not built: {error}", RuntimeWarning, stacklevel=2)
        if self._request.schedule and TUNED not in self._request.schedule and _unscheduled(build):
            message = "the schedule matches no kernel, so all have kept their defaults"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return build

    result = wait  # as a concurrent.futures.Future spells it

    def _await_end(self, timeout: float | None) -> None:
        reports = _poll(lambda wait: self._service.build(self.id, wait), timeout)
        while self._report["state"] == "running":
            self._report = next(reports)
        for item in self._report["artifacts"]:
            if item.get("error") and item["error"]["code"] == GoneError.code:
                raise FuseryError.from_problem(item["error"])

    def _again(self) -> None:
        Job(self._request, self._service, self._cache, self._trust).wait()

    def __repr__(self) -> str:
        return f"<Job {self.id[:12]}>"


class Task:
    """Any other kind of job that workers run by name, such as explaining or tuning."""

    def __init__(self, service: Service, report: Data, graph: Graph | None = None) -> None:
        self._service, self._report, self._graph = service, report, graph
        self.id: str = report["id"]

    def events(self) -> Iterator[Data]:
        """Each event from the first on, as it happens, until the job ends."""
        seen = 0
        pages = _poll(lambda wait: self._service.job_events(self.id, seen, wait), None)
        for page in pages:
            for record in page["events"]:
                seen = record["number"]
                yield record["event"]
            if page["ended"]:
                return

    def cancel(self) -> None:
        self._report = self._service.cancel_job(self.id)

    def wait(self, timeout: float | None = None) -> Any:
        """The job's result, or its error raised."""
        reports = _poll(lambda wait: self._service.job(self.id, wait), timeout)
        while self._report["state"] not in ENDED:
            self._report = next(reports)
        if problem := self._report["error"]:
            restore = anonymize(self._graph).error if self._graph else FuseryError.from_problem
            raise restore(problem)
        return self._report["result"]


def _unscheduled(build: Build) -> bool:
    artifacts = (each.artifact(target) for each in build.variants for target in each.targets)
    return all(artifact.manifest.notes.get("scheduled") == [] for artifact in artifacts)


def _poll(ask: Callable[[float], Data], timeout: float | None) -> Iterator[Data]:
    """The answers to one long poll after another, until the time is up."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    away_since = math.inf
    while True:
        try:
            answer = ask(max(0, min(LONGEST_WAIT_S, deadline - time.monotonic())))
        except UnavailableError:
            away_since = min(away_since, time.monotonic())
            if time.monotonic() > min(deadline, away_since + _OUTAGE_S):
                raise
            time.sleep(_RETRY_S)
            continue
        away_since = math.inf
        yield answer
        if time.monotonic() >= deadline:
            raise WaitError(f"the job has not ended after {timeout:g} s", hint="wait for it again")
