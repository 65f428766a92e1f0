"""A service over HTTP. Whatever goes wrong on the way becomes one of our own errors."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

import urllib3

from fusery.documents import Data
from fusery.errors import ArgumentError, FuseryError, UnavailableError
from fusery.releases.http import HttpReleases

_CHUNK = 1 << 20
_GO_TO_THE_BUCKET = 307
_CONNECT_S = 4.0
_ANSWER_S = 60.0  # beyond the time that the service was asked to wait

# Every request can be repeated safely, so a connection that was closed while idle is tried again.
# So is a request that the service is too busy for, after the pause that it asks for.
_RETRIES = urllib3.Retry(
    connect=1, read=1, other=0, redirect=3, status=3, raise_on_status=False, allowed_methods=None
)


class HttpService:
    """Implements `fusery.protocol.Service`."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise ArgumentError(
                f"'{url}' is not the URL of a service", hint="write it like http://127.0.0.1:8000"
            )
        if token and not (token.isascii() and token.strip().isprintable()):
            raise ArgumentError("the token has characters that no token has", hint="copy it again")
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._pool = urllib3.PoolManager(maxsize=16, retries=_RETRIES)
        self.releases = HttpReleases(self)

    def submit_build(self, request: Data, wait: float = 0) -> Data:
        return self.ask("POST", "/v1/builds", request, wait=wait)

    def build(self, wanted: str, wait: float = 0) -> Data:
        return self.ask("GET", f"/v1/builds/{wanted}", wait=wait)

    def submit_job(self, request: Data, wait: float = 0) -> Data:
        return self.ask("POST", "/v1/jobs", request, wait=wait)

    def job(self, job_id: str, wait: float = 0) -> Data:
        return self.ask("GET", f"/v1/jobs/{job_id}", wait=wait)

    def job_events(self, job_id: str, after: int = 0, wait: float = 0) -> Data:
        return self.ask("GET", f"/v1/jobs/{job_id}/events", after=after, wait=wait)

    def add_event(self, job_id: str, event: Data) -> Data:
        return self.ask("POST", f"/v1/jobs/{job_id}/events", {"event": event})

    def cancel_job(self, job_id: str) -> Data:
        return self.ask("POST", f"/v1/jobs/{job_id}/cancel")

    def blob(self, digest: str, start: int = 0) -> Iterator[bytes]:
        return self.download(f"/v1/blobs/{digest}", start, direct=False)

    def download(self, path: str, start: int, direct: bool) -> Iterator[bytes]:
        """With `direct`, from wherever the service points. That place is not shown our token."""
        with self._reaching():
            response = self._send("GET", path, None, start=start, direct=direct or None)
            if response.status == _GO_TO_THE_BUCKET:
                response.drain_conn()
                response = self._pool.request(
                    "GET",
                    response.headers["Location"],
                    headers={"Range": f"bytes={start}-"} if start else {},
                    timeout=urllib3.Timeout(connect=_CONNECT_S, read=_ANSWER_S),
                    retries=False,
                    preload_content=False,
                )
                if response.status != (206 if start else 200):
                    response.drain_conn()
                    raise UnavailableError(f"the bucket answered with HTTP {response.status}")
        return self._stream(response)

    def upload(self, path: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        with self._reaching():
            response = self._pool.request(
                "PUT",
                self.url + path,
                body=chunks,  # type: ignore[arg-type]
                headers=self._headers | {"Content-Length": str(size)},
                timeout=_ANSWER_S,
                retries=False,  # the chunks can be read only once
            )
            self._accept(response)

    def _stream(self, response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
        with self._reaching():
            yield from response.stream(_CHUNK)

    def ask(self, method: str, path: str, body: Data | None = None, **query: Any) -> Data:
        """Send JSON, and get a JSON object back."""
        with self._reaching():
            answer = _json_object(self._send(method, path, body, **query).data)
        if answer is None:
            raise self._stranger("something other than JSON")
        return answer

    def _send(
        self, method: str, path: str, body: Data | None, patience: float | None = None, **query: Any
    ) -> urllib3.BaseHTTPResponse:
        parameters = urlencode({name: value for name, value in query.items() if value is not None})
        answer_s = patience or _ANSWER_S + query.get("wait", 0)
        response = self._pool.request(
            method,
            self.url + path + (f"?{parameters}" if parameters else ""),
            json=body,
            headers=self._headers,
            timeout=urllib3.Timeout(connect=min(_CONNECT_S, answer_s), read=answer_s),
            redirect=not query.get("direct"),
            preload_content=False,
        )
        return response if response.status == _GO_TO_THE_BUCKET else self._accept(response)

    def _accept(self, response: urllib3.BaseHTTPResponse) -> urllib3.BaseHTTPResponse:
        if response.status < 300:
            return response
        problem = _json_object(response.data)
        if problem and str(problem.get("type")).startswith("urn:fusery:"):
            raise FuseryError.from_problem(problem)
        raise self._stranger(f"HTTP {response.status}")

    def _stranger(self, answer: str) -> UnavailableError:
        return UnavailableError(
            f"{self.url} answered with {answer}",
            hint="check that the service is up, and that this is its URL",
        )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            reason = getattr(reason.__cause__, "strerror", None) or reason
            raise UnavailableError(
                f"cannot reach the service at {self.url}: {reason}",
                hint="start it with `fusery serve`, or check FUSERY_URL",
            ) from None


def _json_object(text: bytes) -> Data | None:
    with suppress(ValueError):
        value = json.loads(text)
        return value if isinstance(value, dict) else None
    return None
