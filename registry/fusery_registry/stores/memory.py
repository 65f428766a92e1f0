"""A store that ends with its process, for the jobs of the no-server mode."""

import itertools
import threading
import time
from collections.abc import Iterator

from fusery_registry.stores.base import Listed, Store, Stored


class MemoryStore(Store):
    def __init__(self) -> None:
        self._values: dict[str, tuple[Stored, Listed]] = {}
        self._versions = itertools.count()
        self._lock = threading.RLock()

    def get(self, key: str) -> Stored | None:
        return self._values.get(key, (None, None))[0]

    def stat(self, key: str) -> Listed | None:
        return self._values.get(key, (None, None))[1]

    def put(self, key: str, data: bytes) -> None:
        with self._lock:
            stored = Stored(data, str(next(self._versions)))
            self._values[key] = stored, Listed(key, len(data), time.time())

    def create(self, key: str, data: bytes) -> bool:
        with self._lock:
            if absent := key not in self._values:
                self.put(key, data)
            return absent

    def swap(self, key: str, data: bytes, version: str) -> bool:
        with self._lock:
            current = self.get(key)
            if unchanged := current is not None and current.version == version:
                self.put(key, data)
            return unchanged

    def list(self, folder: str, after: str = "") -> Iterator[Listed]:
        with self._lock:
            keys = [key for key in self._values if key.startswith(f"{folder}/") and key > after]
            return iter([self._values[key][1] for key in sorted(keys)])

    def delete(self, key: str) -> None:
        with self._lock:
            self._values.pop(key, None)

    def locate(self, key: str) -> str:
        return f"memory:{key}"
