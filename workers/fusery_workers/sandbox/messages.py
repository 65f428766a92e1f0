"""What passes between a worker and its sandbox: JSON values that may also hold bytes."""

import base64
import json
import pkgutil
from dataclasses import dataclass
from typing import Any

from fusery.documents import Data

_BYTES = "$bytes"


@dataclass(frozen=True)
class Call:
    """All that it takes to run one step, and so also the core of a reproducer."""

    function: str  # as module:name
    arguments: Data

    def __call__(self) -> Any:
        return pkgutil.resolve_name(self.function)(**self.arguments)


def dumps(value: Any) -> bytes:
    return json.dumps(value, default=_encode_bytes).encode()


def loads(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode_bytes)


def _encode_bytes(value: bytes) -> Data:
    return {_BYTES: base64.b64encode(value).decode()}


def _decode_bytes(item: Data) -> Any:
    return base64.b64decode(item[_BYTES]) if item.keys() == {_BYTES} else item
