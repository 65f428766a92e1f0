"""The command `fusery token`."""

import sys
from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime
from typing import Protocol

from fusery.cli.command import Command, add_store_options, client_of, report
from fusery.documents import Data
from fusery.errors import ArgumentError
from fusery.service import plugins
from fusery.service.http import HttpService
from fusery.service.protocol import ROLES


class Keeper(Protocol):
    """Where tokens are kept: behind a service, or in a store that we open ourselves."""

    def create(self, name: str, role: str, project: str | None) -> Data: ...

    def listing(self) -> list[Data]: ...

    def revoke(self, wanted: str) -> list[Data]: ...


class _Remote:
    def __init__(self, service: HttpService) -> None:
        self._ask = service.ask

    def create(self, name: str, role: str, project: str | None) -> Data:
        return self._ask("POST", "/v1/tokens", {"name": name, "role": role, "project": project})

    def listing(self) -> list[Data]:
        return list(self._ask("GET", "/v1/tokens")["tokens"])

    def revoke(self, wanted: str) -> list[Data]:
        return list(self._ask("POST", "/v1/tokens/revoke", {"token": wanted})["tokens"])


def _options(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("create", "list", "revoke"))
    parser.add_argument("name", nargs="?", help="who holds the token; revoke also takes an id")
    parser.add_argument(
        "--role", choices=ROLES, default="read", help="each includes those before (default: read)"
    )
    parser.add_argument("--project", help="the only one whose releases it may touch")
    add_store_options(parser)


def _run(arguments: Namespace) -> None:
    keeper, action, name = _keeper(arguments), arguments.action, arguments.name
    if action == "list":
        tokens = keeper.listing()
        report(arguments, tokens, _table(tokens) if tokens else "there are no tokens")
    elif name is None:
        raise ArgumentError("which token?", hint=f"fusery token {action} NAME")
    elif action == "revoke":
        tokens = keeper.revoke(name)
        report(arguments, tokens, _table(tokens))
    else:
        made = keeper.create(name, arguments.role, arguments.project)
        report(arguments, made, made["token"])
        if sys.stdout.isatty():
            print(f"This {made['role']} token will not be shown again.", file=sys.stderr)


def _keeper(arguments: Namespace) -> Keeper:
    client = client_of(arguments)
    if arguments.url and arguments.data:
        raise ArgumentError("give --url or --data, not both")
    if client.url and not arguments.data:
        return _Remote(HttpService(client.url, client._token))
    with plugins.needing_server("fusery token with no --url"):
        keeper: Keeper = plugins.load("fusery.services", "tokens")(arguments.data)
    return keeper


def _table(tokens: list[Data]) -> str:
    rows = [["ID", "NAME", "ROLE", "PROJECT", "CREATED", "REVOKED"]]
    for token in tokens:
        days = map(_day, (token["created"], token["revoked"]))
        rows.append([token["id"], token["name"], token["role"], token["project"] or "all", *days])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _day(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}" if seconds else ""


TOKEN = Command(_options, _run, example="fusery token create ci --role release --project search")
