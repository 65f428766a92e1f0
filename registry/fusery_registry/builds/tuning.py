"""What the tuner has learnt: a record for each kernel or model, target and processor."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusery.documents import Data
from fusery_registry.stores import Store, records
from fusery_registry.stores.records import digest_of

BUILT_IN, WHOLE_MODEL = "built-in", "whole model"
GENERATION = "tuning/generation"


@dataclass(frozen=True)
class TuningKey:
    kernel: str  # its hash, or for a WHOLE_MODEL the graph's
    target: str
    script: str  # the digest of a user's, BUILT_IN or WHOLE_MODEL
    options: Data
    processor: str

    @property
    def folder(self) -> str:
        options = {name: value for name, value in self.options.items() if name != "check"}
        return f"tuning/{self.kernel}/{self.target}/{digest_of(self.script, options)}"

    @property
    def path(self) -> str:
        return f"{self.folder}/{digest_of(self.processor)}"


class Tuning:
    """A record holds `trials`, which last as long as their toolchain, and the confirmed `best`."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def read(self, key: TuningKey, toolchain: str) -> Data:
        return _current(records.read(self.store, key.path, "tuning"), toolchain)

    def add_trials(self, key: TuningKey, toolchain: str, trials: Sequence[Data]) -> None:
        def add(record: Data) -> Data:
            merged = {trial["digest"]: trial for trial in (*record["trials"], *trials)}
            return record | {"trials": list(merged.values())}

        self._update(key, toolchain, add)

    def set_best(self, key: TuningKey, toolchain: str, best: Data | None) -> None:
        """None says that nothing beats the default."""
        self._update(key, toolchain, lambda record: record | {"best": best, "settled": time.time()})
        self.store.put(GENERATION, secrets.token_hex(16).encode())

    def best(self, key: TuningKey) -> Data | None:
        """For this processor, or if it was never tuned for, for the one that was tuned last."""
        items = self.store.list(key.folder)
        found = [records.read(self.store, item.key, "tuning") for item in items]
        settled = [record for record in found if record and "settled" in record]
        settled.sort(key=lambda record: (record["processor"] == key.processor, record["settled"]))
        return settled[-1]["best"] if settled else None

    def generation(self) -> str:
        """Changes whenever any `best` may have."""
        stored = self.store.get(GENERATION)
        return stored.data.decode(errors="replace") if stored else ""

    def _update(self, key: TuningKey, toolchain: str, change: Callable[[Data], Data]) -> None:
        while True:
            stored = self.store.get(key.path)
            record = change(_current(records.decode("tuning", stored), toolchain))
            data = records.encode("tuning", record | {"processor": key.processor})
            if self.store.replace(key.path, data, stored):
                return


def _current(record: Data | None, toolchain: str) -> Data:
    if record and record["toolchain"] == toolchain:
        return record
    return {"best": None, **(record or {}), "toolchain": toolchain, "trials": []}
