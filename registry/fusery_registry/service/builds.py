"""The front desk: answers requests from the registry, and files jobs for what it lacks.

The API puts it behind HTTP, and the no-server mode calls it directly.
"""

import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from fusery import placement, targets
from fusery.documents import Data
from fusery.errors import ArgumentError, GoneError, NotFoundError, VersionError
from fusery.graph import Graph
from fusery.options import Options
from fusery.service.protocol import DEFAULT_SCHEDULE, ENDED
from fusery_registry.access.limits import Backlog, Limits
from fusery_registry.builds.catalog import ArtifactKey, build_id
from fusery_registry.jobs.table import Job
from fusery_registry.jobs.workers import Advert, queue_name
from fusery_registry.registry import Registry
from fusery_registry.stores.recent import Recent
from fusery_registry.stores.records import checked_id, digest_of
from fusery_registry.upkeep.reaper import unserved

_FIRST_WORKER_S = 6.0  # how long a request waits if it has come before the very first worker
_TURN_S = 5.0


class _Upload:
    """A graph as a request gave it, which is only parsed if need be."""

    def __init__(self, graph_hash: str, data: Any, limits: Limits) -> None:
        self.hash, self.data, self._limits = graph_hash, data, limits

    @cached_property
    def graph(self) -> Graph:
        return self._limits.read_graph(self.data)

    def require(self) -> None:
        """Sent by its hash alone, it is good for hits only."""
        if self.data is None:
            raise NotFoundError(
                f"graph {self.hash} is not built for this request", hint="send the graph itself"
            )


