"""Immutable bytes, filed under their SHA-256 digest."""

from collections.abc import Iterator

from fusery.documents import digest as sha256
from fusery.errors import NotFoundError
from fusery.service.cache import blob_path
from fusery_registry.stores import Store
from fusery_registry.stores.records import checked_id


class Blobs:
    def __init__(self, store: Store) -> None:
        self.store = store

    def put(self, data: bytes) -> str:
        """Writing again mends a damaged copy, and tells garbage collection that it is in use."""
        digest = sha256(data)
        self.store.put(blob_path(digest), data)
        return digest

    def find(self, digest: str) -> bytes | None:
        """The bytes, or None if they are missing or damaged."""
        stored = self.store.get(blob_path(digest))
        return stored.data if stored and sha256(stored.data) == digest else None

    def has(self, digest: str) -> bool:
        return self.store.stat(blob_path(digest)) is not None

    def stream(self, digest: str, start: int = 0) -> Iterator[bytes]:
        """The bytes as they are stored, for a reader who will check them."""
        chunks = self.store.stream(blob_path(checked_id(digest, "blob")), start)
        if chunks is None:
            raise NotFoundError(
                f"there is no blob {digest}", hint="compile and tag the model again"
            )
        return chunks
