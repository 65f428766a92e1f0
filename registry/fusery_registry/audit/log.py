"""Appending to the log. Creating the next entry's key is the one atomic step of any change."""

import logging
import random
import threading
import time
from collections.abc import Callable

from fusery.documents import Data, canonical_json
from fusery.errors import UnavailableError
from fusery_registry.audit import index
from fusery_registry.audit.snapshot import CHECKPOINT, Snapshot, entry_key
from fusery_registry.keyring import Keyring
from fusery_registry.stores import Store

_LONGEST_PAUSE_S = 0.05

log = logging.getLogger("fusery.audit")


class Audit:
    def __init__(self, store: Store, keyring: Keyring) -> None:
        self.store, self.keyring = store, keyring
        self._appending = threading.Lock()  # threads that raced would only repeat their work

    def snapshot(self) -> Snapshot:
        return Snapshot(self.store, self.keyring)

    def record(self, action: str, who: str | None, fields: Data) -> None:
        self.append(action, who, lambda _: fields)

    def bring_index_up_to_date(self) -> None:
        self._index(self.snapshot())

    def append(
        self, action: str, who: str | None, decide: Callable[[Snapshot], Data | None]
    ) -> Snapshot:
        """Add the fields that `decide` gives, if any, and return the log as it then stands.

        Nothing comes between the snapshot that `decide` is shown and its entry: if another entry
        does, it is asked again.
        """
        with self._appending:
            snapshot, pause = self.snapshot(), 0.001
            while (fields := decide(snapshot)) is not None and not self._add(
                snapshot, action, who, fields
            ):
                time.sleep(random.uniform(0, pause))
                pause = min(2 * pause, _LONGEST_PAUSE_S)
                snapshot.catch_up()
            try:
                self._index(snapshot)
            except UnavailableError as error:
                log.warning("indexing is left to the next change: %s", error.message)
        return snapshot

    def _add(self, snapshot: Snapshot, action: str, who: str | None, fields: Data) -> bool:
        entry = fields | {
            "number": snapshot.end + 1,
            "previous": snapshot.digest,
            "time": max(round(time.time(), 6), snapshot.time),
            "who": who or "anonymous",
            "action": action,
        }
        key, data = entry_key(snapshot.end + 1), canonical_json(snapshot.keys.sign("audit", entry))
        if not self.store.create(key, data):
            # A write that had to be sent twice finds the key taken by itself.
            stored = self.store.get(key)
            if stored is None or stored.data != data:
                return False
        snapshot.extend(data)
        return True

    def _index(self, snapshot: Snapshot) -> None:
        """Index what follows the stored checkpoint, and move that to the end."""
        if snapshot.end > snapshot.indexed:
            self.store.mark([key for entry in snapshot.tail for key in index.keys(entry)])
            head = {"number": snapshot.end, "digest": snapshot.digest, "time": snapshot.time}
            self.store.put(CHECKPOINT, canonical_json(snapshot.keys.sign("checkpoint", head)))
