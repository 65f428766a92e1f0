"""How long a caller waits, beside the peers: python -m benchmarks.latency [PART...]

call    one call on arrays of three elements
cold    from a file or a function to the first result, on a service that has never seen it,
        once each side has paid its start-up on another function
first   the same for a process's first function, so with that start-up
open    the same for one MiniLM of every size, with no service, so with the compiler's start
start   a new process's first MiniLM result, and its peak memory, with everything compiled
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import models, streams
from benchmarks.contest import Settings, disagreement
from benchmarks.engines import FUSERY
from benchmarks.processes import Process
from benchmarks.programs import with_numpy
from benchmarks.race import race
from benchmarks.stopwatch import priority, realtime_is_permitted
from benchmarks.workloads import WORKLOADS, Function, Model

COLD = ["relu_sin", "minilm", "resnet50"]
STARTS = 7
ORT = "ONNX Runtime"
Line = tuple[str, str, float, str, float]  # what, in which unit, ours, the peer, and theirs


def tiny_call(realtime: bool) -> Iterator[Line]:
    workload = Function("tiny", "relu_sin", ((3,), (3,)))
    with Process() as jax, Process() as fusery:
        row = race(workload, {"jax": jax, FUSERY: fusery}, Settings(realtime=realtime))
    if row.problems:
        sys.exit(str(row.problems))
    ours, theirs = row.seconds[FUSERY] * 1e6, row.seconds["jax"] * 1e6
    yield "A call on three elements", "µs", ours, "jax.jit", theirs


def cold_compiles(realtime: bool) -> Iterator[Line]:
    for name, ours, theirs in _cold(COLD, started=True):
        yield f"First result of {name}, cold", "s", ours, "torch.compile", theirs


def first_jit(realtime: bool) -> Iterator[Line]:
    for name, ours, theirs in _cold(COLD[:1], started=False):
        yield f"First result of {name}, cold, with start-up", "s", ours, "torch.compile", theirs


def _cold(names: Sequence[str], started: bool) -> Iterator[tuple[str, float, float]]:
    """Our seconds and torch.compile's. If `started`, each has compiled another function first."""
    with _service() as url, Process() as ours, Process() as peer, TemporaryDirectory() as folder:
        ours.call("benchmarks.latency:start_fusery", url, f"{folder}/fusery", started)
        peer.call("benchmarks.latency:start_torch", f"{folder}/inductor", started)
        for name in names:
            seconds, result = ours.call("benchmarks.latency:cold_fusery", WORKLOADS[name])
            theirs, expected = peer.call("benchmarks.latency:cold_torch", WORKLOADS[name])
            if problem := disagreement(result, expected):
                sys.exit(f"{name}: {problem}")
            yield name, seconds, theirs


def start_fusery(url: str, cache: str, compiles: bool) -> None:
    """What we pay once is the import of the tracer and of the HTTP client."""
    import fusery as fy

    os.environ.update(FUSERY_URL=url, FUSERY_CACHE=cache)
    if compiles:
        fy.jit(lambda x: np.cos(x @ x).sum(0))(np.ones((64, 64), "float32"))


def cold_fusery(workload: Function | Model) -> tuple[float, np.ndarray]:
    import fusery as fy

    example, inputs = isinstance(workload, Model) and workload.stock(), workload.inputs()
    start = time.perf_counter()
    if example:
        run = fy.Client().compile(fy.from_onnx(example.path, example.dims)).load()
        result = run(**example.inputs)
    else:
        result = fy.jit(getattr(with_numpy, workload.program))(*inputs)
    return time.perf_counter() - start, result


