"""What this machine keeps of services: downloads, and notes. All is checked when it is read."""

import fcntl
import json
import math
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fusery import artifact
from fusery.errors import ArgumentError, IntegrityError
from fusery.protocol import Data, Service

_DEFAULT_LIMIT_MB = 10_240
_NOTE_FORMAT = {"format": "fusery.note", "version": 1}


def default_folder() -> Path:
    if given := os.environ.get("FUSERY_CACHE"):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fusery"


def blob_path(digest: str) -> str:
    return f"blobs/{digest[:2]}/{digest}"


def mismatch(digest: str) -> IntegrityError:
    return IntegrityError(
        f"the service's copy of {digest[:12]} does not match its digest",
        hint="nothing was loaded; run `fusery verify --repair`, then compile or tag it again",
    )


class Cache:
    """Any number of processes may share one. If it cannot be written, it is done without."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()

    def path(self, digest: str) -> Path:
        return self.folder / "downloads" / artifact.expect_digest(digest)

    def read(self, digest: str) -> bytes | None:
        """A blob's bytes, or None. A damaged copy is removed."""
        path = self.path(digest)
        with suppress(OSError):
            data = path.read_bytes()
            if artifact.digest(data) == digest:
                self.touch(digest)
                return data
            path.unlink()
        return None

    def fetch(self, digest: str, service: Service) -> bytes:
        """A blob from the cache, or else from the service."""
        data = self.read(digest)
        if data is None:
            data = b"".join(service.blob(digest))
            if artifact.digest(data) != digest:
                raise mismatch(digest)
            _write(self.path(digest), data)
            self.trim(keep=[digest])
        return data

    def touch(self, digest: str) -> None:
        """Mark a download as just used."""
        with suppress(OSError):
            os.utime(self.path(digest))

    def trim(self, keep: Collection[str]) -> None:
        """Remove the downloads that were used least recently, until the rest fit the limit.

        A process that has one of them open or mapped keeps it.
        """
        limit, files = _limit(), []
        with suppress(OSError):
            for entry in list(os.scandir(self.folder / "downloads")):
                with suppress(OSError):
                    files.append((entry.stat(), entry))
        excess = sum(status.st_size for status, _ in files) - limit
        for status, entry in sorted(files, key=lambda file: file[0].st_mtime):
            if excess > 0 and entry.name not in keep:
                with suppress(OSError), open(entry, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # fails while it still grows
                    excess -= status.st_size
                    os.unlink(entry)

    def notes(self, url: str) -> "Notes":
        return Notes(self.folder / "services" / artifact.digest(url.rstrip("/").encode())[:32])


class LocalCache(Cache):
    """With no server the folder is itself the registry's store, so nothing needs to be copied."""

    def path(self, digest: str) -> Path:
        return self.folder / blob_path(artifact.expect_digest(digest))

    def touch(self, digest: str) -> None:
        """In a store, the time of a file is that of its writing."""


class Notes:
    """Small JSON objects about one service. One that is damaged counts as absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> Data | None:
        with suppress(OSError):
            checksum, _, text = self._path(name).read_bytes().partition(b"\n")
            if checksum == artifact.digest(text).encode():
                note = json.loads(text)
                if note.items() >= (_NOTE_FORMAT | {"name": name}).items():
                    return dict(note["value"])
        return None

    def write(self, name: str, value: Data) -> None:
        text = artifact.canonical_json(_NOTE_FORMAT | {"name": name, "value": value})
        _write(self._path(name), artifact.digest(text).encode() + b"\n" + text)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self._path(name).unlink()

    def forget(self) -> None:
        for path in self.folder.glob("*"):
            path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / artifact.digest(name.encode())[:32]


def _write(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{os.urandom(16).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def _limit() -> float:
    text = os.environ.get("FUSERY_CACHE_MB")
    with suppress(ValueError):
        if 0 <= (megabytes := float(text or _DEFAULT_LIMIT_MB)) < math.inf:
            return megabytes * 2**20
    raise ArgumentError(f"FUSERY_CACHE_MB must be a number of megabytes, not '{text}'")
