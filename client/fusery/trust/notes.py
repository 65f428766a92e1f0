"""What a client remembers of one service from one process to the next."""

import json
from contextlib import suppress
from pathlib import Path

from fusery import files
from fusery.documents import Data, canonical_json, digest

_NOTE_FORMAT = {"format": "fusery.note", "version": 1}


class Notes:
    """Small JSON objects about one service. One that is damaged counts as absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> Data | None:
        with suppress(OSError):
            checksum, _, text = self._path(name).read_bytes().partition(b"\n")
            if checksum == digest(text).encode():
                note = json.loads(text)
                if note.items() >= (_NOTE_FORMAT | {"name": name}).items():
                    return dict(note["value"])
        return None

    def write(self, name: str, value: Data) -> None:
        text = canonical_json(_NOTE_FORMAT | {"name": name, "value": value})
        files.write_if_possible(self._path(name), digest(text).encode() + b"\n" + text)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self._path(name).unlink()

    def forget(self) -> None:
        for path in self.folder.glob("*"):
            path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / digest(name.encode())[:32]
