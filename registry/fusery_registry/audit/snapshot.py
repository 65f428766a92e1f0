"""The log as it stood at one moment. Reading it writes nothing, so it works on a full disk."""

import bisect
import heapq
import itertools
from collections.abc import Iterator
from contextlib import suppress

from fusery.documents import Data, canonical_json, digest, parse_json
from fusery.errors import FormatError, IntegrityError, VersionError
from fusery.service.calls import Challenged
from fusery_registry.audit import index
from fusery_registry.audit.index import Subject
from fusery_registry.keyring import Keyring, Keys
from fusery_registry.stores import Store

ENTRIES, CHECKPOINT = "audit/entries", "audit/checkpoint"
_RESTORE = "run `fusery verify`, and restore what it lists from a backup"


def entry_key(number: int) -> str:
    digits = f"{number:012}"
    return f"{ENTRIES}/{digits[:-3]}/{digits[-3:]}"


def _unseal(keys: Keys, kind: str, data: bytes, what: str) -> Data:
    try:
        signed = parse_json(data, what)
        fields = keys.verify_past(kind, signed, what)
        ours = {
            k: v for k, v in signed["signatures"].items() if k in (*keys.trusted, *keys.retired)
        }
        if canonical_json({"signatures": ours, "statement": signed["statement"]}) == data:
            return fields
    except VersionError:
        raise
    except IntegrityError as error:
        raise IntegrityError(error.message, hint=_RESTORE) from None
    except FormatError:
        pass
    raise IntegrityError(f"{what} is damaged", hint=_RESTORE)


class Snapshot:
    """Entries count from 1. Those up to the stored checkpoint are indexed, and few come after."""

    def __init__(self, store: Store, keyring: Keyring) -> None:
        self.store, self.keys, self._keyring = store, keyring.current(), keyring
        head: Data = {"number": 0, "digest": None, "time": 0}
        if stored := store.get(CHECKPOINT):
            with suppress(IntegrityError):  # it follows from the entries, and is made again
                head = self.unseal("checkpoint", stored.data, "the audit log's checkpoint")
        self.indexed: int = head["number"]
        self.end: int = head["number"]
        self.digest: str | None = head["digest"]  # of the last entry
        self.time: float = head["time"]
        self.tail: list[Data] = []
        self.catch_up()

    def catch_up(self) -> None:
        while stored := self.store.get(entry_key(self.end + 1)):
            self.extend(stored.data)

    def extend(self, data: bytes) -> None:
        """Take in the next entry. A damaged one stays in the chain, for `verify` to find."""
        self.end, self.digest = self.end + 1, digest(data)
        with suppress(IntegrityError):
            self.tail.append(self._open(self.end, data))
            self.time = self.tail[-1]["time"]

    def checkpoint(self) -> Data | None:
        return {"number": self.end, "digest": self.digest} if self.end else None

    def attest(self, call: Challenged) -> Data:
        """What a signed answer says of the log, to a client that sent `seen` and a `nonce`."""
        return {
            "checkpoint": self.checkpoint(),
            "seen": self.digest_at(call.seen),
            "nonce": call.nonce,
        }

    def digest_at(self, number: int) -> str | None:
        stored = self.store.get(entry_key(number)) if number else None
        return digest(stored.data) if stored else None

    def entry(self, number: int) -> Data:
        stored = self.store.get(entry_key(number))
        if stored is None:
            raise IntegrityError(f"audit entry {number} is missing", hint=_RESTORE)
        return self._open(number, stored.data)

    def number_at(self, time: float) -> int:
        """That of the last entry made by then. Times never go back along the log."""
        return bisect.bisect(range(1, self.end + 1), time, key=lambda n: self.entry(n)["time"])

    def select(self, *subjects: Subject, before: int | None = None) -> Iterator[Data]:
        """The entries about any of the subjects, or with none all entries, newest first."""
        before = self.end + 1 if before is None else min(before, self.end + 1)
        if not subjects:
            yield from map(self.entry, range(before - 1, 0, -1))
            return
        recent = {entry["number"]: entry for entry in self.tail if entry["number"] < before}
        # The index is read past the checkpoint too, so that a damaged entry there is not skipped.
        listings = [each.numbers(self.store, before) for each in subjects]
        for number, _ in itertools.groupby(heapq.merge(reversed(recent), *listings, reverse=True)):
            entry = recent.get(number) or self.entry(number)
            if any(subject.concerns(entry) for subject in subjects):
                yield entry

    def latest(self, subject: Subject, before: int | None = None) -> Data | None:
        return next(self.select(subject, before=before), None)

    def tags(self, project: str | None = None, after: str = "") -> Iterator[str]:
        """Every tag that there ever was, by project and then by name."""
        folder = f"{index.TAGS}/{project}" if project else index.TAGS
        start = index.tag_key(after) if after else ""
        recent = sorted(index.tag_key(entry["tag"]) for entry in self.tail if "tag" in entry)
        listed = (item.key for item in self.store.list(folder, start))
        for key, _ in itertools.groupby(heapq.merge(recent, listed)):
            if key > start and key.startswith(f"{folder}/"):
                yield index.tag_of(key)

    def unseal(self, kind: str, data: bytes, what: str) -> Data:
        """The fields of a signed document, of which not one byte has changed."""
        with suppress(IntegrityError):
            return _unseal(self.keys, kind, data, what)
        self.keys = self._keyring.load()  # another process may just have added a key
        return _unseal(self.keys, kind, data, what)

    def _open(self, number: int, data: bytes) -> Data:
        entry = self.unseal("audit", data, f"audit entry {number}")
        if entry["number"] != number:
            raise IntegrityError(f"audit entry {number} is a copy of another", hint=_RESTORE)
        return entry | {"digest": digest(data)}
