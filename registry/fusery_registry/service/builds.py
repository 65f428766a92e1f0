"""Builds: answered from the registry, with jobs filed for what it lacks."""

from collections.abc import Iterator, Sequence
from typing import cast

from fusery import placement, targets
from fusery.documents import Data
from fusery.errors import ArgumentError, GoneError, NotFoundError
from fusery.options import Options
from fusery.service import answers, calls
from fusery.service.answers import ArtifactReport
from fusery.service.protocol import DEFAULT_SCHEDULE, ENDED
from fusery_registry.builds.catalog import ArtifactKey, build_id
from fusery_registry.jobs.table import Job
from fusery_registry.jobs.workers import queue_name
from fusery_registry.service.state import GroupService, Upload
from fusery_registry.upkeep.reaper import unserved


class BuildService(GroupService):
    def submit_build(self, call: calls.SubmitBuild) -> answers.BuildReport:
        given = call.graphs if call.graph is None else [call.graph]
        uploads = {upload.hash: upload for upload in map(self.state.upload, given)}
        keys, schedules = self._settle(uploads, call)
        hits = {key.id: _done(key, found) for key in keys if (found := self._manifest(key))}
        missing = [key for key in keys if key.toolchain and key.id not in hits]
        build, started = build_id(keys), set()
        if missing or not self.state.filed.get_or_renew(build):
            for key in missing:
                uploads[key.graph].require()
            with self.state.turn(build):
                new = [key for key in missing if not self._under_way(key)]
                self.state.backlog.make_room([key.id for key in missing])
                for graph_hash in {key.graph for key in new}:
                    self.builds.put_graph(uploads[graph_hash].graph)
                self.builds.put_build(keys)
                started = {key.id for key in new if self._start(key, schedules[key.id], build)}
            self.state.filed.put(build, True)
        report = self._await_build(keys, call.wait, hits)
        for artifact in report["artifacts"]:
            artifact["started"] = artifact["job"] in started
        if call.schedule is not None:
            report["schedule"] = self.registry.schedules.vouch(call.schedule, keys)
        report["cached"] = not started and report["state"] != "failed"
        return report

    def get_build(self, call: calls.GetBuild) -> answers.BuildReport:
        return self._await_build(self.builds.build(call.build_id), call.wait, {})

    def get_blob(self, call: calls.GetBlob) -> Iterator[bytes]:
        try:
            return self.registry.blobs.stream(call.digest, call.start)
        except NotFoundError:
            self.state.forget_hits()  # one of them may name it, and is a miss from now on
            raise

    def _under_way(self, key: ArtifactKey) -> bool:
        job = self.jobs.find(key.id)
        return job is not None and not job.ended

    def _keys(self, graphs: Sequence[str], call: calls.SubmitBuild) -> list[ArtifactKey]:
        place = placement.checked(call.place)
        wanted = {t: placement.backend_of(targets.check(t), place) for t in call.targets}
        if not wanted or not graphs:
            raise ArgumentError("a build needs at least one graph and one target")
        options = Options.of(call.options).to_data()
        workers = self.state.workers(wanted.values())
        served = {name: worker.toolchains[name] for name, worker in workers.items()}
        toolchains = {target: served.get(backend) for target, backend in wanted.items()}
        return [
            ArtifactKey(graph, DEFAULT_SCHEDULE, target, options, place, toolchain)
            for graph in graphs
            for target, toolchain in toolchains.items()
        ]

    def _settle(
        self, uploads: dict[str, Upload], call: calls.SubmitBuild
    ) -> tuple[list[ArtifactKey], dict[str, Data | None]]:
        """The keys under the schedule's digest, and by their ids what their jobs are to apply."""

        def keep_graph(name: str) -> None:
            self.builds.put_graph(uploads[name].graph)

        settle, keys = self.registry.schedules.settle, self._keys(list(uploads), call)
        settled = [settle(key, call.schedule, keep_graph, self.actor.name) for key in keys]
        return [key for key, _ in settled], {key.id: resolved for key, resolved in settled}

    def _manifest(self, key: ArtifactKey) -> Data | None:
        """The digest of an artifact's manifest, and its signature."""
        if found := self.state.manifests.get_or_renew(key.id):
            return found
        try:
            if record := self.builds.artifact(key):
                found = {name: record[name] for name in ("manifest", "signature")}
                self.state.manifests.put(key.id, found)
        finally:
            if found is None:
                self.state.manifests.drop(key.id)
        return found

    def _start(self, key: ArtifactKey, schedule: Data | None, build: str) -> bool:
        queue = queue_name(key.backend, str(key.toolchain))
        payload = {"key": key.to_data(), "schedule": schedule, "build": build}
        job = Job(key.id, "build", queue, payload, who=self.actor.name)
        return self.jobs.submit(job, needed=lambda: not self._manifest(key))

    def _await_build(
        self, keys: Sequence[ArtifactKey], wait: float, reports: dict[str, ArtifactReport]
    ) -> answers.BuildReport:
        def look() -> list[ArtifactReport]:
            for key in keys:
                if key.id not in reports or reports[key.id]["state"] not in ENDED:
                    reports[key.id] = self._report(key)
            return [reports[key.id] for key in keys]

        artifacts = self.jobs.watch(look, lambda seen: _state(seen) != "running", wait)
        return {"id": build_id(keys), "state": _state(artifacts), "artifacts": artifacts}

    def _report(self, key: ArtifactKey) -> ArtifactReport:
        if key.toolchain is None:
            return {**_naming(key, "failed"), "error": unserved(key.backend).to_problem()}
        job = self.jobs.find(key.id)
        if job and not job.ended:
            return {**_naming(key, job.state), "progress": job.report()["progress"]}
        if found := self._manifest(key):
            return _done(key, found, job.result if job else None)
        if job and job.error:
            return {**_naming(key, job.state), "error": job.error}
        gone = GoneError(
            "the artifact is no longer in the store, or the API does not trust its signature",
            hint="compile it again, and see that API and workers have one FUSERY_SIGNING_KEY",
        )
        return {**_naming(key, "failed"), "error": gone.to_problem()}


def _naming(key: ArtifactKey, state: answers.JobState) -> ArtifactReport:
    return {"graph": key.graph, "target": key.target, "job": key.id, "state": state}


def _done(key: ArtifactKey, found: Data, result: Data | None = None) -> ArtifactReport:
    return cast(ArtifactReport, {**_naming(key, "done"), **found, **(result or {})})


def _state(artifacts: Sequence[ArtifactReport]) -> answers.BuildState:
    states = {artifact["state"] for artifact in artifacts}
    if not states <= set(ENDED):
        return "running"
    if "done" not in states:
        return "failed"
    return "done" if states == {"done"} else "partial"
