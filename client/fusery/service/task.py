"""Waiting for work that a service has accepted."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from fusery.documents import Data
from fusery.errors import FuseryError, UnavailableError, WaitError
from fusery.graph import Graph
from fusery.graph.anonymous import anonymize
from fusery.service.calls import CancelJob, GetEvents, GetJob, SubmitJob
from fusery.service.protocol import ENDED, LONGEST_WAIT_S, A, Call, Service

_OUTAGE_S = 30.0  # an accepted job outlives a restart of the service, and so does the wait for it
_RETRY_S = 0.25


class Task:
    """A job that workers run by name, such as explaining or tuning. Making one submits it."""

    def __init__(self, service: Service, call: SubmitJob, graph: Graph | None = None) -> None:
        self._service, self._report, self._graph = service, service.ask(call), graph
        self.id = self._report["id"]

    def events(self) -> Iterator[Data]:
        """Each event from the first on, as it happens, until the job ends."""
        seen = 0
        pages = poll(self._service, lambda wait: GetEvents(self.id, seen, wait), None)
        for page in pages:
            for record in page["events"]:
                seen = record["number"]
                yield record["event"]
            if page["ended"]:
                return

    def cancel(self) -> None:
        self._report = self._service.ask(CancelJob(self.id))

    def wait(self, timeout: float | None = None) -> Any:
        """The job's result, or its error raised."""
        reports = poll(self._service, lambda wait: GetJob(self.id, wait), timeout)
        while self._report["state"] not in ENDED:
            self._report = next(reports)
        if problem := self._report["error"]:
            restore = anonymize(self._graph).error if self._graph else FuseryError.from_problem
            raise restore(problem)
        return self._report["result"]


def poll(service: Service, call: Callable[[float], Call[A]], timeout: float | None) -> Iterator[A]:
    """The answers to one long poll after another, until the time is up."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    away_since = math.inf
    while True:
        try:
            answer = service.ask(call(max(0, min(LONGEST_WAIT_S, deadline - time.monotonic()))))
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
