"""A service over HTTP. Whatever goes wrong on the way becomes one of our own errors."""

import json
import os
import re
import secrets
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast
from urllib.parse import urlencode

import urllib3

from fusery.documents import Data, digest
from fusery.errors import ArgumentError, FuseryError, UnavailableError
from fusery.service.calls import Download, PutWeights, Repeatable
from fusery.service.protocol import CLIENT_HEADER, A, Call, Place
from fusery.service.proxies import Pools, proxy_for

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
    """Implements `fusery.service.protocol.Service`.

    The programs on one machine that have one `home` take their turns at the workers together.
    """

    def __init__(self, url: str, token: str | None, home: str = "") -> None:
        self.url = url.rstrip("/")
        self._proxy = proxy_for(_parsed(url))
        if token and not (token.isascii() and token.strip().isprintable()):
            raise ArgumentError("the token has characters that no token has", hint="copy it again")
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        machine = digest(f"{socket.gethostname()} {home}".encode(errors="replace"))[:16]
        self._headers[CLIENT_HEADER] = f"{machine}.{os.getpid()}"
        self._pool = Pools(maxsize=16, retries=_RETRIES)
        self._bucket_in_reach = True

    def ask(self, call: Call[A], patience: float | None = None) -> A:
        if isinstance(call, Download):
            return cast(A, self._download(call))
        if isinstance(call, Repeatable) and not call.request_id:
            call = replace(call, request_id=secrets.token_hex(16))
        with self._reaching():
            if isinstance(call, PutWeights):
                self._upload(call)
                return cast(A, None)
            answer = _json_object(self._send(call, patience).data)
        if answer is None:
            raise self._stranger("something other than JSON")
        return cast(A, answer)

    def _download(self, call: Download) -> Iterator[bytes]:
        """If `direct`, from the service's bucket if we can reach that, and else through the API."""
        refusal = None
        if call.direct and self._bucket_in_reach:
            try:
                return self._open(call)
            except UnavailableError as error:
                refusal = error.details.get("bucket")
        chunks = self._open(replace(call, direct=False))
        if call.direct and self._bucket_in_reach:
            self._bucket_in_reach = False  # since the API answers, it was not that
            if refusal:  # a bucket that is out of reach may be meant to be, but this is a fault
                message = (
                    f"downloads go through {self.url}, since its bucket refuses the links that it "
                    f"gives ({refusal}); its operator should check AWS_REGION and the permissions"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return chunks

    def _open(self, call: Any) -> Iterator[bytes]:
        """Wherever the service points is not shown our token."""
        with self._reaching():
            response, start = self._send(call), call.start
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
                    raise _refusal_of_bucket(response)
        return self._stream(response)

    def _upload(self, call: PutWeights) -> None:
        response = self._pool.request(
            call.route.method,
            self._address(call),
            body=call.chunks,
            headers=self._headers | {"Content-Length": str(call.size)},
            timeout=_ANSWER_S,
            retries=False,  # the chunks can be read only once
        )
        self._accept(response)

    def _stream(self, response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
        with self._reaching():
            yield from response.stream(_CHUNK)

    def _address(self, call: Call[Any]) -> str:
        path = re.sub(r"<(?:path:)?(\w+)>", lambda name: getattr(call, name[1]), call.route.path)
        query = urlencode(_fields(call, "query"))
        return self.url + path + (f"?{query}" if query else "")

    def _send(self, call: Call[Any], patience: float | None = None) -> urllib3.BaseHTTPResponse:
        answer_s = patience or _ANSWER_S + getattr(call, "wait", 0)
        response = self._pool.request(
            call.route.method,
            self._address(call),
            json=_fields(call, "json") if "json" in call.route.places.values() else None,
            headers=self._headers,
            timeout=urllib3.Timeout(connect=min(_CONNECT_S, answer_s), read=answer_s),
            redirect=not getattr(call, "direct", False),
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
        return self._unavailable(
            f"{self.url} answered with {answer}",
            "check that the service is up, and that this is its URL",
        )

    def _unavailable(self, message: str, hint: str) -> UnavailableError:
        if self._proxy:
            hint += f"; to do without the proxy {self._proxy.netloc}, add the host to NO_PROXY"
        return UnavailableError(message, hint=hint)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            hint = "start it with `fusery serve`, or check FUSERY_URL"
            if isinstance(reason, urllib3.exceptions.SSLError):
                hint = "check FUSERY_URL, or set SSL_CERT_FILE to its authority's certificate"
            reason = getattr(reason.__cause__, "strerror", None) or reason
            message = f"cannot reach the service at {self.url}: {reason}"
            raise self._unavailable(message, hint) from None


def _refusal_of_bucket(response: urllib3.BaseHTTPResponse) -> UnavailableError:
    """With details only if it is in the words of S3, and not those of a proxy on the way."""
    said = re.findall("<(?:Code|Message)>([ -;=-~]*)<", response.data[:4096].decode("latin-1"))
    details = {"bucket": ": ".join(said)} if said and response.status < 500 else None
    return UnavailableError(f"the bucket answered with HTTP {response.status}", details=details)


def _parsed(url: str) -> urllib3.util.Url:
    with suppress(ValueError):
        address = urllib3.util.parse_url(url)
        if address.scheme in ("http", "https") and address.host:
            return address
    raise ArgumentError(
        f"'{url}' is not the URL of a service", hint="write it like http://127.0.0.1:8000"
    )


def _fields(call: Call[Any], place: Place) -> Data:
    """Those that travel there, unless they have their defaults."""
    places, defaults = call.route.places, call.route.defaults
    here = {name: value for name, value in vars(call).items() if places[name] == place}
    return {k: value for k, value in here.items() if k not in defaults or value != defaults[k]}


def _json_object(text: bytes) -> Data | None:
    with suppress(ValueError):
        value = json.loads(text)
        return value if isinstance(value, dict) else None
    return None
