"""Blobs on this machine, checked against their digests whenever they are read."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from fusery import artifact
from fusery.errors import IntegrityError
from fusery.protocol import Service


def default_folder() -> Path:
    if given := os.environ.get("FUSERY_CACHE"):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fusery"


def blob_path(digest: str) -> str:
    """A registry files blobs alike, so the no-server mode compiles straight into the cache."""
    return f"blobs/{digest[:2]}/{digest}"


class Cache:
    """Any number of processes may share one. If it cannot be written, it is done without."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()

    def path(self, digest: str) -> Path:
        return self.folder / blob_path(artifact.expect_digest(digest))

    def read(self, digest: str) -> bytes | None:
        """A blob's bytes, or None. A damaged copy is removed."""
        path = self.path(digest)
        with suppress(OSError):
            data = path.read_bytes()
            if artifact.digest(data) == digest:
                return data
            path.unlink()
        return None

    def write(self, digest: str, data: bytes) -> None:
        path = self.path(digest)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(data)
            draft.replace(path)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def fetch(self, digest: str, service: Service) -> bytes:
        """A blob from the cache, or else from the service."""
        data = self.read(digest)
        if data is None:
            data = b"".join(service.blob(digest))
            if artifact.digest(data) != digest:
                raise IntegrityError(
                    f"the service's copy of blob {digest[:12]} does not match its digest",
                    hint="its store is damaged; nothing was loaded",
                )
            self.write(digest, data)
        return data
