"""Time one build on seeded streams of requests of mixed sizes.

The peers are ONNX Runtime and OpenVINO, and a time is that of a request. The exit status is 1 if
Fusery fails or disagrees.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks import command, models, quantized_models
from benchmarks.contest import Contest, Row, Settings, disagreement
from benchmarks.engines import FUSERY, Engines, cores
from benchmarks.stopwatch import Way

SETTINGS = Settings(rounds=7)

Request = dict[str, np.ndarray]


@dataclass(frozen=True)
class Stream:
    model: Callable[[], models.Example]  # with open dims
    requests: Callable[[np.random.Generator], list[Request]]
    peers: tuple[str, ...] = ("onnxruntime", "openvino")
    is_quantized: bool = False


def sentences(random: np.random.Generator) -> list[Request]:
    """Four in five are one sentence. Lengths go from 3 to 256, with a median near 30."""
    batches = random.choice([1, 2, 4, 8, 16], 60, p=[0.8, 0.08, 0.06, 0.04, 0.02])
    lengths = np.clip(random.lognormal(np.log(30), 0.9, 60).round().astype(int), 3, 256)
    lengths[:2] = 3, 256
    return [models.minilm(batch, length).inputs for batch, length in zip(batches, lengths)]


def images(*shapes: tuple[int, int, int]) -> Callable[[np.random.Generator], list[Request]]:
    def requests(random: np.random.Generator) -> list[Request]:
        arrays = [random.standard_normal((n, 3, h, w), np.float32) for n, h, w in shapes]
        return [{"pixel_values": array} for array in arrays]

    return requests


def sequences(random: np.random.Generator) -> list[Request]:
    """Lengths go from 1 to 500, evenly in their logarithm."""
    lengths = random.permutation(np.geomspace(1, 500, 40).round().astype(int))
    return [{"x": random.standard_normal((n, 1, 128), np.float32)} for n in lengths]


STREAMS = {
    "minilm": Stream(models.open_minilm, sentences),
    "minilm_1x128": Stream(
        models.open_minilm,
        lambda _: [models.minilm().inputs] * 10,
        peers=("fixed",),
    ),
    "resnet50": Stream(models.open_resnet50, images(*((n, 224, 224) for n in (1, 1, 2, 1, 5, 1)))),
    "segformer": Stream(
        models.open_segformer,
        images((1, 224, 224), (1, 288, 384), (1, 480, 320), (1, 192, 256), (1, 512, 512)),
    ),
    "lstm": Stream(models.open_lstm, sequences),
    "minilm_int8": Stream(quantized_models.minilm, sentences, is_quantized=True),
    "resnet50_qdq": Stream(
        quantized_models.resnet50, images(*[(1, 224, 224)] * 10), is_quantized=True
    ),
}


def on_fusery(model: models.Example, first: Request) -> Callable[[Request], np.ndarray]:
    import fusery as fy

    run = fy.Client().compile(fy.from_onnx(model.path, model.dims)).load()
    return lambda request: run(**request)


def on_fixed_fusery(model: models.Example, first: Request) -> Callable[[Request], np.ndarray]:
    sizes = dict(zip(model.dims, next(iter(first.values())).shape))
    return on_fusery(models.Example(model.path, first, sizes), first)


def on_onnxruntime(
    model: models.Example, first: Request, optimize: bool = True
) -> Callable[[Request], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.path, options, ["CPUExecutionProvider"])
    return lambda request: session.run(None, request)[0]


def on_openvino(model: models.Example, first: Request) -> Callable[[Request], np.ndarray]:
    from benchmarks.engines.on_openvino import request_for

    call = request_for(model.path)
    return lambda request: call.infer(request, share_inputs=True)[0]


ENGINES = {
    FUSERY: on_fusery,
    "fixed": on_fixed_fusery,
    "onnxruntime": on_onnxruntime,
    "unoptimised": partial(on_onnxruntime, optimize=False),
    "openvino": on_openvino,
}


def stream_way(
    run: Callable[[Request], Any],
    requests: list[Request],
    judged: Callable[[Request], Any] | None = None,
) -> Way:
    def serve() -> None:
        for request in requests:
            run(request)

    return Way(serve, lambda: list(map(judged or run, requests)), count=len(requests))


def prepare(engine: str, name: str) -> list[Way]:
    requests = STREAMS[name].requests(np.random.default_rng(0))
    return [stream_way(ENGINES[engine](STREAMS[name].model(), requests[0]), requests)]


def results_of(engine: str, name: str) -> list[np.ndarray]:
    return prepare(engine, name)[0].result()


def check(name: str, ours: list[np.ndarray], theirs: list[np.ndarray]) -> str | None:
    if STREAMS[name].is_quantized:
        return quantized_models.disagreement(ours, theirs, results_of("unoptimised", name))
    return next(filter(None, map(disagreement, ours, theirs)), None)


def rows(names: Sequence[str], engines: Engines, settings: Settings) -> Iterator[Row]:
    """Only Fusery is checked, against the first peer."""
    for name in names:
        peers = STREAMS[name].peers
        contest = Contest(name, engines.of([FUSERY, *peers]), settings)
        contest.prepare("benchmarks.streams:prepare", name)
        ours, theirs = (contest.results.get((engine, 0)) for engine in (FUSERY, peers[0]))
        if ours and (problem := check(name, ours, theirs) if theirs else "nothing can check it"):
            contest.disqualify(FUSERY, problem)
        yield contest.run()


if __name__ == "__main__":
    options = command.Parser("benchmarks.streams", __doc__, STREAMS).read()
    sys.exit(command.run(rows, options, SETTINGS))
