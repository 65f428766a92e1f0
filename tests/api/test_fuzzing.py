"""Requests that nobody meant to send: valid ones mutated, and those that Schemathesis makes up."""

import copy
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from fusery.errors import FuseryError
from fusery.explain.pictures import graph_svg
from fusery.graph import Graph
from fusery.graph.anonymous import anonymize
from fusery.graph.node import PRIMITIVES
from fusery.service import calls
from fusery_registry.access.limits import Limits
from tests import deployments
from tests.compiler.properties.random_graphs import random_case
from tests.networks import affine, check_affine

ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**31, -(2**63), 10**30, 0.5, float("nan"), float("inf")),
    *("", "\0", "\ud800", "../..", "a" * 300, "0" * 64, "bool", "int8", "O", "V0", "cpu", "opencl"),
    *([], [0], [-1], [[]], [0, 0], [2**62, 4], {}, {"": None}),
]


def places(data):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


def mutated(document, rng):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2, 4])):
        found = list(places(document))
        if not found:
            break
        (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
        match rng.randrange(5), holder[key]:
            case 0, _:
                del holder[key]
            case 1, _:
                holder[key] = copy.deepcopy(other[other_key])
            case 2 | 3, int(number):
                holder[key] = number + rng.choice([-2, -1, 1, 2])
            case 2 | 3, str(name) if name in PRIMITIVES:
                holder[key] = rng.choice(list(PRIMITIVES))
            case 2, list(items):
                holder[key] = items + copy.deepcopy(items[-1:])
            case _:
                holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return document


@pytest.mark.parametrize("graphs", [10, pytest.param(600, marks=pytest.mark.slow)])
def test_the_graph_reader_raises_only_our_errors(graphs):
    rng, outcomes = random.Random(graphs), Counter()
    for seed in range(graphs):
        document = random_case(seed).graph.to_data()
        for _ in range(50):
            try:
                graph = Limits().read_graph(mutated(document, rng))
            except FuseryError as error:
                outcomes[error.code] += 1
                continue
            outcomes["read"] += 1
            assert Graph.from_data(anonymize(graph).data).hash == graph.hash
            assert graph_svg(graph).encode()
    assert {"read", "malformed", "invalid_graph", "shape_mismatch"} <= set(outcomes)


def bodies(graph):
    settings = {"options": {"fuse": False}, "place": {"matmul": "opencl"}, "schedule": None}
    shape = {"graph": graph.hash, "binding": graph.binding.to_data()}
    release = {
        **{"format": "fusery.release", "version": 1, "name": "m", "builds": ["0" * 64]},
        "variants": [shape | {"manifests": {"aarch64": "0" * 64}}],
        **{"weights": {"digest": "0" * 64, "bytes": 8}, "tied": {"a": "b"}},
    }
    job = {"kind": "tune", "target": "aarch64", "graph": graph.to_data(), "payload": settings}
    return {
        "POST /v1/builds": {"graphs": [graph.to_data()], "targets": ["aarch64"], **settings},
        "POST /v1/jobs": job,
        "PUT /v1/tags/m:prod": {"release": release, "expect": "none"},
    }


@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_no_mutated_request_fails_the_service(start, rounds):
    rng, http = random.Random(rounds), start(queue=10**6)
    for route, body in bodies(affine(3)).items():
        method, path = route.split()
        for _ in range(rounds):
            sent = mutated(body, rng)
            assert http.open(path, method=method, json=sent).status_code < 500, sent
    assert http.get("/jobs").status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("kind", [deployments.EMBEDDED, deployments.APART])
def test_schemathesis_finds_no_500(kind, tmp_path):
    with deployments.running(kind, tmp_path) as site:
        client = site.api.client()
        client.tag("model:prod", client.compile(affine(3)))
        token = client.connection.ask(calls.CreateToken("the fuzzer", "admin"))
        options = {
            "--checks": "not_a_server_error,response_schema_conformance,ignored_auth",
            "--header": f"Authorization: Bearer {token['token']}",
            "--exclude-path": "/v1/tokens/revoke",  # it would learn its own token's id
            "--max-examples": "25",
            "--phases": "coverage,fuzzing",
            "--seed": "1",
        }
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{site.api.url}/openapi.json", *(f"{k}={v}" for k, v in options.items())]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr
        assert '"level": "error"' not in site.api.log + site.worker.log
        check_affine(type(client)(site.api.url, token["token"]).compile(affine(5)), affine(5))
