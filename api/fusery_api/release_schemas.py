"""The bodies of requests and answers about releases, keys and the audit log."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fusery_api.schemas import BlobQuery, Body

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Name = Annotated[str, Field(max_length=400)]
Number = Annotated[int, Field(ge=0, lt=10**11)]
Time = Annotated[float, Field(allow_inf_nan=False, description="Seconds since the epoch.")]
Random = Annotated[str, Field(pattern="^[0-9A-Za-z-]{1,64}$")]
Limit = Annotated[int, Field(ge=1, le=1000)]


class Challenge(BaseModel):
    seen: Number = Field(0, description="The number of an audit entry whose digest is wanted.")
    nonce: Random | None = Field(None, description="Is signed with the answer, to show it fresh.")


class ResolveQuery(Challenge):
    at: Time | None = None


class TagsQuery(BaseModel):
    prefix: Name = ""
    after: Name = ""
    limit: Limit = 50


class HistoryQuery(BaseModel):
    tag: Name | None = Field(None, description="A tag, or a model's name for all of its tags.")
    release: Name | None = None
    build: Name | None = None
    graph: Name | None = None
    kernel: Name | None = None
    action: Name | None = None
    at: Time | None = None
    before: Number | None = Field(None, description="The `next` of the page before.")
    limit: Limit = 50


class DiffQuery(BaseModel):
    first: Name = Field(description="A build's id, or the name of a release.")
    second: Name


class DownloadQuery(BlobQuery):
    direct: bool = Field(False, description="Allow a redirect to the bucket; use Range there.")


class Conditions(BaseModel):
    expect: str | None = Field(
        None, pattern="^([0-9a-f]{64}|none)$", description="The release that the tag must be at."
    )
    request_id: Random | None = Field(None, description="A repeat of a request does nothing.")


class MoveRequest(Body, Conditions, Challenge):
    release: dict[str, Any] | None = Field(None, description="A release document.")
    source: Name | None = Field(None, description="The name of a release that exists.")

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.release is None) == (self.source is None):
            raise ValueError('give either "release" or "source"')
        return self


class RollbackRequest(Body, Conditions, Challenge):
    tag: Name


class RevokeRequest(Body):
    build: Digest
    reason: str = Field("", max_length=1000)
    undo: bool = False


class RevocationSearch(Body):
    manifests: list[Digest] = Field(max_length=4096)


class KeysRequest(Body):
    retire: Digest | None = Field(None, description="A key to stop trusting. Without it: rotate.")


class VerifyRequest(Body, Challenge):
    after: str | None = Field(None, pattern="^[!-~]{0,600}$", description="The last `next`.")
    repair: bool = Field(False, description="Mend the index, and set aside what is damaged.")


class CollectRequest(Body):
    grace_s: float = Field(ge=0, allow_inf_nan=False)
    keep: Number | None = Field(None, description="Rollbacks to keep possible for each tag.")
    dry_run: bool = False


class Signed(BaseModel):
    statement: dict[str, Any]
    signatures: dict[str, str] = Field(description="Ed25519, by public key, in hexadecimal.")


class Entry(BaseModel):
    """An entry of the audit log. Its further fields depend on its action."""

    model_config = ConfigDict(extra="allow")

    number: int
    time: float
    who: str
    action: str
    digest: str
    previous: str | None


class KeysReport(BaseModel):
    generation: int
    keys: list[str]
    retired: list[str]
    history: list[Signed]


class ReleaseReport(BaseModel):
    release: dict[str, Any]
    signature: Signed
    status: Signed = Field(description="What was asked, revocations, and the log's checkpoint.")
    entry: Entry
    keys: KeysReport


class TagPage(BaseModel):
    tags: list[Entry]
    next: str | None


class HistoryPage(BaseModel):
    entries: list[Entry]
    next: int | None


class Revocations(BaseModel):
    revocations: list[Entry]


class DiffReport(BaseModel):
    same: bool
    changes: dict[str, list[Any]]
    artifacts: list[dict[str, Any]]


class MissReport(BaseModel):
    artifacts: list[dict[str, Any]]


class VerifyReport(BaseModel):
    checked: dict[str, int]
    problems: list[dict[str, str]]
    repaired: list[dict[str, str]]
    next: str | None
    status: Signed


class CollectReport(BaseModel):
    dry_run: bool
    count: int
    bytes: int
    folders: dict[str, int]
    keys: list[str] = Field(description="The first thousand.")
