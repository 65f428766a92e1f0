"""What a client believes of a service: its keys, how far its audit log went, what it revoked."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusery.documents import Data, reading
from fusery.errors import IntegrityError, UntrustedError
from fusery.trust import signing
from fusery.trust.notes import Notes

_FORGET = "if the service was set up anew or restored, run `fusery keys --forget`"


def pinned_keys() -> list[str] | None:
    text = os.environ.get("FUSERY_TRUSTED_KEYS", "").strip()
    return signing.parse_keys(text, "FUSERY_TRUSTED_KEYS") if text else None


@dataclass(frozen=True)
class Challenge:
    """Goes with a request. Only a fresh answer, from a log that has only grown, can meet it."""

    seen: Data | None  # the `number` and `digest` of the latest audit entry that we know of
    nonce: str

    def to_data(self) -> Data:
        return {"seen": _number(self.seen), "nonce": self.nonce}


class Trust:
    """The keys are FUSERY_TRUSTED_KEYS, or else those of the first use and their successors."""

    def __init__(self, ask_keys: Callable[[], Mapping[str, Any]], notes: Notes) -> None:
        self._ask_keys, self._notes = ask_keys, notes

    def verify(self, kind: str, signed: Any, what: str) -> Data:
        if pinned := pinned_keys():
            return signing.verify(kind, signed, pinned, what)
        known = self._notes.read("keys")
        if known:
            try:
                return signing.verify(kind, signed, known["keys"], what)
            except UntrustedError:
                pass  # they may have been rotated
        keys = self.learn(self._ask_keys())
        try:
            return signing.verify(kind, signed, keys, what)
        except UntrustedError as error:
            error.message, error.hint = f"{error.message}: the service's key has changed", _FORGET
            raise

    def learn(self, published: Mapping[str, Any]) -> list[str]:
        """Take note of the keys that the service gives, as far as they follow from ours."""
        known = self._notes.read("keys")
        with reading("the service's keys"):
            first = {name: published[name] for name in ("generation", "keys", "retired")}
            current = signing.follow(known, published["history"]) if known else first
        if current != known:
            self._notes.write("keys", current)
        return list(current["keys"])

    def challenge(self) -> Challenge:
        return Challenge(self._notes.read("checkpoint"), os.urandom(16).hex())

    def advance(self, challenge: Challenge, status: Data) -> None:
        """Check that a signed status meets the challenge, and keep its checkpoint."""
        if status["nonce"] != challenge.nonce:
            raise IntegrityError(
                "the service's answer was made for an earlier request",
                hint="see that no proxy on the way caches answers",
            )
        seen, end = challenge.seen, _number(status["checkpoint"])
        if seen and (status["seen"] != seen["digest"] or end < seen["number"]):
            fate = "has changed" if status["seen"] and end >= seen["number"] else "is gone"
            raise IntegrityError(
                f"audit entry {seen['number']}, which this client has seen, {fate}", hint=_FORGET
            )
        if end > _number(self._notes.read("checkpoint")):  # another process may be ahead of us
            self._notes.write("checkpoint", status["checkpoint"])

    def note_revocations(self, manifests: Iterable[str], entries: Sequence[Data]) -> None:
        """Keep what the service has said of some manifests, for when it cannot be asked."""
        for name in manifests:
            if entry := next((each for each in entries if name in each["manifests"]), None):
                self._notes.write(f"revoked {name}", entry)
            else:
                self._notes.remove(f"revoked {name}")

    def noted_revocations(self, manifests: Iterable[str]) -> list[Data]:
        return [entry for name in manifests if (entry := self._notes.read(f"revoked {name}"))]


class LocalTrust(Trust):
    """With no server the signer is this process, so there is nobody to hold to a pinned key."""

    def verify(self, kind: str, signed: Any, what: str) -> Data:
        return signing.verify(kind, signed, self._ask_keys()["keys"], what)

    def learn(self, published: Mapping[str, Any]) -> list[str]:
        return list(published["keys"])


def _number(checkpoint: Data | None) -> int:
    return int(checkpoint["number"]) if checkpoint else 0
