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

    def put(self, key: str, value: T) -> None:
        if len(self._values) >= self.capacity:
            self.clear()
        self._values[key] = time.monotonic() + self.seconds, value

    def clear(self) -> None:
        self._values = {}
