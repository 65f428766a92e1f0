"""The table of routes: every call that a service answers.

The HTTP client, the API's routes, roles, validation and /openapi.json all follow from it, and
`fusery_registry.service` has a method for each.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated

from fusery.documents import Data
from fusery.errors import FormatError
from fusery.service import answers
from fusery.service.protocol import LONGEST_WAIT_S, ROLES, Call, Field, route

LONGEST_REASON = 1000

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Name = Annotated[str, Field(max_length=400)]
Number = Annotated[int, Field(ge=0, lt=10**11)]
Time = Annotated[float, Field("Seconds since the epoch.", allow_inf_nan=False)]
Random = Annotated[str, Field(pattern="^[0-9A-Za-z-]{1,64}$")]
Limit = Annotated[int, Field(ge=1, le=1000)]
Wait = Annotated[float, Field("Seconds to wait for the end.", "query", ge=0, le=LONGEST_WAIT_S)]


@dataclass(kw_only=True)
class Challenged:
    """A request whose signed answer must meet a `fusery.trust.Challenge`."""

    seen: Annotated[Number, Field("The number of an audit entry whose digest is wanted.")] = 0
    nonce: Annotated[Random | None, Field("Is signed with the answer, to show it fresh.")] = None


@dataclass(kw_only=True)
class Conditional:
    """A change of a tag."""

    expect: Annotated[
        str | None, Field("The release that the tag must be at.", pattern="^([0-9a-f]{64}|none)$")
    ] = None
    request_id: Annotated[Random | None, Field("A repeat of a request does nothing.")] = None
    reason: Annotated[str, Field("Why, for the audit log.", max_length=LONGEST_REASON)] = ""


@dataclass(kw_only=True)
class Repeatable:
    """A request that would act twice if it came twice. An older service passes over its id."""

    request_id: Annotated[Random | None, Field("A repeat does not act again.", "query")] = None


@dataclass(kw_only=True)
class Download:
    start: Annotated[int, Field("The first byte wanted.", ge=0, lt=2**62)] = 0
    direct: Annotated[bool, Field("Allow a redirect to the bucket; use Range there.")] = False


@route("builds", "POST /v1/builds", "build", 202, 400, 404)
class SubmitBuild(Call[answers.BuildReport]):
    """Build a graph for some targets.

    202 means that work is under way. A compile that fails is reported in its artifact's `error`.
    """

    targets: Annotated[list[str], Field(min_length=1, max_length=64)]
    graph: Annotated[
        Data | str | None,
        Field("A graph document, or its hash, which is answered with 404 on a miss."),
    ] = None
    graphs: Annotated[list[Data | str], Field("Several shapes at once.", max_length=1024)] = field(
        default_factory=list
    )
    options: Data | None = None
    schedule: Annotated[
        str | dict[str, str] | None,
        Field('"tuned", a script\'s text, or {"text" or "bytecode", "sequence"}.'),
    ] = None
    place: dict[str, str] | None = None
    wait: Wait = 0

    def __post_init__(self) -> None:
        if (self.graph is None) == (not self.graphs):
            raise FormatError('give either "graph" or "graphs"')


@route("builds", "GET /v1/builds/<build_id>", "read")
class GetBuild(Call[answers.BuildReport]):
    """Report on a build."""

    build_id: str
    wait: Wait = 0


@route("builds", "GET /v1/blobs/<digest>", "read", 307, 404)
class GetBlob(Download, Call[Iterator[bytes]]):
    """Download a manifest or a blob that it names, by SHA-256 digest."""

    digest: str


@route("jobs", "POST /v1/jobs", "build", 202, 400)
class SubmitJob(Repeatable, Call[answers.JobReport]):
    """Run a job of a named kind on a worker that serves the target."""

    kind: str
    target: str
    payload: Data = field(default_factory=dict)
    graph: Data | None = None
    wait: Wait = 0


@route("jobs", "GET /v1/jobs", "read")
class ListJobs(Call[answers.JobList]):
    """List the requested jobs that have not ended, oldest first, or the parts of one job."""

    parent: Digest | None = None
    limit: Limit = 200


@route("jobs", "GET /v1/jobs/<job_id>", "read")
class GetJob(Call[answers.JobReport]):
    """Report on a job."""

    job_id: str
    wait: Wait = 0


@route("jobs", "GET /v1/jobs/<job_id>/events", "read")
class GetEvents(Call[answers.EventPage]):
    """Read a job's events, in order."""

    job_id: str
    after: Annotated[int, Field("The number of the last event seen.", ge=0, lt=10**9)] = 0
    wait: Wait = 0


@route("jobs", "POST /v1/jobs/<job_id>/events", "build")
class AddEvent(Repeatable, Call[answers.EventNumber]):
    """Add to a tuning job's events, as a client does that measures its candidates."""

    job_id: str
    event: Data


@route("jobs", "POST /v1/jobs/<job_id>/cancel", "build")
class CancelJob(Call[answers.JobReport]):
    """Cancel a job and those that it waits for."""

    job_id: str


@route("releases", "GET /v1/releases/<path:reference>", "read")
class GetRelease(Challenged, Call[answers.ReleaseReport]):
    """Find the release that a tag or a digest means, now or at an earlier time."""

    reference: str
    at: Time | None = None


@route("releases", "GET /v1/tags", "read")
class ListTags(Call[answers.TagPage]):
    """List the tags, each as its latest move."""

    prefix: Name = ""
    after: Name = ""
    limit: Limit = 50


