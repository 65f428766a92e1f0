"""A Celery transport on a directory, with a folder for each queue.

kombu's own filesystem transport lets a worker read a message that is half written.
"""

import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual


class Channel(virtual.Channel):  # type: ignore[misc]
    def _new_queue(self, queue: str, **_: Any) -> None:
        self._folder(queue).mkdir(parents=True, exist_ok=True)

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self._new_queue(queue)
        draft = self._folder(queue) / f"{time.time_ns()}-{uuid.uuid4().hex}.draft"
        try:
            draft.write_text(json.dumps(message))
            draft.rename(draft.with_suffix(".json"))
        finally:
            draft.unlink(missing_ok=True)

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in self._messages(queue):
            # Of the workers that read a message, the one that removes it has it.
            with suppress(FileNotFoundError, ValueError):
                text = path.read_bytes()
                path.unlink()
                return json.loads(text)
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._messages(queue))

    def _folder(self, queue: str) -> Path:
        return Path(self.connection.client.transport_options["folder"]) / queue

    def _messages(self, queue: str) -> list[Path]:
        folder = self._folder(queue)
        with suppress(FileNotFoundError):  # and no glob, which an idle worker would spend long on
            return [folder / name for name in sorted(os.listdir(folder)) if name.endswith(".json")]
        return []


class Transport(virtual.Transport):  # type: ignore[misc]
    Channel = Channel
    driver_type = driver_name = "folder"
    polling_interval = 0.01
    connection_errors = (*virtual.Transport.connection_errors, OSError)

    def establish_connection(self) -> Any:
        Path(self.client.transport_options["folder"]).mkdir(parents=True, exist_ok=True)
        return super().establish_connection()
