"""How a search is run. The client checks this before it is sent, and the worker again."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fusery.errors import ArgumentError

MOST_SECONDS = 24 * 3600
MOST_CONCURRENCY = 64


@dataclass(frozen=True)
class Settings:
    budget_s: float = 60
    timeout_s: float = 30  # for compiling one candidate, and again for measuring it
    concurrency: int = 4
    trace: bool = False
    on: str | None = None  # "worker" or "client"; None prefers the worker
    processor: str | None = None  # the client's, if it can run the target
    evaluated: bool = False  # by the user's own function, whose values are not shared
    sizes: dict[str, int] | None = None  # at which open ones are timed, by the dims' names
    scope: str = "kernels"  # or "model"
    calls: str = ""  # a digest of the shapes at which a whole model is timed

    def __post_init__(self) -> None:
        limits = {
            "budget_s": MOST_SECONDS,
            "timeout_s": MOST_SECONDS,
            "concurrency": MOST_CONCURRENCY,
        }
        for name, most in limits.items():
            value, kinds = getattr(self, name), int if name == "concurrency" else int | float
            if not isinstance(value, kinds) or math.isnan(value) or not 0 < value <= most:
                raise ArgumentError(
                    f"{name} is a number above 0, at most {most}; got {value!r:.40}"
                )
        if self.on not in (None, "worker", "client"):
            raise ArgumentError(f'on is "worker" or "client", not {self.on!r:.40}')
        if self.scope not in ("model", "kernels"):
            raise ArgumentError(f'scope is "model" or "kernels", not {self.scope!r:.40}')
        if self.evaluated and self.on == "worker":
            raise ArgumentError("an evaluator runs on the client", hint='leave out on="worker"')
        if not isinstance(self.processor, str | None):
            raise ArgumentError("processor is the name of a processor model")
        if self.sizes is not None and not (
            isinstance(self.sizes, dict) and all(type(n) is int for n in self.sizes.values())
        ):
            raise ArgumentError(f"sizes are whole numbers by name, not {self.sizes!r:.60}")

    @staticmethod
    def of(payload: Mapping[str, Any]) -> "Settings":
        names = [field.name for field in fields(Settings)]
        return Settings(**{name: payload[name] for name in names if name in payload})
