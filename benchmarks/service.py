"""Cache hits while compiles run: python -m benchmarks.service [--s3] [--seconds 10]

It starts a service that needs tokens. Several connections ask for built graphs as fast as they are
answered, while other clients keep every slot of the worker compiling. All share this machine.

The API replays its answer to a request that it has just had. The last row, which has no goal, shows
a hit without that: its requests differ in their trailing spaces.
"""

import argparse
import itertools
import json
import selectors
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing import Value, get_context
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

import fusery as fy
from fusery.service import calls
from fusery.service.http import HttpService
from tests.servers import Fusery, Minio, Redis

GRAPHS, CONNECTIONS, COMPILERS = 20, 8, 2
LEAST_RATE, MOST_P99_MS = 1000, 50
TARGET = fy.targets.host()


def layer(width: int) -> fy.Graph:
    """Each width has kernels of its own."""
    return fy.trace(lambda x, w: np.tanh(x @ w).sum(-1), fy.Spec((8, 32)), fy.Spec((32, width)))


def keep_compiling(url: str, token: str, first: int, done: Any) -> None:
    with tempfile.TemporaryDirectory() as cache:
        client = fy.Client(url, token, cache)
        for width in itertools.count(first, COMPILERS):
            assert not client.compile(layer(width)).cached
            with done.get_lock():
                done.value += 1


def hits(url: str, turns: Iterator[bytes], seconds: float) -> Iterator[float]:
    """The time that each takes. An HTTP library would cost as much as the service does."""
    address, end = urlsplit(url), time.perf_counter() + seconds
    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        for _ in range(CONNECTIONS):
            connection = socket.create_connection((address.hostname, address.port or 80))
            state = {"sent": time.perf_counter(), "answer": b""}
            selector.register(connections.enter_context(connection), selectors.EVENT_READ, state)
            connection.sendall(next(turns))
        while time.perf_counter() < end:
            for key, _ in selector.select():
                key.data["answer"] += key.fileobj.recv(1 << 16)
                if key.data["answer"].endswith(b"}\n"):
                    assert b'"cached":true' in key.data["answer"], key.data["answer"]
                    yield time.perf_counter() - key.data["sent"]
                    key.data.update(sent=time.perf_counter(), answer=b"")
                    key.fileobj.sendall(next(turns))


def request(token: str, graph: Any, spaces: int = 0) -> bytes:
    body = json.dumps({"graph": graph, "targets": [TARGET]}) + " " * spaces
    headers = "Host: localhost", f"Authorization: Bearer {token}", "Content-Type: application/json"
    lines = "POST /v1/builds HTTP/1.1", *headers, f"Content-Length: {len(body)}", "", body
    return "\r\n".join(lines).encode()


def start(folder: Path, s3: bool, running: ExitStack) -> str:
    settings = {}
    if s3:
        redis, minio = (running.enter_context(kind(folder)) for kind in (Redis, Minio))
        settings = {"FUSERY_BROKER": redis.url, "FUSERY_STORE": f"s3://{minio.BUCKET}/benchmark"}
        settings |= minio.settings
    return running.enter_context(Fusery("serve", folder, settings=settings)).url


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", action="store_true", help="on Redis and MinIO")
    parser.add_argument("--seconds", type=float, default=10, help="for each kind of request")
    arguments, met = parser.parse_args(), True
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        url = start(folder, arguments.s3, running)
        token = HttpService(url, None).ask(calls.CreateToken("benchmark", "build"))["token"]
        graphs = [layer(width) for width in range(1, GRAPHS + 1)]
        fy.Client(url, token, folder / "cache").compile(graphs)

        context = get_context("fork")
        done = Value("i", 0)
        for first in range(GRAPHS + 1, GRAPHS + 1 + COMPILERS):
            compiler = context.Process(target=keep_compiling, args=(url, token, first, done))
            compiler.start()
            running.callback(compiler.kill)

        kinds = {
            "by hash": [request(token, graph.hash) for graph in graphs],
            "with the graph": [request(token, graph.to_data()) for graph in graphs],
            "by hash, never replayed": [
                request(token, graph.hash, spaces) for spaces in range(1, 500) for graph in graphs
            ],
        }
        print("| Request | Hits a second | Median | p99 | Builds meanwhile |")
        print("|---|---|---|---|---|")
        for name, spellings in kinds.items():
            requests = itertools.cycle(spellings)
            list(hits(url, requests, 1))
            before = done.value
            times = [1000 * each for each in hits(url, requests, arguments.seconds)]
            rate, p99 = len(times) / arguments.seconds, statistics.quantiles(times, n=100)[-1]
            median, built = statistics.median(times), done.value - before
            print(f"| {name} | {rate:,.0f} | {median:.1f} ms | {p99:.1f} ms | {built} |")
            if len(spellings) == GRAPHS:
                met = met and rate >= LEAST_RATE and p99 < MOST_P99_MS and built > 0
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
