"""Wrote the files beside it. It runs on the release that the folder is named for, not on main:

git worktree add /tmp/release f9e043d && make -C /tmp/release .venv/.installed-demo
/tmp/release/.venv/bin/python tests/released/f9e043d/write.py
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import fusery as fy
from fusery import nn
from fusery.graph import ops
from fusery.graph import primitives as p

HERE = Path(__file__).parent
PORT = 48213
URL = f"http://127.0.0.1:{PORT}"
TARGET = "x86-64-v2"  # which every x86-64 machine runs
RANDOM = np.random.default_rng(0)


def numbers(*shape):
    """Small whole numbers, whose sums and products are exact in any order."""
    return RANDOM.integers(-4, 5, shape).astype("float32")


def ranker(rows, w):
    return fy.trace(lambda x: {"scores": np.maximum(x @ w, 0)}, numbers(rows, 16))


def every_primitive():
    x, image = p.Input("x", fy.Spec((3, 4)))(), p.Input("image", fy.Spec((1, 2, 4, 4)))()
    filters = p.Input("filters", fy.Spec((2, 1, 3, 3)), weight=True)()
    order = p.ArgSort(1)(x)
    watched, ones = p.Watch()(x), ((1, 1), (1, 1))
    square = ops.matmul(watched, ops.transpose(p.StopGradient()(watched), (1, 0)))
    outputs = [
        p.Gradient()(watched, square, ops.full_like(square, 1)),
        ops.select(ops.compare("lt", x, 0), -x, ops.cast(ops.iota(x.shape, 1), "float32")),
        p.Bitcast(np.dtype("uint32"))(p.Scan("max", 1)(x)),
        ops.scatter("add", x, ops.gather(x, *ops.indices_along(order, 1)), ops.constant([2, 2, 0])),
        ops.concat([ops.pad(ops.flip(x, [0]), [1], [0]), ops.reduce("min", x, [1], True)], 1),
        p.Conv(*ones, *ones, (1, 1), groups=2)(image, filters),
        p.Conv(*ones, *ones, (1, 1))(image, ops.reshape(filters, (1, 2, 3, 3))),
        p.Pool("max", (2, 2), (2, 2), (1, 1), (0, 0), (0, 0))(image),
        p.Windows((2,), (1,), (1,))(x),
    ]
    return fy.Graph(outputs), {"x": x, "image": image, "filters": filters}


def write_graphs(client):
    primitives, inputs = every_primitive()
    state = fy.parameter("state", (5,), "float32")
    graphs = {
        "primitives": (primitives, {name: numbers(*x.shape) for name, x in inputs.items()}),
        "donation": (fy.Graph([state * 2], donated={0: state.node}), {"state": numbers(5)}),
    }
    facts = {}
    for name, (graph, values) in graphs.items():
        weights = {key: values.pop(key) for key in values.keys() & {"filters"}}
        run = client.compile(graph).load(weights=weights)
        results = run(**{key: value.copy() for key, value in values.items()})
        results = dict(zip(graph.output_names, results if len(graph.outputs) > 1 else [results]))
        (HERE / f"{name}.json").write_text(graph.to_json() + "\n")
        np.savez_compressed(HERE / f"{name}.npz", **values, **weights, **results)
        facts[name] = graph.hash
    return facts


def write_checkpoint():
    nn.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3), nn.Dropout(0.25), nn.Linear(3, 1))
    optimizer, x = nn.Adam(model, lr=0.05), numbers(8, 4)
    step = nn.training_step(model, optimizer, lambda model, x: (model(x) ** 2).mean())
    step(x), step(x)
    model.save(HERE / "model.safetensors")
    optimizer.save(HERE / "optimizer.safetensors")
    return {"x": x.tolist(), "next_losses": [float(step(x)), float(step(x))]}


@contextmanager
def serving(data):
    command = [sys.executable, "-m", "fusery", "serve", "--data", data, "--port", str(PORT)]
    with subprocess.Popen(command) as server:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{URL}/healthz"):
                break
            time.sleep(0.1)
        try:
            yield
        finally:
            server.terminate()


def record_a_winner(client, graph, store):
    """Noise decides whether a search finds one, so its second candidate is declared the winner."""
    from fusery.tuning.processors import cpu_model
    from fusery_registry.builds.tuning import BUILT_IN, Tuning, TuningKey
    from fusery_registry.stores import DirectoryStore

    result = client.tune(graph, 0.01, target=TARGET, concurrency=2)
    manifest = client.compile(graph, [TARGET]).variants[0].artifact(TARGET).manifest
    kernel, choices = result.kernels[0].kernel, result.trials[1].choices
    key = TuningKey(kernel, TARGET, BUILT_IN, manifest.options, cpu_model())
    Tuning(DirectoryStore(store)).set_best(key, manifest.toolchain, {"choices": choices})
    return kernel


def write_registry(folder):
    first, second = numbers(16, 16), numbers(16, 16)
    with serving(folder / "data"):
        client = fy.Client(URL, cache_dir=folder / "cache")
        shapes = [[ranker(rows, w) for rows in (2, 48)] for w in (first, second)]
        builds = [client.compile(graphs, [TARGET]) for graphs in shapes]
        old, new = (client.tag("search/ranker:prod", build) for build in builds)
        client.tag("search/ranker:gone", old)
        withdrawn = client.compile(ranker(3, first), [TARGET])
        client.tag("withdrawn", withdrawn)
        client.revoke(withdrawn, "wrong scores")
        kernel = record_a_winner(client, shapes[0][1], folder / "data" / "store")
        for words in (
            ["tag", "search/ranker:gone", "--delete"],
            ["keys", "--rotate"],
            ["pull", "search/ranker:prod", "-o", HERE / "release.fsy"],
        ):
            subprocess.run([sys.executable, "-m", "fusery", *words, "--url", URL], check=True)
        client.load("search/ranker:prod")
        client.compile(shapes[0][0], [TARGET, "aarch64"]).save(HERE / "build.fsy")
        keys = client._releases.keys()["keys"]
        entries = client._releases.history({})["entries"]
    np.savez_compressed(HERE / "ranker.npz", first=first, second=second)
    (HERE / "ranker.json").write_text(shapes[0][1].to_json() + "\n")
    pack(folder / "data" / "store", "registry")
    pack(folder / "cache", "cache")
    return {
        "url": URL,
        "keys": keys,
        "releases": [old.digest, new.digest],
        "build": builds[0].id,
        "tuned_kernel": kernel,
        "actions": [entry["action"] for entry in reversed(entries)],
    }


def write_local_cache(folder):
    client = fy.Client(cache_dir=folder)
    w = np.load(HERE / "ranker.npz")["first"]
    client.tag("ranker:local", client.compile(ranker(2, w), [TARGET]))
    pack(folder, "local_cache")


def pack(folder, name):
    def anonymous(member):
        member.uname = member.gname = ""
        return member

    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(folder, name, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FUSERY_CACHE": f"{scratch}/own", "USER": "tester", "LOGNAME": "tester"}
        facts = {"graphs": write_graphs(fy.Client()), "checkpoint": write_checkpoint()}
        facts |= write_registry(Path(scratch))
        write_local_cache(Path(scratch, "local"))
    (HERE / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
