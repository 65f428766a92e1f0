"""Where a build's parts come from, and the checks that come before any of its code is loaded."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from fusery.builds.request import Request
from fusery.documents import Data, canonical_json, digest
from fusery.errors import IntegrityError, NotFoundError, RevokedError, UnavailableError
from fusery.formats.artifact import Manifest
from fusery.options import Options
from fusery.service.answers import ArtifactReport
from fusery.service.calls import FindRevocations
from fusery.service.connection import Connection
from fusery.service.protocol import BRIEF_WAIT_S, DEFAULT_SCHEDULE

ATTEMPTS = 4  # at something that garbage collection may take from under us


@dataclass(frozen=True)
class Fetcher:
    connection: Connection
    schedule: Data | None  # the service's word on the digests of the request's schedule
    compile_again: Callable[[], None]  # builds are reproducible, so this brings back what has gone

    def blob(self, name: str) -> bytes:
        for _ in range(ATTEMPTS - 1):
            with suppress(NotFoundError):
                return self.connection.blob(name)
            self.compile_again()
        return self.connection.blob(name)

    def manifest(self, report: ArtifactReport, request: Request) -> Manifest:
        """That of a report's graph and target, if it is signed as the answer to the request."""
        signed = self.connection.trust.verify("artifact", report.get("signature"), "the manifest")
        graph, target = report["graph"], report["target"]
        # A service of another version may know more options than we do, or fewer.
        known = vars(Options())
        options = known | {
            name: signed["options"][name] for name in known.keys() & signed["options"]
        }
        asked = {
            "graph": graph,
            "target": target,
            "schedule": self._schedule_digest(graph, target, request),
            "place": request.place,
            "manifest": report["manifest"],
        }
        if not asked.items() <= signed.items() or options != vars(request.options):
            raise IntegrityError(
                "the service gave a manifest for another graph, target, schedule or options",
                hint="nothing was loaded; run `fusery verify`",
            )
        return Manifest.from_bytes(self.blob(signed["manifest"]))

    def refuse_revoked(self, manifests: list[str]) -> None:
        """If the service is away, what it last said of them stands."""
        try:
            entries = self.connection.ask(FindRevocations(manifests), BRIEF_WAIT_S)["revocations"]
            self.connection.trust.note_revocations(manifests, entries)
        except UnavailableError:
            entries = self.connection.trust.noted_revocations(manifests)
        for entry in entries:
            raise RevokedError.of(entry, hint="change the model, its options or its schedule")

    def _schedule_digest(self, graph: str, target: str, request: Request) -> str | None:
        if request.schedule is None:
            return DEFAULT_SCHEDULE
        signed = self.connection.trust.verify("schedule", self.schedule, "the schedule's digest")
        ours = signed["given"] == digest(canonical_json(request.schedule))
        return signed["digests"].get(f"{graph} {target}") if ours else None
