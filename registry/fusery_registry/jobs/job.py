"""A job's record.

queued -> running -> done | failed | cancelled
  ^         |
  +---------+  interrupted, or woken once the children that it is `waiting` for have ended
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fusery.documents import Data, digest, written
from fusery.service.answers import JobState
from fusery.service.protocol import ENDED
from fusery_registry.stores import Stored, records

ACTIVE = "active"
_CHILD = "child"


@dataclass(frozen=True)
class Job:
    id: str
    kind: str
    queue: str
    payload: Data
    parent: str | None = None
    who: str | None = None
    share: Sequence[str] = ()  # whose turn it takes: a project, say, and then a client within that
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # new each time an id is reused
    state: JobState = "queued"
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    interruptions: int = 0
    lease: str | None = None  # only its holder may end a running job
    children: Sequence[str] = ()
    pending: Sequence[str] = ()  # the children that have not ended
    memo: Data | None = None  # what the job noted for itself before it began to wait
    result: Any = None
    error: Data | None = None  # a problem document
    cancelled_by: str | None = None
    ending: JobState | None = None  # the state that it takes once the audit log has the error
    earlier: Sequence[Data] = ()  # how the runs before this one ended, if not well
    logs_after: int | None = None  # all that the audit log says of this run follows that entry

    @staticmethod
    def decode(stored: Stored | None) -> "Job | None":
        fields = records.decode("job", stored)
        return Job(**fields) if fields else None

    def encode(self) -> bytes:
        return records.encode("job", written(self))

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def target(self) -> str | None:
        key = self.payload.get("key") if self.kind in ("build", "kernels", "stages") else None
        return (key or self.payload).get("target")

    @property
    def build(self) -> str | None:
        return self.payload.get("build") if self.kind in ("build", "stages") else None

    @property
    def progress(self) -> list[int]:
        """The children that have ended, and all of them."""
        return [len(self.children) - len(self.pending), len(self.children)]

    @property
    def outline(self) -> "Job":
        """Without what only its handler needs."""
        payload = {"target": self.target, "build": self.build}
        return replace(self, payload=payload, memo=None, earlier=())

    @property
    def marker(self) -> str:
        """A key that exists until the job ends, so that nothing has to scan finished jobs."""
        last = _CHILD if self.parent else group_of(self.share)
        return ".".join(filter(None, [f"{ACTIVE}/{self.id}", self.run, last]))

    @property
    def labels(self) -> Data:
        """The fields of a line in the log that is about this job."""
        return {"job": self.id, "kind": self.kind, "parent": self.parent, "who": self.who}


class Marker(NamedTuple):
    job: str
    group: str | None  # None for a child, which takes no room in the queue

    @staticmethod
    def of(key: str) -> "Marker":
        job, _, last, *_ = *key.removeprefix(f"{ACTIVE}/").split("."), "", ""
        return Marker(job, None if last == _CHILD else last)


def group_of(share: Sequence[str]) -> str:
    """Those of one group have one part of the queue's limit."""
    return digest(share[0].encode(errors="replace"))[:12] if share else ""
