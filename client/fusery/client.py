"""The way in to a service: a remote one, or with no URL the compiler on this machine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from fusery.builds.build import Build
from fusery.builds.job import Job
from fusery.builds.request import Request
from fusery.graph import Graph
from fusery.options import Options
from fusery.service.calls import Revoke
from fusery.service.connection import Connection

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
        self.connection = Connection(url, token, cache_dir)

    @property
    def url(self) -> str | None:
        return self.connection.url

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
        return Job(request, self.connection)

    def tune(self, graph: Graph, budget_s: float = 60, **how: Any) -> "TuneResult":
        """Search for the fastest way to build a model; docs/tuning.md gives `how`."""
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

        return explain(self.connection, Request.of(graph, targets, schedule, place, options))

    def tag(
        self,
        name: str,
        source: "Build | Sequence[Build] | Release | str",
        weights: Mapping[str, Any] | Literal[False] | None = None,
        expect: "Release | str | None" = None,
        reason: str = "",
    ) -> "Release":
        """Point a tag at a new release of builds and their weights, or at one that exists.

        `weights` replace the graph's own, and False leaves them out. With `expect`, the tag moves
        only from that release, or for "none" only if it is new. `reason` goes into its history.
        """
        from fusery.releases import publishing

        return publishing.tag(self.connection, name, source, weights, expect, reason).release

    def rollback(
        self, name: str, expect: "Release | str | None" = None, reason: str = ""
    ) -> "Release":
        """Return a tag to the release that it had before. Doing so again goes further back."""
        from fusery.releases import publishing

        return publishing.roll_back(self.connection, name, expect, reason).release

    def revoke(self, build: Build | str, reason: str = "", undo: bool = False) -> None:
        """Make every client that can reach the service refuse a build, in whatever release."""
        build_id = build.id if isinstance(build, Build) else build
        self.connection.ask(Revoke(build_id, reason, undo))

    def release(self, name: str, at: float | None = None) -> "Release":
        """The release that a tag or digest means, now or `at` a time in seconds since the epoch."""
        from fusery.releases.resolving import look_up

        return look_up(self.connection, name, at).release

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

        fetch = Fetch(self.connection, [target or "host"], to_run=True, progress=progress)
        return fetch.bundle(name).load(target, weights, pad)

    def __repr__(self) -> str:
        return f"<Client of {self.url or 'this machine'}>"
