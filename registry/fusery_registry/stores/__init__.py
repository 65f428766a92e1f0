"""Where a registry keeps its bytes: a directory or an S3 bucket."""

from pathlib import Path
from urllib.parse import urlsplit

from fusery.errors import ArgumentError
from fusery_registry.stores.base import Listed, Store, Stored
from fusery_registry.stores.directory import DirectoryStore
from fusery_registry.stores.memory import MemoryStore

__all__ = ["DirectoryStore", "Listed", "MemoryStore", "Store", "Stored", "open_store"]


def open_store(location: str) -> Store:
    """The store at a path, a `file://` URL or `s3://bucket/prefix`."""
    url = urlsplit(location)
    if url.scheme == "s3" and url.netloc:
        from fusery_registry.stores.s3 import S3Store  # boto3 is slow to import

        return S3Store(url.netloc, url.path.strip("/"))
    if url.scheme == "file" or "://" not in location:
        return DirectoryStore(Path(url.path if url.scheme == "file" else location))
    raise ArgumentError(
        f"'{location}' is not a store", hint="set FUSERY_STORE to a folder or s3://bucket/prefix"
    )
