"""`fusery tune`."""

import signal
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from fusery.cli.arrays import read_inputs
from fusery.cli.command import Command, client_of, positive, progress, report
from fusery.cli.compiling import add_at_option, add_model_options, build_settings, read_model
from fusery.documents import Data
from fusery.errors import ArgumentError, CancelledError
from fusery.tuning.settings import Settings


def _options(parser: ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--budget",
        "--budget-s",
        type=float,
        default=Settings.budget_s,
        metavar="SECONDS",
        help="how long to search (default: %(default)s)",
    )
    parser.add_argument(
        "-i",
        "--inputs",
        action="append",
        metavar="FILE",
        help="a .npz file of one call's inputs; repeat it for more calls (default: made up)",
    )
    parser.add_argument(
        "--scope",
        choices=("model", "kernels"),
        help="time the whole model, or each kernel (default: the model, given 10 s or more)",
    )
    parser.add_argument(
        "--on",
        choices=("worker", "client"),
        help="where single kernels are timed (default: a worker, if it can)",
    )
    parser.add_argument(
        "--concurrency",
        type=positive,
        default=Settings.concurrency,
        help="candidates that compile at once (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=Settings.timeout_s,
        metavar="SECONDS",
        help="for each candidate (default: %(default)s)",
    )
    parser.add_argument(
        "--trace", action="store_true", help="print each pass and Transform op as well"
    )
    add_at_option(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the winning schedule")


def _narrator(show: Callable[[str], None], budget_s: float) -> Callable[[Data], None]:
    start = time.monotonic()
    labels: dict[str, str] = {}
    scores: dict[str, float] = {}

    def narrate(event: Data) -> None:
        if event["type"] == "search_start":
            labels.update({kernel["kernel"]: kernel["label"] for kernel in event["kernels"]})
        elif event["type"] in ("pass", "transform_op"):
            show("")
            print(f"candidate {event['index']}: {event['name']}", file=sys.stderr)
        elif event["type"] == "candidate_stop":
            kernel = event["kernel"]
            scores[kernel] = min(scores.get(kernel, 1), event.get("score", 1))
            clock = f"{time.monotonic() - start:.0f} of {budget_s:g} s"
            best = f"best {1 / scores[kernel]:.2f}× on {labels[kernel]:.36}"
            show(f"{clock}, candidate {event['index']}, {best}")

    return narrate


def _tune(arguments: Namespace) -> None:
    settings = build_settings(arguments)
    if len(settings["targets"]) > 1:
        raise ArgumentError("tune takes one target at a time")
    if settings["place"]:
        raise ArgumentError("tune takes no placement", hint="name the device with --target")
    cancel = threading.Event()

    def interrupted(*_: object) -> None:
        """The first Ctrl-C keeps what has been found; the second does not wait."""
        cancel.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with progress() as show:
        show(f"reading {arguments.model}")
        graph = read_model(arguments)
        names = [port.name for port in graph.binding.inputs if not port.weight]
        calls = arguments.inputs and [read_inputs([path], names) for path in arguments.inputs]
        usual = signal.signal(signal.SIGINT, interrupted)
        try:
            result = client_of(arguments).tune(
                graph,
                arguments.budget,
                target=settings["targets"][0],
                schedule=settings["schedule"],
                options=settings["options"],
                scope=arguments.scope,
                inputs=calls,
                on=arguments.on,
                concurrency=arguments.concurrency,
                timeout_s=arguments.timeout,
                trace=arguments.trace,
                sizes=dict(arguments.at),
                on_event=_narrator(show, arguments.budget),
                cancel=cancel,
            )
        finally:
            signal.signal(signal.SIGINT, usual)
    if arguments.output:
        result.schedule.save(arguments.output)
    use = arguments.output or (None if arguments.schedule else "tuned")
    advice = (
        f"build with --schedule {use}" if use else "run again with -o FILE to save the schedule"
    )
    report(arguments, result.to_data(), str(result) if result.cancelled else f"{result}\n{advice}")
    if result.cancelled:
        raise CancelledError("the search was interrupted", hint="run the same command to resume it")


TUNE = Command(_options, _tune, example="fusery tune model.onnx --dim batch_size=1 --budget 60")
