"""What a client asks of a service, as JSON values; docs/service.md gives the fields.

`fusery.http` asks over HTTP. With no server, the registry's front desk answers in this process.
A call with `wait` returns as soon as there is an end to report, or after that many seconds.
"""

from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

Data: TypeAlias = dict[str, Any]

ENDED = ("done", "failed", "cancelled")  # the last states of a job
LONGEST_WAIT_S = 20.0
ROLES = ("read", "build", "release", "admin")  # each may do all that those before it may


class Service(Protocol):
    def submit_build(self, request: Data, wait: float = 0) -> Data: ...

    def build(self, wanted: str, wait: float = 0) -> Data: ...

    def submit_job(self, request: Data, wait: float = 0) -> Data: ...

    def job(self, job_id: str, wait: float = 0) -> Data: ...

    def job_events(self, job_id: str, after: int = 0, wait: float = 0) -> Data: ...

    def add_event(self, job_id: str, event: Data) -> Data: ...

    def cancel_job(self, job_id: str) -> Data: ...

    def blob(self, digest: str, start: int = 0) -> Iterator[bytes]: ...
