"""The bodies of requests and answers, from which /openapi.json is made."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fusery.service.protocol import LONGEST_WAIT_S, ROLES

GraphOrHash = dict[str, Any] | str


class Body(BaseModel):
    """A field that this service does not know is refused, never ignored."""

    model_config = ConfigDict(extra="forbid")


class Wait(BaseModel):
    wait: float = Field(0, ge=0, le=LONGEST_WAIT_S, description="Seconds to wait for the end.")


class EventsQuery(Wait):
    after: int = Field(0, ge=0, lt=10**9, description="The number of the last event seen.")


class BlobQuery(BaseModel):
    start: int = Field(0, ge=0, lt=2**62, description="The first byte wanted.")


class BuildRequest(Body):
    graph: GraphOrHash | None = Field(
        None, description="A graph document, or its hash, which is answered with 404 on a miss."
    )
    graphs: list[GraphOrHash] = Field([], max_length=1024, description="Several shapes at once.")
    targets: list[str] = Field(min_length=1, max_length=64)
    options: dict[str, Any] | None = None
    schedule: str | dict[str, str] | None = Field(
        None, description='"tuned", a script\'s text, or {"text" or "bytecode", "sequence"}.'
    )
    place: dict[str, str] | None = None

    @model_validator(mode="after")
    def _gather_graphs(self) -> Self:
        if (self.graph is None) == (not self.graphs):
            raise ValueError('give either "graph" or "graphs"')
        if self.graph is not None:
            self.graphs = [self.graph]
        return self


class JobRequest(Body):
    kind: str
    target: str
    graph: dict[str, Any] | None = None
    payload: dict[str, Any] = {}


class Problem(BaseModel):
    """An error, as RFC 9457 has it."""

    type: str
    title: str
    status: int
    code: str
    detail: str
    hint: str | None = None
    where: str | None = None
    details: dict[str, Any] | None = None


JobState = Literal["queued", "running", "waiting", "done", "failed", "cancelled"]


class ArtifactReport(BaseModel):
    graph: str
    target: str
    job: str
    state: JobState
    started: bool = Field(False, description="Whether this very request started the job.")
    progress: list[int] = Field([0, 0], description="Tasks ended, and tasks known.")
    manifest: str | None = Field(None, description="The digest of the manifest's blob.")
    signature: dict[str, Any] | None = Field(None, description="Of the request and the manifest.")
    kernels_compiled: int = Field(0, description="By the job, whoever started it.")
    error: Problem | None = None


class BuildReport(BaseModel):
    id: str
    state: Literal["running", "done", "partial", "failed"]
    cached: bool | None = Field(None, description="After a POST: whether it started no job.")
    artifacts: list[ArtifactReport]
    schedule: dict[str, Any] | None = Field(
        None, description="After a POST with a schedule: its digests, signed."
    )


class JobReport(BaseModel):
    id: str
    kind: str
    state: JobState
    created: float
    updated: float
    interruptions: int
    progress: list[int]
    result: Any = None
    error: Problem | None = None


class Event(BaseModel):
    number: int
    time: float
    event: dict[str, Any]


class NewEvent(Body):
    event: dict[str, Any]


class EventNumber(BaseModel):
    number: int


class EventPage(BaseModel):
    events: list[Event]
    ended: bool = Field(description="Whether the job has ended, and no event is left to read.")


class TokenRequest(Body):
    name: str = Field(description="Who holds it, as the audit log will say.")
    role: str = Field(json_schema_extra={"enum": list(ROLES)})
    project: str | None = Field(None, description="The only one whose releases it may touch.")


class TokenRevocation(Body):
    token: str = Field(description="An id or a name.")


class TokenReport(BaseModel):
    id: str
    name: str
    role: str
    project: str | None
    created: float
    revoked: float | None


class NewToken(TokenReport):
    token: str


class TokenList(BaseModel):
    tokens: list[TokenReport]


class Health(BaseModel):
    status: Literal["ok"]


class Readiness(Health):
    broker: bool = Field(description="Whether it answers. Without it, new jobs wait.")
    workers: int = Field(description="How many are ready. Without any, only hits are served.")