def start_torch(cache: str, compiles: bool) -> None:
    """What `torch.compile` pays once is its imports, and trying out the C++ compiler."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    import torch

    if compiles:
        with torch.no_grad():
            torch.compile(lambda x: (x @ x).cos().sum(0))(torch.ones(64, 64))


def cold_torch(workload: Function | Model) -> tuple[float, np.ndarray]:
    """Loading the model is left out, in its favour."""
    from benchmarks.engines import on_torch

    [call], inputs = on_torch.prepare_compiled(workload, freezing=False), workload.inputs()
    start = time.perf_counter()
    result = call(*inputs)
    return time.perf_counter() - start, result


def cold_open_build(realtime: bool) -> Iterator[Line]:
    example = models.open_minilm()
    with Process() as process, TemporaryDirectory() as cache:
        ours, theirs = process.call("benchmarks.latency:cold_open", example, cache, realtime)
    yield "First result of an open MiniLM, cold, with no service", "s", ours, ORT, theirs


def cold_open(example: models.Example, cache: str, realtime: bool) -> list[float]:
    os.environ.update(FUSERY_URL="", FUSERY_CACHE=cache)
    seconds = []
    for engine in (streams.on_fusery, streams.on_onnxruntime):
        with priority(realtime):
            start = time.perf_counter()
            engine(example, example.inputs)(example.inputs)
            seconds.append(time.perf_counter() - start)
    return seconds


def new_process(realtime: bool) -> Iterator[Line]:
    import fusery as fy

    example = models.minilm()
    with _service() as url, TemporaryDirectory() as folder:
        inputs, saved = Path(folder, "inputs.npz"), Path(folder, "minilm.fsy")
        np.savez(inputs, **example.inputs)
        settings = {"FUSERY_URL": url, "FUSERY_CACHE": str(Path(folder, "cache"))}
        client = fy.Client(url, cache_dir=settings["FUSERY_CACHE"])
        build = client.compile(fy.from_onnx(example.path, example.dims))
        client.tag("minilm:prod", build)
        build.save(saved)
        ways = [(FUSERY, "minilm:prod"), (FUSERY, saved), ("onnxruntime", example.path)]
        with priority(realtime):
            turns = [[_start(*way, inputs, settings) for way in ways] for _ in range(STARTS + 1)]
    *sources, theirs = ([*map(statistics.median, zip(*runs))] for runs in zip(*turns[1:]))
    for source, ours in zip(("a tag", "a file"), sources):
        np.testing.assert_allclose(ours[2], theirs[2], atol=1e-4)
        yield f"A new process's first MiniLM result, from {source}", "s", ours[0], ORT, theirs[0]
        yield "Its peak memory", "MiB", ours[1], ORT, theirs[1]


def _start(
    engine: str, model: str | Path, inputs: Path, settings: dict[str, str]
) -> tuple[float, float, float]:
    """Seconds from launch to result, MiB at the peak, and a value of the result."""
    command = [sys.executable, "-m", "benchmarks.first_result", engine, model, inputs]
    launched = time.time()
    printed = subprocess.check_output(command, env=os.environ | settings)
    done, peak, value = map(float, printed.split())
    return done - launched, peak / 1024, value


@contextmanager
def _service() -> Iterator[str]:
    """`fusery serve` on an empty folder. It is running once it has compiled something unrelated."""
    import fusery as fy
    from tests.servers import Fusery

    with TemporaryDirectory() as folder, Fusery("serve", Path(folder)) as service:
        service.client(Path(folder, "cache")).compile(fy.trace(np.negative, fy.Spec(1, "int8")))
        yield service.url


PARTS = {
    "call": tiny_call,
    "cold": cold_compiles,
    "first": first_jit,
    "open": cold_open_build,
    "start": new_process,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--realtime", action="store_true", help="for all but `cold` and `first`")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {', '.join(unknown)}: choose from {', '.join(PARTS)}")
    if arguments.realtime and not realtime_is_permitted():
        parser.error("--realtime needs Linux, and root or `ulimit -r 10`")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    print("| | Fusery | Peer | Fusery over peer |\n|---|---:|---:|---:|")
    for part in arguments.parts:
        for what, unit, ours, peer, theirs in PARTS[part](arguments.realtime):
            cells = (
                what,
                f"{ours:.3g} {unit}",
                f"{peer}, {theirs:.3g} {unit}",
                f"{ours / theirs:.2f}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
