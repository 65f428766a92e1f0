"""The server's parts, which the thin client reaches through entry points and never imports."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import Any

from fusery.errors import missing_extra


@cache
def load(group: str, name: str) -> Any:
    return metadata.distribution("fusery").entry_points.select(group=group)[name].load()


@contextmanager
def needing_server(feature: str) -> Iterator[None]:
    """Explain a package that turns out to be missing in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(feature, "server") from error
