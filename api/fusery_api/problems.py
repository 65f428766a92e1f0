"""Every failure leaves as a problem document, whichever layer it came from."""

import logging
from collections.abc import Iterator
from typing import Any, NoReturn

from apiflask import APIFlask, HTTPError
from flask import Request, Response, jsonify
from flask.json.provider import DefaultJSONProvider

from fusery.errors import FormatError, FuseryError, NotFoundError
from fusery.graph.serialize import parse_json

CONTENT_TYPE = "application/problem+json"

log = logging.getLogger("fusery.api")


class _Json(DefaultJSONProvider):
    sort_keys = False

    def loads(self, s: str | bytes, **_: Any) -> Any:
        return parse_json(s, "the request")


class _Request(Request):
    def on_json_loading_failed(self, error: ValueError | None) -> NoReturn:
        raise error or FormatError(
            "the request is not JSON", hint="send it with Content-Type: application/json"
        )


def install(app: APIFlask) -> None:
    app.json, app.request_class = _Json(app), _Request
    app.register_error_handler(FuseryError, respond)
    app.register_error_handler(Exception, _unexpected)
    app.error_processor(_from_http)


def respond(error: FuseryError, status: int | None = None) -> Response:
    status = status or error.status
    response = jsonify(error.to_problem() | {"status": status})
    response.status_code, response.content_type = status, CONTENT_TYPE
    return response


def _from_http(error: HTTPError) -> Response:
    """What Flask or a schema has refused."""
    kind = NotFoundError if error.status_code == 404 else FormatError
    faults = dict(_faults(error.detail or {}))
    message = "; ".join(f"{field}: {fault}" for field, fault in faults.items()) or error.message
    refusal = kind(str(message), hint="see /openapi.json", details=faults)
    response = respond(refusal, error.status_code)
    response.headers.update(error.headers)
    response.content_type = CONTENT_TYPE
    return response


def _faults(detail: Any) -> Iterator[tuple[str, str]]:
    for place, fields in detail.items():
        for field, messages in fields.items():
            yield (place if field == "_schema" else field), ", ".join(map(str, messages))


def _unexpected(error: Exception) -> Response:
    log.error("a request failed", exc_info=error)
    return respond(FuseryError("the service failed", hint="its log has the cause"), 500)
