"""Checking a whole store: the audit log and its index, the tags, every blob and every record."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fusery.documents import Data
from fusery.errors import FuseryError, IntegrityError, NotFoundError, UnavailableError, VersionError
from fusery.graph import Graph
from fusery.service.answers import VerifyReport
from fusery.service.calls import Verify
from fusery_registry.audit import index, named
from fusery_registry.audit.snapshot import CHECKPOINT, ENTRIES, entry_key
from fusery_registry.builds import tuning
from fusery_registry.builds.catalog import ArtifactKey, KernelKey
from fusery_registry.registry import Registry
from fusery_registry.stores import Listed, records

SET_ASIDE = "damaged"  # the folder to which a repair moves things

_PAGE_S = 5.0
# Anything else comes back when it is compiled or published again, but only if it is absent.
_IRREPLACEABLE = ("audit/", "index/", "tokens/")
# Each entry has a few keys under these, where it may have hundreds under its kernels.
_CROSS_CHECKED = tuple(f"{index.FOLDER}/{kind}/" for kind in ("artifact", "revocation", "tag"))


class Verifier:
    """Works for a few seconds at a time, and can run beside builds and garbage collection.

    With `repair` it mends the index and sets aside what is damaged. It never changes an entry.
    """

    def __init__(self, registry: Registry, who: str, repair: bool) -> None:
        self.registry, self.store = registry, registry.store
        self.snapshot = registry.audit.snapshot()
        self._who, self._repair = who, repair
        self._problems: list[Data] = []
        self._repaired: list[Data] = []
        self._checks: dict[str, Callable[[str], object]] = {  # by folder, in the order of keys
            "aliases": partial(self._record, "alias"),
            "artifacts": self._artifact,
            ENTRIES: self._entry,
            "blobs": self._content,
            "builds": self._build,
            "events": partial(self._record, "event"),
            "graphs": self._graph,
            index.FOLDER: self._marker,
            index.TAGS: self._tag,
            "jobs": partial(self._record, "job"),
            "kernels": self._kernel,
            "releases": self._release,
            "tokens": partial(self._record, "token"),
            "tuning": lambda key: key == tuning.GENERATION or self._record("tuning", key),
            "weights": self._content,
        }

    def run(self, call: Verify) -> VerifyReport:
        """Check from the key `after` on. If `next` is not None, call again with that."""
        after, checked = call.after or "", dict.fromkeys(self._checks, 0)
        report: VerifyReport = {
            "checked": checked,
            "problems": self._problems,
            "repaired": self._repaired,
            "status": self.snapshot.keys.sign("log", self.snapshot.attest(call)),
            "next": None,
        }
        if not after:
            self._try(self._checkpoint, CHECKPOINT)
        deadline = time.monotonic() + _PAGE_S
        for folder, check in self._checks.items():
            for item in self.store.list(folder, after):
                self._try(check, item.key)
                checked[folder] += 1
                if time.monotonic() > deadline:
                    return report | {"next": item.key}
        return report

    def _try(self, check: Callable[[str], object], key: str) -> None:
        try:
            check(key)
        except UnavailableError:
            raise
        except FuseryError as error:
            listed = self.store.stat(key)
            if listed is None and key != CHECKPOINT:
                return  # it was collected meanwhile
            kept = key.startswith(_IRREPLACEABLE) or isinstance(error, VersionError)
            if self._repair and listed and not kept:
                self._set_aside(listed, error.message)
            else:
                self._problems.append({"key": key, "problem": error.message})

    def _set_aside(self, item: Listed, problem: str) -> None:
        self.store.put_stream(f"{SET_ASIDE}/{item.key}", self.store.stream(item.key) or ())
        fields = {"keys": [item.key], "bytes": item.size, "reason": problem}
        self.registry.audit.record("delete", self._who, fields)
        self.store.delete(item.key)
        self._repaired.append({"key": item.key, "problem": problem})

    def _mend(self, key: str, problem: str, mend: Callable[[], None]) -> None:
        if not self._repair:
            raise IntegrityError(problem)
        mend()
        self._repaired.append({"key": key, "problem": problem})

    def _checkpoint(self, key: str) -> None:
        stored, write_again = self.store.get(key), self.registry.audit.bring_index_up_to_date
        if stored is None:
            # A crash can come between the first entries and the first checkpoint, but no later.
            if self.snapshot.end > 1 and self._indexed(self.snapshot.entry(1)):
                self._mend(key, "the audit log's checkpoint is missing", write_again)
            return
        try:
            head = self.snapshot.unseal("checkpoint", stored.data, "the audit log's checkpoint")
        except IntegrityError as error:
            return self._mend(key, error.message, write_again)
        if (found := self.snapshot.digest_at(head["number"])) != head["digest"]:
            fate = "has changed" if found else "is missing: the log was cut off"
            raise IntegrityError(f"audit entry {head['number']}, of the checkpoint, {fate}")

    def _entry(self, key: str) -> None:
        number = _number(key.split("/")[-2:])
        entry = self.snapshot.entry(number)
        if (previous := self.snapshot.digest_at(number - 1)) != entry["previous"]:
            fate = "has changed" if previous else "is missing"
            raise IntegrityError(f"the chain is broken: audit entry {number - 1} {fate}")
        if number <= self.snapshot.indexed and not self._indexed(entry):
            mark = partial(self.store.mark, index.keys(entry))
            self._mend(key, f"the index lacks audit entry {number}", mark)

    def _indexed(self, entry: Data) -> bool:
        return all(map(self.store.stat, index.keys(entry)))

    def _marker(self, key: str) -> None:
        number = index.LAST_NUMBER - _number(key.split("/")[-2:])
        if number > self.snapshot.end and self.store.stat(entry_key(number)) is None:
            raise IntegrityError(f"audit entry {number} is missing: the log was cut off")
        if key.startswith(_CROSS_CHECKED):
            with suppress(IntegrityError):  # which the check of the entry reports
                if key not in index.keys(self.snapshot.entry(number)):
                    problem = f"audit entry {number} has taken the place of one that was cut off"
                    self._problems.append({"key": key, "problem": problem})

    def _tag(self, key: str) -> None:
        entry = self.snapshot.latest(named("tag", index.tag_of(key)))
        if entry and entry["release"]:
            self.registry.releases.get(entry["project"], entry["release"])

    def _release(self, key: str) -> None:
        """Past ones too, since a rollback needs them."""
        self._content(key)
        release = self.registry.releases.get(*key.split("/")[-2:])
        try:
            self.registry.releases.check_whole(release)
        except NotFoundError as error:  # no reason to set it aside: what it lacks may come back
            if self.store.stat(key):
                self._problems.append({"key": key, "problem": error.message})

    def _content(self, key: str) -> None:
        total = hashlib.sha256()
        for chunk in self.store.stream(key) or ():
            total.update(chunk)
        if total.hexdigest() != key.rpartition("/")[2]:
            raise IntegrityError("its bytes do not match its digest")

    def _graph(self, key: str) -> None:
        stored = self.store.get(key)
        if stored and f"graphs/{Graph.from_json(stored.data).hash}" != key:
            raise IntegrityError("the graph does not match its hash")

    def _record(self, kind: str, key: str) -> Data:
        record = records.read(self.store, key, kind)
        if record is None:
            raise IntegrityError("the record does not match its checksum")
        return record

    def _kernel(self, key: str) -> None:
        record = self._record("kernel", key)
        kernel = KernelKey(**record["key"])
        signed = self._signed("kernel", record, "its code")
        if kernel.path != key or signed != kernel.statement(record["blob"]):
            raise IntegrityError("its code was made for another kernel")
        self._present([record["blob"]])

    def _build(self, key: str) -> None:
        self._record("build", key)
        try:
            self.registry.builds.build(key.removeprefix("builds/"))
        except NotFoundError:
            raise IntegrityError("it is the record of another build") from None

    def _artifact(self, key: str) -> None:
        record = self._record("artifact", key)
        artifact = ArtifactKey(**record["key"])
        signed = self._signed("artifact", record, "its manifest")
        if artifact.path != key or signed != artifact.statement(record["manifest"]):
            raise IntegrityError("its manifest was made for another request")
        self._present([record["manifest"], *record["blobs"]])

    def _signed(self, kind: str, record: Data, what: str) -> Data:
        return self.snapshot.keys.verify_past(kind, record.get("signature"), what)

    def _present(self, blobs: list[str]) -> None:
        for blob in blobs:
            if not self.registry.blobs.has(blob):
                raise IntegrityError(f"its blob {blob} is missing")


def _number(parts: list[str]) -> int:
    digits = "".join(parts)
    if not (digits.isascii() and digits.isdigit() and len(digits) == 12):
        raise IntegrityError("the audit log has no such key")
    return int(digits)
