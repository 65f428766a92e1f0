"""A short memory, so that a request that keeps coming need not reach the store."""

import time
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, seconds: float, capacity: int = 20_000) -> None:
        self.seconds, self.capacity = seconds, capacity
        self._values: dict[str, tuple[float, T]] = {}

    def get(self, key: str) -> T | None:
        found = self._values.get(key)
        return found[1] if found and time.monotonic() < found[0] else None

    def get_or_renew(self, key: str) -> T | None:
        """Like `get`, but once a value has just expired, one caller alone is told so.

        That one must `put` or `drop` it. The others are given the old value meanwhile.
        """
        found, now = self._values.get(key), time.monotonic()
        if found and found[0] <= now < found[0] + self.seconds:
            self._values[key] = now + self.seconds, found[1]
            return None
        return self.get(key)

    def drop(self, key: str) -> None:
        self._values.pop(key, None)

    def put(self, key: str, value: T) -> None:
        if len(self._values) >= self.capacity:
            self.clear()
        self._values[key] = time.monotonic() + self.seconds, value

    def clear(self) -> None:
        self._values = {}
