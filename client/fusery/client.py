"""The way in to a service: a remote one, or with no URL the compiler on this machine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fusery import targets as known_targets
from fusery.documents import Data
from fusery.errors import MissingExtraError
from fusery.graph import Graph
from fusery.graph.anonymous import anonymize
from fusery.options import Options
from fusery.service.build import Build
from fusery.service.cache import Cache, LocalCache, default_folder
from fusery.service.job import Job, Task
from fusery.service.protocol import ReleaseService, Service
from fusery.service.request import Request
from fusery.trust.notes import Notes
from fusery.trust.store import LocalTrust, Trust

if TYPE_CHECKING:
    from fusery.explain import Explanation, Explanations
    from fusery.formats.release import Release
    from fusery.releases.downloads import Progress
    from fusery.runtime import Program, ProgramSet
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
        folder = Path(cache_dir) if cache_dir else default_folder()
        self._cache = Cache(folder) if self.url else LocalCache(folder)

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
        return Job(request, self._service, self._cache, self._trust)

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

    def tag(
        self,
        name: str,
        source: "Build | Sequence[Build] | Release | str",
        weights: Mapping[str, Any] | Literal[False] | None = None,
        expect: "Release | str | None" = None,
    ) -> "Release":
        """Point a tag at a new release of builds and their weights, or at one that exists.

        `weights` replace the graph's own, and False leaves them out. With `expect`, the tag moves
        only from that release, or for "none" only if it is new.
        """
        from fusery.releases import publishing

        return publishing.tag(self, name, source, weights, expect).release

    def rollback(self, name: str, expect: "Release | str | None" = None) -> "Release":
        """Return a tag to the release that it had before. Doing so again goes further back."""
        from fusery.releases import publishing

        return publishing.roll_back(self, name, expect).release

    def revoke(self, build: Build | str, reason: str = "", undo: bool = False) -> None:
        """Make every client that can reach the service refuse a build, in whatever release."""
        build_id = build.id if isinstance(build, Build) else build
        self._releases.revoke({"build": build_id, "reason": reason, "undo": undo})

    def release(self, name: str, at: float | None = None) -> "Release":
        """The release that a tag or digest means, now or `at` a time in seconds since the epoch."""
        from fusery.releases.answers import look_up

        return look_up(self, name, at).release

    def load(
        self,
        name: str,
        target: str | None = None,
        weights: Mapping[str, Any] | None = None,
        pad: Mapping[str, Any] | None = None,
        progress: "Progress | None" = None,
    ) -> "Program | ProgramSet":
        """`fy.load` for a release of this client's service."""
        from fusery.releases.fetching import Fetch

        fetch = Fetch(self, [target or "host"], to_run=True, progress=progress)
        return fetch.bundle(name).load(target, weights, pad)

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

    @property
    def _releases(self) -> ReleaseService:
        return self._service.releases

    @property
    def _notes(self) -> Notes:
        return self._cache.notes(self.url or "")

    @property
    def _trust(self) -> Trust:
        return (Trust if self.url else LocalTrust)(lambda: self._releases.keys(), self._notes)

    def __repr__(self) -> str:
        return f"<Client of {self.url or 'this machine'}>"


@cache
def _remote(url: str, token: str | None) -> Service:
    from fusery.service.http import HttpService

    return HttpService(url, token)


def _local(folder: Path) -> Service:
    from fusery.service import plugins

    try:
        service: Service = plugins.load("fusery.services", "local")(folder)
    except ModuleNotFoundError:
        raise MissingExtraError(
            "there is no service to compile with",
            hint='set FUSERY_URL, or pip install "fusery[server]" to compile on this machine',
        ) from None
    return service


os.register_at_fork(after_in_child=_remote.cache_clear)  # a child must not share our connections
