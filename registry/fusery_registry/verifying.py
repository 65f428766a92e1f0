"""Checking a whole store: the audit log and its index, the tags, every blob and every record."""

import hashlib
import time
from collections.abc import Callable

from fusery.errors import FuseryError, IntegrityError, UnavailableError
from fusery.graph import Graph
from fusery.protocol import Data
from fusery_registry import keyring, records
from fusery_registry.audit import index, named
from fusery_registry.audit.view import CHECKPOINT, ENTRIES, entry_key, unseal
from fusery_registry.builds import ArtifactKey
from fusery_registry.registry import Registry

_PAGE_S = 5.0


class Verifier:
    """Works for a few seconds at a time, and can run beside builds and garbage collection."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.store, self.view = registry, registry.store, registry.audit.view()
        self._checks: dict[str, Callable[[str], object]] = {  # by folder, in the order of keys
            "aliases": lambda key: self._record(key, "alias"),
            "artifacts": self._artifact,
            ENTRIES: self._entry,
            "blobs": self._content,
            "builds": lambda key: self._record(key, "build"),
            "graphs": self._graph,
            index.FOLDER: self._marker,
            index.TAGS: self._tag,
            "kernels": self._kernel,
            "releases": self._content,
            "weights": self._content,
        }

    def run(self, after: str | None, seen: int) -> Data:
        """Check from the key `after` on. If `next` is not None, call again with that."""
        problems: list[Data] = []
        checked = dict.fromkeys(self._checks, 0)
        if not after:
            self._try(self._checkpoint, CHECKPOINT, problems)
            self._try(lambda key: self._record(key, "key_history"), keyring.HISTORY, problems)
        status = {"checkpoint": self.view.checkpoint(), "seen": self.view.digest_at(seen)}
        report = {"checked": checked, "problems": problems, "next": None}
        report["status"] = self.view.keys.sign("log", status)
        deadline = time.monotonic() + _PAGE_S
        for folder, check in self._checks.items():
            for item in self.store.list(folder, after or ""):
                self._try(check, item.key, problems)
                checked[folder] += 1
                if time.monotonic() > deadline:
                    return report | {"next": item.key}
        return report

    def _try(self, check: Callable[[str], object], key: str, problems: list[Data]) -> None:
        try:
            check(key)
        except UnavailableError:
            raise
        except FuseryError as error:
            if key == CHECKPOINT or self.store.stat(key):  # else it was collected meanwhile
                problems.append({"key": key, "problem": error.message})

    def _checkpoint(self, key: str) -> None:
        stored = self.store.get(key)
        if stored is None:
            # A crash can come between the first entries and the first checkpoint, but no later.
            if self.view.end > 1 and self._indexed(self.view.entry(1)):
                raise IntegrityError("the audit log's checkpoint is missing")
            return
        head = unseal(self.view.keys, "checkpoint", stored.data, "the audit log's checkpoint")
        if (found := self.view.digest_at(head["number"])) != head["digest"]:
            fate = "has changed" if found else "is missing: the log was cut off"
            raise IntegrityError(f"audit entry {head['number']}, of the checkpoint, {fate}")

    def _entry(self, key: str) -> None:
        number = _number(key.split("/")[-2:])
        entry = self.view.entry(number)
        if (previous := self.view.digest_at(number - 1)) != entry["previous"]:
            fate = "has changed" if previous else "is missing"
            raise IntegrityError(f"the chain is broken: audit entry {number - 1} {fate}")
        if number <= self.view.indexed and not self._indexed(entry):
            raise IntegrityError(
                f"the index lacks audit entry {number}; delete {CHECKPOINT} to have it made again"
            )

    def _indexed(self, entry: Data) -> bool:
        return all(map(self.store.stat, index.keys(entry)))

    def _marker(self, key: str) -> None:
        number = index.LAST_NUMBER - _number(key.split("/")[-2:])
        if number > self.view.end and self.store.stat(entry_key(number)) is None:
            raise IntegrityError(f"audit entry {number} is missing: the log was cut off")

    def _tag(self, key: str) -> None:
        entry = self.view.latest(named("tag", index.tag_of(key)))
        if entry and entry["release"]:
            releases = self.registry.releases
            releases.check_whole(releases.get(entry["project"], entry["release"]))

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

    def _record(self, key: str, kind: str) -> Data:
        record = records.read(self.store, key, kind)
        if record is None:
            raise IntegrityError("the record does not match its checksum")
        return record

    def _kernel(self, key: str) -> None:
        self._present([self._record(key, "kernel")["blob"]])

    def _artifact(self, key: str) -> None:
        record = self._record(key, "artifact")
        artifact = ArtifactKey(**record["key"])
        signed = self.view.keys.verify_past("artifact", record.get("signature"), "its manifest")
        if artifact.path != key or signed != artifact.statement(record["manifest"]):
            raise IntegrityError("its manifest was made for another request")
        self._present([record["manifest"], *record["blobs"]])

    def _present(self, blobs: list[str]) -> None:
        for blob in blobs:
            if not self.registry.blobs.has(blob):
                raise IntegrityError(f"its blob {blob} is missing")


def _number(parts: list[str]) -> int:
    digits = "".join(parts)
    if not (digits.isascii() and digits.isdigit() and len(digits) == 12):
        raise IntegrityError("the audit log has no such key")
    return int(digits)
