"""What a command is, and the options and output that many of them share."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fusery.client import Client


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
