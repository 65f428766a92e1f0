"""The desk for releases, keys and the audit log, as one actor may use it.

The API puts it behind HTTP, and the no-server mode calls it directly.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusery.documents import Data
from fusery.errors import ArgumentError, NotFoundError
from fusery.formats.names import (
    NO_PROJECT,
    Reference,
    checked_project,
    checked_tag,
    model_of,
    project_of,
    weights_path,
)
from fusery.formats.release import Release
from fusery.service.cache import blob_path
from fusery_registry.access.actor import Actor
from fusery_registry.audit import Subject, View, named
from fusery_registry.registry import Registry
from fusery_registry.releases.tags import existing, revocations
from fusery_registry.service import comparing, history
from fusery_registry.stores.records import checked_id
from fusery_registry.upkeep.collecting import Collector
from fusery_registry.upkeep.verifying import Verifier

_LINK_S = 900  # how long a presigned URL lasts


class ReleaseDesk:
    """Implements `fusery.protocol.ReleaseService`."""

    def __init__(self, registry: Registry, actor: Actor) -> None:
        self.registry, self.actor = registry, actor
        self.audit, self.releases = registry.audit, registry.releases

    def keys(self) -> Data:
        return self.registry.keyring.current().published()

    def change_keys(self, request: Data) -> Data:
        self.actor.check(None)
        keyring, retired = self.registry.keyring, request.get("retire")
        keys = keyring.rotate() if retired is None else keyring.retire(retired)
        self.audit.record("keys", self.actor.name, {"keys": keys.trusted, "retired": keys.retired})
        return keys.published()

    def resolve(
        self, reference: str, query: Data | None = None, patience: float | None = None
    ) -> Data:
        wanted, view, query = Reference.of(reference), self.audit.view(), query or {}
        return self._answer(str(wanted), self._find(view, wanted, query.get("at")), view, query)

    def tags(self, prefix: str = "", after: str = "", limit: int = 50) -> Data:
        view = self.audit.view()
        names = view.tags(self.actor.project, after and checked_tag(after))
        latest = (view.latest(named("tag", name)) for name in names if name.startswith(prefix))
        found = list(itertools.islice((e for e in latest if e and e["release"]), limit + 1))
        return {"tags": found[:limit], "next": found[limit - 1]["tag"] if found[limit:] else None}

    def move_tag(self, tag: str, request: Data) -> Data:
        """To a new `release`, or to the one that `source` names."""
        tag = self._own(tag)
        if request.get("source") is None:
            release = Release.from_data(request.get("release"))
            if release.name != model_of(tag):
                raise ArgumentError(f"a release of {release.name} cannot be tagged {tag}")
            self.releases.check_origin(release)
        else:
            source = self._release(self._find(self.audit.view(), Reference.of(request["source"])))
            self.releases.copy_weights(source, project_of(tag))
            release = replace(source, name=model_of(tag))
        entry, view = self.registry.tags.move(tag, release, request, self.actor.name)
        return self._answer(tag, entry, view, request)

    def roll_back(self, request: Data) -> Data:
        tag = self._own(request["tag"])
        entry, view = self.registry.tags.roll_back(tag, request, self.actor.name)
        return self._answer(tag, entry, view, request)

    def delete_tag(self, tag: str, request: Data) -> Data:
        return self.registry.tags.delete(self._own(tag), request, self.actor.name)[0]

    def revoke(self, request: Data) -> Data:
        """Equal requests share a build whoever makes them, so this is no single project's act."""
        self.actor.check(None)
        build, undo = checked_id(request["build"], "build"), bool(request.get("undo"))
        manifests = history.manifests_of(self.registry, build)
        fields = {"build": build, "manifests": manifests, "reason": request.get("reason", "")}
        view = self.audit.append(
            "reinstate" if undo else "revoke", self.actor.name, lambda _: fields
        )
        return view.entry(view.end)

    def revocations(self, manifests: Sequence[str], patience: float | None = None) -> Data:
        names = [checked_id(name, "manifest") for name in manifests]
        return {"revocations": revocations(self.audit.view(), names)}

    def put_weights(
        self, project: str, digest: str, chunks: Iterable[bytes | memoryview], size: int
    ) -> None:
        self._key(digest, project)
        self.releases.put_weights(project, digest, chunks)

    def download(self, digest: str, start: int = 0, project: str | None = None) -> Iterator[bytes]:
        chunks = self.registry.store.stream(self._key(digest, project), start)
        if chunks is None:
            raise NotFoundError(
                f"the service has lost {digest}", hint="compile and tag the model again"
            )
        return chunks

    def link(self, digest: str, project: str | None = None) -> str | None:
        """A URL from which the store itself serves a download, if it can."""
        return self.registry.store.presign(self._key(digest, project), _LINK_S)

    def history(self, query: Data) -> Data:
        return history.page(self.registry, self.actor, query)

    def diff(self, first: str, second: str) -> Data:
        return comparing.diff(self._side(first), self._side(second))

    def why(self, build: str) -> Data:
        return comparing.why(self.registry, self.actor, build)

    def verify(self, request: Data) -> Data:
        self.actor.check(None)
        return Verifier(self.registry, self.actor.name, bool(request.get("repair"))).run(request)

    def collect(self, request: Data) -> Data:
        self.actor.check(None)
        collector = Collector(self.registry, request["grace_s"], request.get("keep"))
        return collector.run(self.actor.name, bool(request.get("dry_run")))

    def _own(self, tag: str) -> str:
        tag = checked_tag(tag)
        self.actor.check(project_of(tag))
        return tag

    def _key(self, digest: str, project: str | None) -> str:
        if project is None:
            return blob_path(checked_id(digest, "blob"))
        self.actor.check(project if project == NO_PROJECT else checked_project(project))
        return weights_path(project, checked_id(digest, "set of weights"))

    def _find(self, view: View, wanted: Reference, at: float | None = None) -> Data:
        """The entry that makes a reference mean a release."""
        if wanted.name:
            self.actor.check(project_of(wanted.name))
        before = None if at is None else view.number_at(at) + 1
        if wanted.digest is None:
            entry = view.latest(named("tag", str(wanted)), before)
            return existing(str(wanted) if at is None else f"{wanted} at that time", entry)

        def moves(kind: str) -> Iterator[Data]:
            for entry in view.select(Subject(kind, str(wanted.digest)), before=before):
                visible = "tag" in entry and self.actor.sees(entry["project"])
                if visible and wanted.name in (None, model_of(entry["tag"])):
                    yield entry

        if entry := next(moves("release"), None):
            return entry
        holders = {entry["release"]: entry for entry in moves("build")}
        if len(holders) > 1:
            raise ArgumentError(
                f"{len(holders)} releases hold build {wanted.digest[:12]}",
                hint=f"name one of those that `fusery history --build {wanted.digest}` lists",
            )
        if not holders:
            raise NotFoundError(
                f"there is no release {wanted}",
                hint="a build has neither names nor weights: use `fusery compile MODEL --tag NAME`",
            )
        return holders.popitem()[1]

    def _release(self, entry: Data) -> Release:
        return self.releases.get(entry["project"], entry["release"])

    def _answer(self, reference: str, entry: Data, view: View, request: Data) -> Data:
        release = self._release(entry)
        status = view.attest(request) | {
            "reference": reference,
            "at": request.get("at"),
            "release": release.digest,
            "number": entry["number"],
            "revocations": revocations(view, release.manifests),
        }
        return {
            "release": release.to_data(),
            "signature": view.keys.sign("release", release.statement()),
            "status": view.keys.sign("status", status),
            "entry": entry,
            "keys": view.keys.published(),
        }

    def _side(self, name: str) -> comparing.Side:
        """A build by its id, or else a release."""
        wanted = Reference.of(name)
        if wanted.name is None and self.registry.store.stat(f"builds/{wanted.digest}"):
            return comparing.Side.of_build(self.registry, str(wanted.digest))
        release = self._release(self._find(self.audit.view(), wanted))
        return comparing.Side.of_release(self.registry, release)
