"""A token bucket for each caller."""

import threading
import time

_MOST_CALLERS = 100_000


class Throttle:
    """A caller may make `rate` requests a second, and save up one second's worth."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._buckets: dict[str, tuple[float, float]] = {}  # what was left, and when

    def allows(self, caller: str) -> bool:
        with self._lock:
            now = time.monotonic()
            left, then = self._buckets.get(caller, (self._rate, now))
            left = min(self._rate, left + (now - then) * self._rate)
            if len(self._buckets) >= _MOST_CALLERS:
                self._buckets.clear()
            self._buckets[caller] = (left - 1 if left >= 1 else left), now
            return left >= 1
