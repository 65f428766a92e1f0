"""What tuning gains on real models: python -m benchmarks.tuning [NAME ...] [--budget 300]

Each model is tuned from empty records. Its default and tuned builds are then loaded anew, and race
as whole calls, beside a second copy of the default, whose distance from the first is the noise.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import fusery as fy
from benchmarks import models, quantized_models
from benchmarks.engines.exports import onnx_model
from benchmarks.race import disagreement
from benchmarks.report import milliseconds, processor
from benchmarks.stopwatch import priority, repeat
from benchmarks.workloads import WORKLOADS
from fusery.tuning.bench import in_turns
from fusery.tuning.keys import decisions_in

RACE_S, ROUNDS, TURN_S = 6, 15, 0.05
LEAST_NOISE = 0.02

MODELS: dict[str, Callable[[], models.Example]] = {
    "minilm_1x16": partial(models.minilm, 1, 16),
    "minilm": models.minilm,
    "open_minilm_1x30": lambda: replace(models.open_minilm(), inputs=models.minilm(1, 30).inputs),
    "minilm_int8": lambda: replace(quantized_models.minilm(), dims=models.minilm().dims),
    "distilgpt2": models.distilgpt2,
    "resnet50": models.resnet50,
    "open_resnet18": models.open_resnet18,
    "open_resnet50": models.open_resnet50,
    "resnet50_qdq": quantized_models.resnet50,
    "open_segformer_256": partial(models.open_segformer, 256, 256),
    "lstm": models.open_lstm,
    **{x: partial(onnx_model, WORKLOADS[x]) for x in ("resnet18", "mobilenet_v2", "vit_tiny")},
}


def race(calls: Sequence[Callable[[], object]], realtime: bool) -> list[list[float]]:
    """Each call's median time in each round."""

    def turn(call: Callable[[], object]) -> float:
        call()  # fills the caches
        return statistics.median(repeat(call, TURN_S))

    with priority(realtime):
        return in_turns([partial(turn, call) for call in calls], RACE_S, ROUNDS)


def measure(name: str, budget_s: float, realtime: bool) -> bool:
    """Print one row, and say whether the tuned build is right, and no slower within the noise."""
    model = MODELS[name]()
    graph = fy.from_onnx(model.path, model.dims)
    with tempfile.TemporaryDirectory() as cache:
        client = fy.Client(cache_dir=cache)
        client.compile(graph)
        started = time.monotonic()
        result = client.tune(graph, budget_s, inputs=model.inputs)
        seconds = time.monotonic() - started
        runs = [client.compile(graph, schedule=each).load() for each in (None, "tuned", None)]
    calls = [partial(run, **model.inputs) for run in runs]
    problem = disagreement(calls[1](), calls[0]())
    default, tuned, twin = race(calls, realtime)
    gain, luck = (statistics.median(a / b for a, b in zip(default, x)) for x in (tuned, twin))
    choices = result.kernels[0].choices
    decided = len(decisions_in(choices))
    cells = (
        name,
        *(milliseconds(statistics.median(each)) for each in (default, tuned)),
        f"WRONG: {problem}" if problem else f"{gain:.2f}×",
        f"{abs(luck - 1):.1%}",
        f"{result.speedup:.2f}×",
        f"{len(result.trials)} in {seconds:.0f} s",
        f"{decided}, {len(choices) - decided}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    print(result, file=sys.stderr)
    return not problem and gain >= 1 - max(abs(luck - 1), LEAST_NOISE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--budget", type=float, default=300, help="seconds for each model")
    parser.add_argument("--realtime", action="store_true", help="race ahead of other processes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"no model {min(unknown)}")
    print(processor())
    print(
        "| Model | Default, ms | Tuned, ms | Gain | Noise | Claimed | Trials | Decisions, knobs |"
    )
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    names = arguments.names or list(MODELS)
    if worse := [x for x in names if not measure(x, arguments.budget, arguments.realtime)]:
        sys.exit(f"tuning made these worse: {', '.join(worse)}")


if __name__ == "__main__":
    main()
