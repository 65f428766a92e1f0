"""What a command is, and the options and output that many of them share."""

import json
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusery.client import Client
from fusery.service import plugins
from fusery.service.connection import Connection
from fusery.service.protocol import Service


@dataclass(frozen=True)
class Command:
    options: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], None]  # fails by raising a FuseryError
    example: str


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of 1 or more, not '{text}'")
    return int(text)


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not (name and equals and value):
        raise ArgumentTypeError(f"expected NAME=VALUE, not '{text}'")
    return name, value


def add_client_options(parser: ArgumentParser) -> None:
    parser.add_argument("--url", help="the service (default: FUSERY_URL, or else this machine)")
    parser.add_argument("--token", help="default: FUSERY_TOKEN")
    parser.add_argument("--json", action="store_true", help="report as JSON")


def client_of(arguments: Namespace) -> Client:
    return Client(arguments.url, arguments.token)


def connection_of(arguments: Namespace) -> Connection:
    return client_of(arguments).connection


def add_store_options(parser: ArgumentParser) -> None:
    """For a command that can also work on a server's store while the server is down."""
    add_client_options(parser)
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="open a service's folder, or FUSERY_STORE, directly",
    )


def opens_store(arguments: Namespace) -> bool:
    """Whether a store is meant, and not a service."""
    if arguments.data:
        return True
    return bool(os.environ.get("FUSERY_STORE")) and not client_of(arguments).url


def service_of(arguments: Namespace) -> Service:
    if not opens_store(arguments):
        return connection_of(arguments)
    with plugins.needing_server("opening a store"):
        service: Service = plugins.load("fusery.services", "attached")(arguments.data)
    return service


def report(arguments: Namespace, data: Any, text: str) -> None:
    print(json.dumps(data, indent=2) if arguments.json else text)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A line that is rewritten in place on a terminal, and not shown elsewhere."""

    def show(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")
