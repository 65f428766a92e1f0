"""The log of a service's process: text on a terminal, and elsewhere a JSON object on each line.

What a call passes as `extra`, such as a job's id, becomes fields of the object.
"""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from fusery.errors import ArgumentError

_TEXT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def start_logging() -> None:
    style = os.environ.get("FUSERY_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if style not in ("json", "text"):
        raise ArgumentError(f"FUSERY_LOG_FORMAT must be json or text, not '{style}'")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if style == "json" else logging.Formatter(_TEXT))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fusery").setLevel(logging.INFO)
