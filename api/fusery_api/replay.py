"""A cache hit that is asked for again, byte for byte, is answered in front of Flask.

That is what a fleet asks as it starts, and Flask and the schemas are most of what a hit costs.
"""

import io
import time
from collections.abc import Iterable
from contextlib import suppress
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Response, g, request
from werkzeug import Request

from fusery.documents import digest
from fusery.errors import FuseryError
from fusery.service.calls import SubmitBuild
from fusery_api.auth import Auth
from fusery_api.metrics import Metrics
from fusery_registry.service import RegistryService

_ROUTE = SubmitBuild.route
_ADDRESS, _ENDPOINT = (_ROUTE.method, _ROUTE.path), f"{_ROUTE.group}.{_ROUTE.name}"
_LARGEST = 1 << 16  # bytes of a request or an answer; a client asks by hash first
_KEY = "fusery.replay"


def allow() -> None:
    """Say that the answer to this request is the same for anyone, and will stay so for a while."""
    g.replayable = True


class Replay:
    """A request that it answers is authorised and counted, like any other."""

    def __init__(self, app: Flask, service: RegistryService, auth: Auth, metrics: Metrics) -> None:
        self._flask, self._answers = app.wsgi_app, service.state.answers
        self._auth, self._metrics = auth, metrics
        app.wsgi_app = self  # type: ignore[method-assign]
        app.after_request(self._keep)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        began, asked = time.perf_counter(), Request(environ, populate_request=False)
        if (asked.method, asked.path) == _ADDRESS and 0 < (asked.content_length or 0) <= _LARGEST:
            body = environ["wsgi.input"].read(asked.content_length)
            key = f"{digest(body)} {asked.content_type} {asked.query_string!r}"
            if answer := self._answers.get(key):
                with suppress(FuseryError):  # which Flask will meet too, and report
                    self._auth.check(asked, _ENDPOINT, _ROUTE.role)
                    self._metrics.count_build(hit=True)
                    self._metrics.count_request(_ENDPOINT, 200, began)
                    start_response("200 OK", list(answer[0]))
                    return [answer[1]]
            environ |= {"wsgi.input": io.BytesIO(body), _KEY: key}
        return self._flask(environ, start_response)

    def _keep(self, response: Response) -> Response:
        key = response.status_code == 200 and g.get("replayable") and request.environ.get(_KEY)
        if key and len(response.data) <= _LARGEST:
            self._answers.put(key, (response.headers.to_wsgi_list(), response.data))
        return response
