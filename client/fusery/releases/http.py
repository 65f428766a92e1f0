"""Releases, keys and the audit log over HTTP."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from fusery.documents import Data
from fusery.errors import UnavailableError

if TYPE_CHECKING:
    from fusery.service.http import HttpService

_UPKEEP_S = 3600.0  # how long a large store may take to be swept


class HttpReleases:
    """Implements `fusery.protocol.ReleaseService`."""

    def __init__(self, http: "HttpService") -> None:
        self._http, self._ask = http, http.ask
        self._bucket_in_reach = True

    def keys(self) -> Data:
        return self._ask("GET", "/v1/keys")

    def change_keys(self, request: Data) -> Data:
        return self._ask("POST", "/v1/keys", request)

    def resolve(
        self, reference: str, query: Data | None = None, patience: float | None = None
    ) -> Data:
        return self._ask("GET", f"/v1/releases/{reference}", patience=patience, **query or {})

    def tags(self, prefix: str = "", after: str = "", limit: int = 50) -> Data:
        return self._ask("GET", "/v1/tags", prefix=prefix, after=after, limit=limit)

    def move_tag(self, tag: str, request: Data) -> Data:
        return self._ask("PUT", f"/v1/tags/{tag}", request)

    def roll_back(self, request: Data) -> Data:
        return self._ask("POST", "/v1/rollbacks", request)

    def delete_tag(self, tag: str, request: Data) -> Data:
        return self._ask("DELETE", f"/v1/tags/{tag}", **request)

    def revoke(self, request: Data) -> Data:
        return self._ask("POST", "/v1/revocations", request)

    def revocations(self, manifests: Sequence[str], patience: float | None = None) -> Data:
        body = {"manifests": list(manifests)}
        return self._ask("POST", "/v1/revocations/search", body, patience=patience)

    def put_weights(
        self, project: str, digest: str, chunks: Iterable[bytes | memoryview], size: int
    ) -> None:
        self._http.upload(f"/v1/weights/{project}/{digest}", chunks, size)

    def download(self, digest: str, start: int = 0, project: str | None = None) -> Iterator[bytes]:
        """From the bucket if the service has one that we can reach, and else through the API."""
        path = f"/v1/weights/{project}/{digest}" if project else f"/v1/blobs/{digest}"
        if self._bucket_in_reach:
            with suppress(UnavailableError):
                return self._http.download(path, start, direct=True)
        chunks = self._http.download(path, start, direct=False)
        self._bucket_in_reach = False  # since the API answers, it was not that
        return chunks

    def history(self, query: Data) -> Data:
        return self._ask("GET", "/v1/audit", **query)

    def diff(self, first: str, second: str) -> Data:
        return self._ask("GET", "/v1/diff", first=first, second=second)

    def why(self, build: str) -> Data:
        return self._ask("GET", f"/v1/builds/{build}/miss")

    def verify(self, request: Data) -> Data:
        return self._ask("POST", "/v1/verify", request, patience=_UPKEEP_S)

    def collect(self, request: Data) -> Data:
        return self._ask("POST", "/v1/gc", request, patience=_UPKEEP_S)
