"""The commands `fusery serve` and `fusery api`."""

from argparse import ArgumentParser, Namespace

from fusery.cli import Command, positive
from fusery.plugins import needing_server
from fusery_api.supervisor import Supervisor
from fusery_registry.roster import Roster
from fusery_registry.settings import Settings, add_data_option, start_logging
from fusery_registry.stores import open_store


def _options(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 picks one (default: 8000)")
    parser.add_argument("--processes", type=positive, default=1, help="of the API (default: 1)")
    add_data_option(parser)


def _run(arguments: Namespace, with_worker: bool) -> None:
    with needing_server("a service"):
        from fusery_api import server
        from fusery_registry.broker import CeleryBroker

    start_logging()
    settings = Settings.from_environment(arguments.data)
    host, port = server.claim_address(arguments.host, arguments.port)
    # Wrong settings are refused here, and not in a process that would be restarted for ever.
    CeleryBroker(settings.broker)
    roster = Roster(open_store(settings.store))
    roster.workers()
    if not with_worker:
        server.serve(settings, host, port, arguments.processes)
        return
    supervisor = Supervisor(settings)
    try:
        supervisor.await_ready(roster)
        server.serve(settings, host, port, arguments.processes)
    finally:
        supervisor.stop()


SERVE = Command(
    _options,
    lambda arguments: _run(arguments, with_worker=True),
    example="fusery serve --port 8000 --data ./fusery-data",
)
API = Command(
    _options,
    lambda arguments: _run(arguments, with_worker=False),
    example="FUSERY_BROKER=redis://redis:6379/0 FUSERY_STORE=s3://builds/prod fusery api",
)
