"""Releases, their tags and weights, revocations, and the keys that sign them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fusery.documents import Data
from fusery.errors import ArgumentError, IntegrityError, NotFoundError, UnavailableError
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
from fusery.service import answers, calls
from fusery.service.cache import blob_path
from fusery_registry.audit import Snapshot, Subject, named
from fusery_registry.audit.subjects import MOVES
from fusery_registry.releases.catalog import release_path
from fusery_registry.releases.tags import existing, page, revocations
from fusery_registry.service import history
from fusery_registry.service.state import GroupService
from fusery_registry.stores.records import checked_id

_LINK_S = 900  # how long a presigned URL lasts


class ReleaseService(GroupService):
    def get_release(self, call: calls.GetRelease) -> answers.ReleaseReport:
        wanted, snapshot = Reference.of(call.reference), self.audit.snapshot()
        entry = self._find(snapshot, wanted, call.at)
        return self._answer(str(wanted), entry, snapshot, call, call.at)

    def list_tags(self, call: calls.ListTags) -> answers.TagPage:
        snapshot = self.audit.snapshot()
        names = snapshot.tags(self.actor.project, call.after and checked_tag(call.after))
        return page(snapshot, (name for name in names if name.startswith(call.prefix)), call.limit)

    def move_tag(self, call: calls.MoveTag) -> answers.ReleaseReport:
        tag = self._own(call.tag)
        try:
            release = self._to_be_tagged(tag, call)
            entry, snapshot = self.registry.tags.move(tag, release, call, self.actor.name)
        except NotFoundError as error:
            if "weights" not in error.details:  # the client compiles again, and must not get a hit
                self._doubt(call.release)
            raise
        self.memory.recall(release_path(release.project, release.digest), lambda: release)
        return self._moved(entry, snapshot, call)

    def delete_tag(self, call: calls.DeleteTag) -> answers.EntryData:
        return self.registry.tags.delete(self._own(call.tag), call, self.actor.name)[0]

    def roll_back(self, call: calls.RollBack) -> answers.ReleaseReport:
        tag = self._own(call.tag)
        entry, snapshot = self.registry.tags.roll_back(tag, call, self.actor.name)
        return self._moved(entry, snapshot, call)

    def put_weights(self, call: calls.PutWeights) -> None:
        self._key(call)
        self.releases.put_weights(call.project, call.digest, call.chunks)

    def get_weights(self, call: calls.GetWeights) -> Iterator[bytes]:
        chunks = self.registry.store.stream(self._key(call), call.start)
        if chunks is None:
            raise NotFoundError(
                f"the service has lost {call.digest}", hint="compile and tag the model again"
            )
        return chunks

    def revoke(self, call: calls.Revoke) -> answers.EntryData:
        """Equal requests share a build whoever makes them, so this is no single project's act."""
        self.actor.check(None)
        manifests = history.manifests_of(self.registry, checked_id(call.build, "build"))
        fields = {"build": call.build, "manifests": manifests, "reason": call.reason}
        action = "reinstate" if call.undo else "revoke"
        wanted = fields | {"action": action, "who": self.actor.name}

        def latest(snapshot: Snapshot) -> Data:
            number = next(snapshot.numbers(*(Subject("revocation", m) for m in manifests)), 0)
            return snapshot.entry(number) if number and number not in snapshot.damaged else {}

        def unless_repeated(snapshot: Snapshot) -> Data | None:
            return None if wanted.items() <= latest(snapshot).items() else fields

        return latest(self.audit.append(action, self.actor.name, unless_repeated))

    def find_revocations(self, call: calls.FindRevocations) -> answers.Revocations:
        names = [checked_id(name, "manifest") for name in call.manifests]
        return {"revocations": revocations(self.audit.snapshot(), names)}

    def get_keys(self, call: calls.GetKeys) -> answers.KeysReport:
        return self.registry.keyring.current().published()

    def change_keys(self, call: calls.ChangeKeys) -> answers.KeysReport:
        self.actor.check(None)
        keyring = self.registry.keyring
        request = {"request_id": call.request_id} if call.request_id else {}
        changes = self.audit.snapshot().select(named("action", "keys")) if request else ()
        if any(request.items() <= entry.items() for entry in changes):
            return keyring.load().published()
        keys = keyring.rotate() if call.retire is None else keyring.retire(call.retire)
        fields = {"keys": keys.trusted, "retired": keys.retired, **request}
        self.audit.record("keys", self.actor.name, fields)
        self.memory.forget()
        return keys.published()

    def named(self, wanted: Reference) -> Release:
        return self._release(self._find(self.audit.snapshot(), wanted))

    def link(self, call: calls.GetBlob | calls.GetWeights) -> str | None:
        return self.registry.store.presign(self._key(call), _LINK_S)

    def _to_be_tagged(self, tag: str, call: calls.MoveTag) -> Release:
        if call.source is not None:
            source = self.named(Reference.of(call.source))
            self.releases.copy_weights(source, project_of(tag))
            return replace(source, name=model_of(tag))
        release = Release.from_data(call.release)
        if release.name != model_of(tag):
            raise ArgumentError(f"a release of {release.name} cannot be tagged {tag}")
        self.releases.check_origin(release)
        return release

    def _doubt(self, given: Data | None) -> None:
        """Forget the hits of a release of which something is missing."""
        if given is not None:
            release = Release.from_data(given)
            keys = [f"artifacts/{variant.graph}/" for variant in release.variants]
            keys += [f"builds/{build}" for build in release.builds]
            self.memory.forget(lambda key, _: key.startswith(tuple(keys)))

    def _moved(
        self, entry: Data, snapshot: Snapshot, call: calls.MoveTag | calls.RollBack
    ) -> answers.ReleaseReport:
        answer = self._answer(entry["tag"], entry, snapshot, call)
        if entry["was"] and entry["request_id"] == call.request_id:  # or it was there already
            with suppress(NotFoundError, IntegrityError, UnavailableError):  # the move is made
                before = self.release_of(entry["project"], entry["was"])
                answer["lacks"] = _lacks(self._release(entry), before)
        return answer

    def _own(self, tag: str) -> str:
        tag = checked_tag(tag)
        self.actor.check(project_of(tag))
        return tag

    def _key(self, call: calls.GetBlob | calls.GetWeights | calls.PutWeights) -> str:
        if isinstance(call, calls.GetBlob):
            return blob_path(checked_id(call.digest, "blob"))
        self.actor.check(
            NO_PROJECT if call.project == NO_PROJECT else checked_project(call.project)
        )
        return weights_path(call.project, checked_id(call.digest, "set of weights"))

    def _find(self, snapshot: Snapshot, wanted: Reference, at: float | None = None) -> Data:
        """The entry that makes a reference mean a release."""
        if wanted.name:
            self.actor.check(project_of(wanted.name))
        before = None if at is None else snapshot.number_at(at) + 1
        if wanted.digest is None:
            entry = snapshot.latest(named("tag", str(wanted)), before)
            return existing(str(wanted) if at is None else f"{wanted} at that time", entry)

        def moves(kind: str) -> Iterator[Data]:
            subject, project = Subject(kind, str(wanted.digest)), self.actor.project
            for entry in snapshot.select(subject, before=before, actions=MOVES, owner=project):
                if wanted.name in (None, model_of(entry["tag"])):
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
        return self.release_of(entry["project"], entry["release"])

    def _answer(
        self,
        reference: str,
        entry: Data,
        snapshot: Snapshot,
        call: calls.Challenged,
        at: float | None = None,
    ) -> answers.ReleaseReport:
        release = self._release(entry)
        status = snapshot.attest(call) | {
            "reference": reference,
            "at": at,
            "release": release.digest,
            "number": entry["number"],
            "revocations": revocations(snapshot, release.manifests),
        }
        return {
            "release": release.to_data(),
            "signature": snapshot.keys.sign("release", release.statement()),
            "status": snapshot.keys.sign("status", status),
            "entry": entry,
            "keys": snapshot.keys.published(),
        }


def _lacks(release: Release, before: Release) -> list[str]:
    """What those who load a tag may rely on, and no longer get."""

    def offers(each: Release) -> list[str]:
        ports = (port for variant in each.variants for port in variant.binding.inputs)
        inputs = dict.fromkeys(f"the input '{port.name}'" for port in ports if not port.weight)
        return [*(f"the target {target}" for target in each.targets), *inputs]

    kept = offers(release)
    return [offer for offer in offers(before) if offer not in kept]