class Desk:
    """Implements `fusery.protocol.Service`. A hit is remembered for `remember_s` seconds."""

    def __init__(
        self, registry: Registry, remember_s: float = 2.0, limits: Limits | None = None
    ) -> None:
        self.registry, self.limits = registry, limits or Limits.from_environment()
        self.builds, self.jobs = registry.builds, registry.jobs
        self.backlog = Backlog(self.jobs, self.limits)
        self._hashes = Recent[str](seconds=3600)  # of graph documents that were found valid
        self._manifests = Recent[Data](remember_s)
        self._filed = Recent[bool](remember_s)
        self._turns = [threading.Lock() for _ in range(256)]
        self.answers = Recent[Any](remember_s / 2, capacity=1000)  # whole ones, kept by the API

    def submit_build(self, request: Data, wait: float = 0) -> Data:
        uploads = {upload.hash: upload for upload in map(self._upload, request["graphs"])}
        keys, schedules = self._settle(self._keys(list(uploads), request), uploads, request)
        hits = {key.id: _done(key, found) for key in keys if (found := self._manifest(key))}
        missing = [key for key in keys if key.toolchain and key.id not in hits]
        request = request | {"build": build_id(keys)}
        started = set()
        if missing or not self._filed.get_or_renew(request["build"]):
            for key in missing:
                uploads[key.graph].require()
            with self._turn(request["build"]):
                new = [key for key in missing if not self._under_way(key)]
                self.backlog.make_room([key.id for key in missing])
                for graph_hash in {key.graph for key in new}:
                    self._keep(uploads[graph_hash])
                self.builds.put_build(keys)
                started = {key.id for key in new if self._start(key, schedules[key.id], request)}
            self._filed.put(request["build"], True)
        report = self._await_build(keys, wait, hits)
        for artifact in report["artifacts"]:
            artifact["started"] = artifact["job"] in started
        if request.get("schedule") is not None:
            report["schedule"] = self.registry.schedules.vouch(request["schedule"], keys)
        return report | {"cached": not started and report["state"] != "failed"}

    def build(self, wanted: str, wait: float = 0) -> Data:
        return self._await_build(self.builds.build(wanted), wait, {})

    def submit_job(self, request: Data, wait: float = 0) -> Data:
        backend = targets.backend(request["target"])
        worker = self._workers([backend]).get(backend)
        if worker is None:
            raise unserved(backend)
        if request["kind"] not in worker.kinds:
            raise VersionError(
                f"this service's workers run no job of kind {request['kind']!r:.40}",
                hint="check the spelling, or upgrade the service",
            )
        payload = {**request.get("payload", {}), "target": request["target"]}
        payload.pop("graph", None)
        if request.get("graph") is not None:
            upload = self._upload(request["graph"])
            self._keep(upload)
            payload["graph"] = upload.hash
        queue = queue_name(backend, worker.toolchains[backend])
        job = Job(secrets.token_hex(32), request["kind"], queue, payload, who=request.get("who"))
        self.backlog.make_room([job.id])
        self.jobs.submit(job)
        return self.job(job.id, wait)

    def job(self, job_id: str, wait: float = 0) -> Data:
        return self.jobs.watch(lambda: self.jobs.get(job_id), lambda job: job.ended, wait).report()

    def job_events(self, job_id: str, after: int = 0, wait: float = 0) -> Data:
        def look() -> Data:
            job = self.jobs.get(job_id)  # first, so that no event can follow an "ended"
            events = self.jobs.events(job, after)
            return {"events": events, "ended": job.ended and not events}

        return self.jobs.watch(look, lambda page: bool(page["events"] or page["ended"]), wait)

    def add_event(self, job_id: str, event: Data) -> Data:
        """A client that measures candidates answers the tuner through its event stream."""
        job = self.jobs.get(job_id)
        if job.kind != "tune":
            raise ArgumentError("only a tuning job takes events from a client")
        return {"number": self.jobs.emit(job, event, self.jobs.last_event(job))}

    def cancel_job(self, job_id: str) -> Data:
        self.jobs.cancel(self.jobs.get(job_id).id)
        return self.job(job_id)

    def blob(self, digest: str, start: int = 0) -> Iterator[bytes]:
        try:
            return self.registry.blobs.stream(digest, start)
        except NotFoundError:
            self.forget_hits()  # one of them may name it, and is a miss from now on
            raise

    def forget_hits(self) -> None:
        """Make deletions and changes of keys take effect at once in this process."""
        self._manifests.clear()
        self._filed.clear()
        self.answers.clear()

    def _upload(self, given: Any) -> _Upload:
        if isinstance(given, str):
            return _Upload(checked_id(given, "graph"), None, self.limits)
        fingerprint = digest_of(given)
        upload = _Upload(self._hashes.get(fingerprint) or "", given, self.limits)
        if not upload.hash:
            upload.hash = upload.graph.hash
            self._hashes.put(fingerprint, upload.hash)
        return upload

    def _keep(self, upload: _Upload) -> None:
        """Store a graph for the workers."""
        upload.require()
        self.builds.put_graph(upload.graph)

    @contextmanager
    def _turn(self, build: str) -> Iterator[None]:
        """Let the first of many equal requests do the writing: a bucket is slow to settle a race.

        It only saves work, so nobody waits long for it.
        """
        lock = self._turns[hash(build) % len(self._turns)]
        held = lock.acquire(timeout=_TURN_S)
        try:
            yield
        finally:
            if held:
                lock.release()

    def _under_way(self, key: ArtifactKey) -> bool:
        job = self.jobs.find(key.id)
        return job is not None and not job.ended

    def _keys(self, graphs: Sequence[str], request: Data) -> list[ArtifactKey]:
        place = placement.checked(request.get("place"))
        wanted = {t: placement.backend_of(targets.check(t), place) for t in request["targets"]}
        if not wanted or not graphs:
            raise ArgumentError("a build needs at least one graph and one target")
        options = Options.of(request.get("options")).to_data()
        served = {name: w.toolchains[name] for name, w in self._workers(wanted.values()).items()}
        toolchains = {target: served.get(backend) for target, backend in wanted.items()}
        return [
            ArtifactKey(graph, DEFAULT_SCHEDULE, target, options, place, toolchain)
            for graph in graphs
            for target, toolchain in toolchains.items()
        ]

    def _settle(
        self, keys: Sequence[ArtifactKey], uploads: dict[str, _Upload], request: Data
    ) -> tuple[list[ArtifactKey], dict[str, Data | None]]:
        """The keys under the schedule's digest, and by their ids what their jobs are to apply."""
        settled = [
            self.registry.schedules.settle(
                key,
                request.get("schedule"),
                partial(self._keep, uploads[key.graph]),
                request.get("who"),
            )
            for key in keys
        ]
        return [key for key, _ in settled], {key.id: schedule for key, schedule in settled}

    def _workers(self, backends: Collection[str]) -> dict[str, Advert]:
        """The worker that speaks for each of the back ends, where there is one."""
        roster = self.registry.roster
        if not any(map(roster.newest, backends)):
            self.jobs.watch(roster.workers, bool, _FIRST_WORKER_S)
        return {backend: worker for backend in backends if (worker := roster.newest(backend))}

    def _manifest(self, key: ArtifactKey) -> Data | None:
        """The digest of an artifact's manifest, and its signature."""
        if found := self._manifests.get_or_renew(key.id):
            return found
        try:
            if record := self.builds.artifact(key):
                found = {name: record[name] for name in ("manifest", "signature")}
                self._manifests.put(key.id, found)
        finally:
            if found is None:
                self._manifests.drop(key.id)
        return found

    def _start(self, key: ArtifactKey, schedule: Data | None, request: Data) -> bool:
        queue = queue_name(key.backend, str(key.toolchain))
        payload = {"key": key.to_data(), "schedule": schedule, "build": request["build"]}
        job = Job(key.id, "build", queue, payload, who=request.get("who"))
        return self.jobs.submit(job, needed=lambda: not self._manifest(key))

    def _await_build(
        self, keys: Sequence[ArtifactKey], wait: float, reports: dict[str, Data]
    ) -> Data:
        def look() -> list[Data]:
            for key in keys:
                if key.id not in reports or reports[key.id]["state"] not in ENDED:
                    reports[key.id] = self._report(key)
            return [reports[key.id] for key in keys]

        artifacts = self.jobs.watch(look, lambda seen: _state(seen) != "running", wait)
        return {"id": build_id(keys), "state": _state(artifacts), "artifacts": artifacts}

    def _report(self, key: ArtifactKey) -> Data:
        report = _naming(key)
        if key.toolchain is None:
            error = unserved(key.backend)
            return report | {"state": "failed", "error": error.to_problem()}
        job = self.jobs.find(key.id)
        if job and not job.ended:
            return report | {"state": job.state, "progress": job.report()["progress"]}
        if manifest := self._manifest(key):
            return _done(key, manifest) | ((job and job.result) or {})
        if job and job.error:
            return report | {"state": job.state, "error": job.error}
        gone = GoneError(
            "the artifact is no longer in the store, or the API does not trust its signature",
            hint="compile it again, and see that API and workers have one FUSERY_SIGNING_KEY",
        )
        return report | {"state": "failed", "error": gone.to_problem()}


def _naming(key: ArtifactKey) -> Data:
    return {"graph": key.graph, "target": key.target, "job": key.id}


def _done(key: ArtifactKey, manifest: Data) -> Data:
    return _naming(key) | {"state": "done", **manifest}


def _state(artifacts: Sequence[Data]) -> str:
    states = {artifact["state"] for artifact in artifacts}
    if not states <= set(ENDED):
        return "running"
    if "done" not in states:
        return "failed"
    return "done" if states == {"done"} else "partial"