@route("releases", "PUT /v1/tags/<path:tag>", "release", 400, 404, 409, 410)
class MoveTag(Challenged, Conditional, Call[answers.ReleaseReport]):
    """Point a tag at a release."""

    tag: str
    release: Annotated[Data | None, Field("A release document.")] = None
    source: Annotated[Name | None, Field("The name of a release that exists.")] = None

    def __post_init__(self) -> None:
        if (self.release is None) == (self.source is None):
            raise FormatError('give either "release" or "source"')


@route("releases", "DELETE /v1/tags/<path:tag>", "release", 404, 409)
class DeleteTag(Conditional, Call[answers.EntryData]):
    """Delete a tag. The audit log keeps its history."""

    tag: str


@route("releases", "POST /v1/rollbacks", "release", 400, 404, 409, 410)
class RollBack(Challenged, Conditional, Call[answers.ReleaseReport]):
    """Return a tag to the release that it had before."""

    tag: Name


@route("releases", "PUT /v1/weights/<project>/<digest>", "release", 400, 404, 413)
class PutWeights(Call[None]):
    """Upload a safetensors file as the body. `_` stands for no project."""

    project: str
    digest: str
    chunks: Annotated[Iterable[bytes | memoryview], Field(place="stream")]
    size: Annotated[int, Field(place="stream")]


@route("releases", "GET /v1/weights/<project>/<digest>", "read", 307, 404)
class GetWeights(Download, Call[Iterator[bytes]]):
    """Download a release's weights."""

    project: str
    digest: str


@route("releases", "POST /v1/revocations", "admin", 400, 404)
class Revoke(Call[answers.EntryData]):
    """Revoke a build, or undo that."""

    build: Digest
    reason: Annotated[str, Field(max_length=LONGEST_REASON)] = ""
    undo: bool = False


@route("releases", "POST /v1/revocations/search", "read", 400)
class FindRevocations(Call[answers.Revocations]):
    """Find out whether any of some manifests is revoked."""

    manifests: Annotated[list[Digest], Field(max_length=4096)]


@route("releases", "GET /v1/keys", "read")
class GetKeys(Call[answers.KeysReport]):
    """List the public keys that the service signs with, and their changes."""


@route("releases", "POST /v1/keys", "admin", 400)
class ChangeKeys(Repeatable, Call[answers.KeysReport]):
    """Add a new signing key, or retire an old one."""

    retire: Annotated[Digest | None, Field("A key to stop trusting. Without it: rotate.")] = None


@route("audit", "GET /v1/audit", "read")
class GetHistory(Call[answers.HistoryPage]):
    """Read the entries of the audit log that meet every filter, newest first."""

    tag: Annotated[Name | None, Field("A tag, or a model's name for all of its tags.")] = None
    release: Name | None = None
    build: Name | None = None
    graph: Name | None = None
    kernel: Name | None = None
    action: Name | None = None
    at: Time | None = None
    before: Annotated[Number | None, Field("The `next` of the page before.")] = None
    limit: Limit = 50
    job: Name | None = None


@route("audit", "GET /v1/search", "read")
class Search(Call[answers.SearchReport]):
    """Find tags, builds and jobs. With no query, list the tags and the latest builds."""

    query: Annotated[
        Name, Field("Part of a tag or a target, 8 digits or more of any digest, or name@digits.")
    ] = ""
    after: Annotated[Name, Field("The `after` of the page before.")] = ""
    before: Annotated[Number | None, Field("The `before` of the page before.")] = None
    limit: Annotated[Limit, Field("For each of the lists.")] = 25


@route("audit", "GET /v1/diff", "read", 404)
class GetDiff(Call[answers.DiffReport]):
    """Say what differs between two builds or releases."""

    first: Annotated[Name, Field("A build's id, or the name of a release.")]
    second: Name


@route("audit", "GET /v1/builds/<build_id>/miss", "read")
class GetMiss(Call[answers.MissReport]):
    """Say why a build had to be compiled."""

    build_id: str


@route("audit", "POST /v1/verify", "admin", 400)
class Verify(Challenged, Call[answers.VerifyReport]):
    """Check a part of the store. Repeat with `after` until `next` is null."""

    after: Annotated[str | None, Field("The last `next`.", pattern="^[!-~]{0,600}$")] = None
    repair: Annotated[
        bool, Field("Mend what follows from the log, and set aside what is damaged.")
    ] = False


@route("audit", "POST /v1/gc", "admin", 400)
class Collect(Call[answers.CollectReport]):
    """Delete what no tag, rollback history or running job reaches."""

    grace_s: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    keep: Annotated[Number | None, Field("Rollbacks to keep possible for each tag.")] = None
    dry_run: bool = False


@route("tokens", "GET /v1/tokens", "admin")
class ListTokens(Call[answers.TokenList]):
    """List tokens, the revoked ones included."""


@route("tokens", "POST /v1/tokens", "admin", 201)
class CreateToken(Repeatable, Call[answers.NewToken]):
    """Make a token. It is shown in this answer, and never again."""

    name: Annotated[str, Field("Who holds it, as the audit log will say.")]
    role: Annotated[str, Field(json_schema_extra={"enum": list(ROLES)})]
    project: Annotated[str | None, Field("The only one whose releases it may touch.")] = None


@route("tokens", "POST /v1/tokens/revoke", "admin")
class RevokeToken(Call[answers.TokenList]):
    """Revoke a token by its id, or all that have a name."""

    token: Annotated[str, Field("An id or a name.")]
