"""How JSON comes in and goes out."""

import re
from typing import Any, NoReturn

import numpy as np
from flask import Flask, Request
from flask.json.provider import DefaultJSONProvider
from werkzeug.exceptions import RequestEntityTooLarge

from fusery.documents import parse_json
from fusery.errors import FormatError
from fusery_registry.access.limits import Limits

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # in and out, as signed bytes
_THE_REST = bytes(set(range(256)) - set(b'[{]}"'))


class Json(DefaultJSONProvider):
    sort_keys = False

    def __init__(self, app: Flask, limits: Limits) -> None:
        super().__init__(app)
        self._limits = limits

    def loads(self, s: str | bytes, **_: Any) -> Any:
        levels = nesting(s.encode() if isinstance(s, str) else s)
        if levels > self._limits.nesting:
            raise self._limits.refusal("nesting", f"the request is nested {levels:,} deep")
        return parse_json(s, "the request")


class JsonRequest(Request):
    def get_json(self, force: bool = False, silent: bool = False, cache: bool = True) -> Any:
        """A body that comes in chunks, of no stated length, would only be cut off at the limit."""
        if self.content_length is None and len(self.get_data()) == self.max_content_length:
            raise RequestEntityTooLarge
        return super().get_json(force, silent, cache)

    def on_json_loading_failed(self, error: ValueError | None) -> NoReturn:
        raise error or FormatError(
            "the request is not JSON", hint="send it with Content-Type: application/json"
        )


def nesting(text: bytes) -> int:
    """How deep a JSON text goes, found in a small part of the time that parsing it takes."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEPS, _THE_REST).replace(b'""', b"")
    steps = re.sub(rb'"[^"]*"?', b"", marks)  # brackets inside strings do not count
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0))
