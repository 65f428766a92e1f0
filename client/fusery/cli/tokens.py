"""The command `fusery token`."""

import sys
from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime

from fusery.cli.command import Command, add_store_options, connection_of, report
from fusery.errors import ArgumentError
from fusery.explain.texts import table
from fusery.service import plugins
from fusery.service.answers import TokenReport
from fusery.service.calls import CreateToken, ListTokens, RevokeToken
from fusery.service.protocol import ROLES, Service


def _options(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("create", "list", "revoke"))
    parser.add_argument("name", nargs="?", help="who holds the token; revoke also takes an id")
    parser.add_argument(
        "--role", choices=ROLES, default="read", help="each includes those before (default: read)"
    )
    parser.add_argument("--project", help="the only one whose releases it may touch")
    add_store_options(parser)


def _run(arguments: Namespace) -> None:
    service, action, name = _service(arguments), arguments.action, arguments.name
    if action == "list":
        tokens = service.ask(ListTokens())["tokens"]
        report(arguments, tokens, _table(tokens) if tokens else "there are no tokens")
    elif name is None:
        raise ArgumentError("which token?", hint=f"fusery token {action} NAME")
    elif action == "revoke":
        tokens = service.ask(RevokeToken(name))["tokens"]
        report(arguments, tokens, _table(tokens))
    else:
        made = service.ask(CreateToken(name, arguments.role, arguments.project))
        report(arguments, made, made["token"])
        if sys.stdout.isatty():
            print(f"This {made['role']} token will not be shown again.", file=sys.stderr)


def _service(arguments: Namespace) -> Service:
    connection = connection_of(arguments)
    if arguments.url and arguments.data:
        raise ArgumentError("give --url or --data, not both")
    if connection.url and not arguments.data:
        return connection
    with plugins.needing_server("fusery token with no --url"):
        service: Service = plugins.load("fusery.services", "tokens")(arguments.data)
    return service


def _table(tokens: list[TokenReport]) -> str:
    rows = [["ID", "NAME", "ROLE", "PROJECT", "CREATED", "REVOKED"]]
    for token in tokens:
        days = map(_day, (token["created"], token["revoked"]))
        rows.append([token["id"], token["name"], token["role"], token["project"] or "all", *days])
    return table(rows)


def _day(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}" if seconds else ""


TOKEN = Command(_options, _run, example="fusery token create ci --role release --project search")
