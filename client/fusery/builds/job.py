"""A build that a service has accepted, and that a caller may wait for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from fusery.builds.build import Build
from fusery.builds.fetching import ATTEMPTS, Fetcher
from fusery.builds.recalling import LastAnswer
from fusery.builds.request import Request
from fusery.errors import FuseryError, GoneError, NotFoundError
from fusery.schedule.source import TUNED
from fusery.service.answers import BuildReport
from fusery.service.calls import CancelJob, GetBuild
from fusery.service.connection import Connection
from fusery.service.protocol import BRIEF_WAIT_S, is_outage
from fusery.service.task import poll


class Job:
    """A build on its way."""

    def __init__(self, request: Request, connection: Connection) -> None:
        self._request, self._connection = request, connection
        self._last = LastAnswer(request, connection)
        with self._or_last_answer():
            self._take(request.send(connection, BRIEF_WAIT_S if self._last.report else None))

    @contextmanager
    def _or_last_answer(self) -> Iterator[None]:
        try:
            yield
        except FuseryError as error:
            if not (self._last.report and is_outage(error)):
                raise
            self._take(self._last.report)

    def _take(self, report: BuildReport) -> None:
        self._report = report
        self._schedule = self._report.get("schedule")
        self._cached = bool(self._report["cached"])
        self._started = {item["job"] for item in self._report["artifacts"] if item["started"]}
        self.id = self._report["id"]

    @property
    def state(self) -> str:
        """running, done, failed, or partial if some of its targets failed."""
        if self._report["state"] == "running":
            self._report = self._connection.ask(GetBuild(self.id))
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
            self._connection.ask(CancelJob(job_id))

    def wait(self, timeout: float | None = None) -> Build:
        """The build. If no target could be built this raises, and if only some could, it warns."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                with self._or_last_answer():
                    self._await_end(timeout)
                break
            except (GoneError, NotFoundError):  # garbage collection came before we did
                if attempt == ATTEMPTS:
                    raise
                self._take(self._request.send(self._connection))
        self._last.keep(self._report, self._schedule)
        items = self._report["artifacts"]
        compiled = sum(i.get("kernels_compiled", 0) for i in items if i["job"] in self._started)
        fetcher = Fetcher(self._connection, self._schedule, self._again)
        build = Build(self._report, self._request, fetcher, self._cached, compiled)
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
        reports = poll(self._connection, lambda wait: GetBuild(self.id, wait), timeout)
        while self._report["state"] == "running":
            self._report = next(reports)
        for item in self._report["artifacts"]:
            if (problem := item.get("error")) and problem["code"] == GoneError.code:
                raise FuseryError.from_problem(problem)

    def _again(self) -> None:
        Job(self._request, self._connection).wait()

    def __repr__(self) -> str:
        return f"<Job {self.id[:12]}>"


def _unscheduled(build: Build) -> bool:
    artifacts = (each.artifact(target) for each in build.variants for target in each.targets)
    notes = [artifact.manifest.notes for artifact in artifacts]
    return all(each.get("scheduled") == [] and "decisions" not in each for each in notes)
