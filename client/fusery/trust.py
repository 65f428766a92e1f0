"""What a client believes of a service: whose signatures count, and how far its audit log went."""

import os
from collections.abc import Callable
from typing import Any

from fusery import signing
from fusery.cache import Notes
from fusery.errors import IntegrityError, UntrustedError
from fusery.protocol import Data

_FORGET = "if the service was set up anew or restored, run `fusery keys --forget`"


def pinned_keys() -> list[str] | None:
    text = os.environ.get("FUSERY_TRUSTED_KEYS", "").strip()
    return signing.parse_keys(text, "FUSERY_TRUSTED_KEYS") if text else None


class Trust:
    """The keys are FUSERY_TRUSTED_KEYS, or else those of the first use and their successors."""

    def __init__(self, ask_keys: Callable[[], Data], notes: Notes) -> None:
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
        try:
            return signing.verify(kind, signed, self.learn(self._ask_keys()), what)
        except UntrustedError as error:
            error.message, error.hint = f"{error.message}: the service's key has changed", _FORGET
            raise

    def learn(self, published: Data) -> list[str]:
        """Take note of the keys that the service gives, as far as they follow from ours."""
        known = self._notes.read("keys")
        first = {name: published[name] for name in ("generation", "keys", "retired")}
        current = signing.follow(known, published["history"]) if known else first
        if current != known:
            self._notes.write("keys", current)
        return list(current["keys"])

    def checkpoint(self) -> Data | None:
        """The `number` and `digest` of the latest audit entry that this client knows of."""
        return self._notes.read("checkpoint")

    def advance(self, seen: Data | None, answer: Data) -> None:
        """Check that the log still holds the checkpoint that we sent, and keep the new one."""
        if seen and answer["seen"] != seen["digest"]:
            fate = "is gone" if answer["seen"] is None else "has changed"
            raise IntegrityError(
                f"audit entry {seen['number']}, which this client has seen, {fate}", hint=_FORGET
            )
        if answer["checkpoint"] not in (None, seen):
            self._notes.write("checkpoint", answer["checkpoint"])


class LocalTrust(Trust):
    """With no server the signer is this process, so there is nobody to hold to a pinned key."""

    def verify(self, kind: str, signed: Any, what: str) -> Data:
        return signing.verify(kind, signed, self._ask_keys()["keys"], what)

    def learn(self, published: Data) -> list[str]:
        return list(published["keys"])
