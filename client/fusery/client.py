"""The way in to a service: a remote one, or with no URL the compiler on this machine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusery import targets as known_targets
from fusery.build import Build
from fusery.cache import Cache, default_folder
from fusery.errors import MissingExtraError
from fusery.graph import Graph
from fusery.graph.anonymous import anonymize
from fusery.job import Job, Task
from fusery.options import Options
from fusery.protocol import Data, Service
from fusery.request import Request

if TYPE_CHECKING:
    from fusery.explain import Explanation, Explanations
    from fusery.tuning.results import TuneResult


class Client:
    """The arguments default to FUSERY_URL, FUSERY_TOKEN and FUSERY_CACHE."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.url = url or os.environ.get("FUSERY_URL") or None
        self._token = token or os.environ.get("FUSERY_TOKEN") or None
        self._cache = Cache(Path(cache_dir) if cache_dir else default_folder())

    def compile(
        self,
        graph: Graph | Iterable[Graph],
        targets: Sequence[str] = ("host",),
        schedule: Any = None,
        place: Mapping[str, str] | None = None,
        options: Options | Mapping[str, Any] | None = None,
    ) -> Build:
        """Build a graph, or each shape of a model, for every target. Weights are not sent."""
        return self.submit(graph, targets, schedule, place, options).wait()

    def submit(
        self,
        graph: Graph | Iterable[Graph],
        targets: Sequence[str] = ("host",),
        schedule: Any = None,
        place: Mapping[str, str] | None = None,
        options: Options | Mapping[str, Any] | None = None,
    ) -> Job:
        """Like `compile`, but return as soon as the service has accepted the work."""
        request = Request.of(graph, targets, schedule, place, options)
        return Job(request, self._service, self._cache)

    def tune(self, graph: Graph, budget_s: float = 60, **how: Any) -> "TuneResult":
        """Search for the fastest schedule of each costly kernel; docs/schedules.md gives `how`."""
        from fusery.tuning.session import tune

        return tune(self, graph, budget_s, **how)

    def explain(
        self,
        graph: Graph | Iterable[Graph],
        targets: Sequence[str] = ("host",),
        schedule: Any = None,
        place: Mapping[str, str] | None = None,
        options: Options | Mapping[str, Any] | None = None,
    ) -> "Explanation | Explanations":
        """What `compile` does with these arguments, stage by stage. Nothing is built."""
        from fusery.explain import explain

        return explain(self, Request.of(graph, targets, schedule, place, options))

    def _start(
        self, kind: str, payload: Data, graph: Graph | None = None, target: str = "host"
    ) -> Task:
        """Have a worker that serves the target run a job of the named kind."""
        request = {
            "kind": kind,
            "target": known_targets.resolve(target),
            "payload": payload,
            "graph": anonymize(graph).data if graph else None,
        }
        return Task(self._service, self._service.submit_job(request), graph)

    @property
    def _service(self) -> Service:
        return _remote(self.url, self._token) if self.url else _local(self._cache.folder)

    def __repr__(self) -> str:
        return f"<Client of {self.url or 'this machine'}>"


@cache
def _remote(url: str, token: str | None) -> Service:
    from fusery.http import HttpService

    return HttpService(url, token)


def _local(folder: Path) -> Service:
    from fusery import plugins

    try:
        service: Service = plugins.load("fusery.services", "local")(folder)
    except ModuleNotFoundError:
        raise MissingExtraError(
            "there is no service to compile with",
            hint='set FUSERY_URL, or pip install "fusery[server]" to compile on this machine',
        ) from None
    return service


os.register_at_fork(after_in_child=_remote.cache_clear)  # a child must not share our connections
