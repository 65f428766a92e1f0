"""`fusery run`."""

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from fusery import trees
from fusery.cli import arrays
from fusery.cli.command import Command, client_of, report
from fusery.cli.compiling import (
    add_model_options,
    quantize_settings,
    read_float_model,
    weights_to_load,
)
from fusery.cli.shipping import read_bundle
from fusery.errors import ArgumentError
from fusery.graph import Spec
from fusery.quantization import quantization_errors

_BENCH_S, _BENCH_CALLS = 1.0, 5


def _options(parser: ArgumentParser) -> None:
    add_model_options(parser, or_compiled=True)
    what = "a .npz file, a .npy file, or NAME=FILE.npy"
    parser.add_argument("files", nargs="*", metavar="INPUT", help=what)
    parser.add_argument(
        "-i", "--input", "--inputs", action="append", default=[], help="the same as INPUT"
    )
    parser.add_argument("-o", "--output", type=Path, help="a .npz file to write the outputs to")
    parser.add_argument("--weights", type=Path, help="a .npz file of weights, by name")
    parser.add_argument("--bench", action="store_true", help="also time repeated calls")
    parser.add_argument(
        "--errors", action="store_true", help="also show what --quantize does to each layer"
    )


def _run(arguments: Namespace) -> None:
    if arguments.errors and not arguments.quantize:
        raise ArgumentError("--errors are those of quantising", hint="pass --quantize too")
    weights = weights_to_load(arguments)
    program = read_bundle(arguments, to_run=True).load(weights=weights)
    names = [port.name for port in program.binding.inputs if not port.weight]
    inputs = arrays.read_inputs([*arguments.files, *arguments.input], names)
    outputs = dict(zip(program.binding.outputs, trees.flatten(program(**inputs))[0]))
    if arguments.output:
        arrays.write(arguments.output, outputs)

    specs = {name: Spec(array.shape, array.dtype) for name, array in outputs.items()}
    data = {"target": program.target, "outputs": {n: spec.to_data() for n, spec in specs.items()}}
    lines = [f"{name}: {spec}" for name, spec in specs.items()]
    if arguments.errors:
        errors = quantization_errors(
            read_float_model(arguments),
            samples=[inputs],
            client=client_of(arguments),
            **quantize_settings(arguments),
        )
        data["errors"] = asdict(errors)
        lines.append(str(errors))
    if arguments.bench:
        times = _time_calls(lambda: program(**inputs))
        median, best = statistics.median(times), min(times)
        data["bench"] = {"median_ms": median, "best_ms": best, "calls": len(times)}
        lines.append(f"median {median:.4g} ms, best {best:.4g} ms, of {len(times)} calls")
    report(arguments, data, "\n".join(lines))


def _time_calls(call: Callable[[], object]) -> list[float]:
    """Milliseconds for each."""
    times: list[float] = []
    end = time.perf_counter() + _BENCH_S
    while (start := time.perf_counter()) < end or len(times) < _BENCH_CALLS:
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


RUN = Command(
    _options,
    _run,
    example="fusery run model.onnx --dim batch_size=1 --input inputs.npz --output out.npz --bench",
)
