"""Keeps tags still while garbage collection deletes a batch.

A collector takes the lease before it logs the batch, and a move looks for it after it has read
the log. Whichever entry comes second has therefore seen what the other has done.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fusery_registry.stores import Store

FOLDER = "gc"
LEASE_S = 30.0  # after which the lease of a collector that was killed no longer counts


class SweepLease:
    def __init__(self, store: Store) -> None:
        self.store = store

    def held(self) -> bool:
        return any(time.time() - item.modified < LEASE_S for item in self.store.list(FOLDER))

    @contextmanager
    def holding(self) -> Iterator[float]:
        """Gives the time by which the holder must have stopped, with room for clocks to differ."""
        key, deadline = f"{FOLDER}/{secrets.token_hex(8)}", time.time() + LEASE_S / 2
        self.store.put(key, b"")
        try:
            yield deadline
        finally:
            self.store.delete(key)
