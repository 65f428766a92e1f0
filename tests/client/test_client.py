"""`Client`, with no server and against a running service."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusery as fy
from fusery.errors import (
    ArgumentError,
    IntegrityError,
    OutOfRangeError,
    TargetError,
    UnavailableError,
)
from fusery.graph import ops, origin
from fusery.graph.anonymous import anonymize
from fusery.graph.primitives import Input
from tests.networks import affine, branches, check_affine, lookup
from tests.private_service import flip_a_byte
from tests.servers import free_port


@pytest.fixture(params=["no server", "service"])
def client(request, tmp_path):
    url = request.getfixturevalue("service").url if request.param == "service" else None
    return fy.Client(url, cache_dir=tmp_path)


def test_a_second_compile_is_a_hit_whatever_the_names_and_weights(client):
    first_graph = affine(101)
    first = client.compile(first_graph)
    assert (first.cached, first.kernels_compiled) == (False, 1)
    check_affine(first, first_graph)

    w, b = first_graph.weights.values()
    second_graph = affine(101, names=("input", "b", "w"), weights={"b": w + 1, "w": b - 1})
    second = client.compile(second_graph)
    assert (second.id, second.cached, second.kernels_compiled) == (first.id, True, 0)
    check_affine(second, second_graph)
    x = np.ones(101, np.float32)
    np.testing.assert_array_equal(second.load(weights={"w": x})(input=x), w + 1 + x)


def test_an_edit_compiles_only_the_kernels_that_it_touches(client):
    sizes = [103, 104, 105]
    assert client.compile(branches(sizes)).kernels_compiled == 3
    edited = client.compile(branches(sizes, ["neg", "abs", "neg"]))
    assert (edited.cached, edited.kernels_compiled) == (False, 1)
    xs = [np.linspace(-2, 2, size, dtype=np.float32) for size in sizes]
    for result, fn, x in zip(edited.load()(*xs), [np.negative, np.abs, np.negative], xs):
        np.testing.assert_array_equal(result, fn(x) * x)


def test_options_and_targets_are_part_of_the_key(client):
    graph = affine(107)
    plain = client.compile(graph)
    unfused = client.compile(graph, options={"fuse": False})
    both = client.compile(graph, targets=["host", "arm64-macos"])
    assert len({plain.id, unfused.id, both.id}) == 3
    assert (unfused.kernels_compiled, both.kernels_compiled) == (2, 1)
    assert both.load().target == plain.targets[0]
    assert both.variants[0].artifact("arm64-macos").manifest.platform == "darwin-arm64"


def test_submit_gives_a_job_to_wait_for(client):
    graph = affine(109)
    job = client.submit(graph)
    build = job.wait()
    assert (job.state, job.id) == ("done", build.id)
    check_affine(build, graph)


def test_a_damaged_cache_heals(client, tmp_path):
    graph = affine(113)
    check_affine(client.compile(graph), graph)
    for pattern in ["downloads/*", "blobs/*/*", "artifacts/*/*/*", "builds/*", "**/*"]:
        for path in filter(Path.is_file, tmp_path.glob(pattern)):
            flip_a_byte(path)
        check_affine(client.compile(graph), graph)


def test_a_damaged_blob_on_the_service_is_not_loaded(service, tmp_path):
    build = service.client(tmp_path).compile(affine(127))
    digest = build.variants[0].artifact().manifest.blobs["library"]
    (service.data / "store" / "blobs" / digest[:2] / digest).write_bytes(b"something else")
    with pytest.raises(IntegrityError, match="does not match its digest"):
        build.load()


def test_no_name_weight_or_source_line_reaches_the_service(service, monkeypatch):
    marker = np.full(131, 1234.5678, np.float32)
    graph = affine(
        131, ("secret_x", "secret_w", "secret_b"), dict.fromkeys(["secret_w", "secret_b"], marker)
    )
    client, sent = service.client(), []
    pool = client.connection.service._pool
    request = pool.request
    monkeypatch.setattr(pool, "request", lambda *a, **k: sent.append(k["json"]) or request(*a, **k))
    check_affine(client.compile(graph), graph)
    traffic = json.dumps(sent)
    assert '"nodes"' in traffic
    assert len(traffic) < 2000
    assert "secret" not in traffic
    assert "networks.py" not in traffic


def test_equal_graphs_are_uploaded_alike_and_errors_name_the_users_line():
    x = Input("x", fy.Spec((2,)))()
    with origin("model.py:7"):
        shared = ops.unary("exp", x)
    once, twice = fy.Graph([shared + shared]), fy.Graph([shared + ops.unary("exp", x)])
    anonymous = anonymize(once)
    assert anonymous.data == anonymize(twice).data
    assert fy.Graph.from_data(anonymous.data).hash == once.hash
    problem = ArgumentError("bad", where="node #1").to_problem()
    assert anonymous.error(problem).where == "model.py:7"


def test_a_hit_in_a_new_process_starts_no_compiler(tmp_path):
    fy.Client(cache_dir=tmp_path).compile(affine(137))
    script = f"""if True:
        import sys
        import fusery as fy
        from tests.networks import affine, check_affine
        started = []
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        build = fy.Client(cache_dir={str(tmp_path)!r}).compile(affine(137))
        check_affine(build, affine(137))
        assert build.cached and not started
        assert not {{"mlir", "celery", "boto3", "flask", "urllib3"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def compile_affine(size):
    check_affine(fy.Client().compile(affine(size)), affine(size))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_compile():
    compile_affine(139)
    child = multiprocessing.get_context("fork").Process(target=compile_affine, args=(149,))
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_bad_calls_are_explained():
    run = fy.Client().compile(lookup(10)).load()
    np.testing.assert_array_equal(run(np.array([0, 9, -1]))[:, 0], [0, 36, 36])
    with pytest.raises(OutOfRangeError, match="ids"):
        run(np.array([0, 10, 1]))
    with pytest.raises(fy.FuseryError, match=r"ids.*\[3\]"):
        run(np.array([0, 1]))
    with pytest.raises(fy.FuseryError, match="ids"):
        run(np.zeros(3, np.float32))


def test_bad_requests_are_explained_before_anything_is_sent():
    client = fy.Client(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(TargetError, match=r"(?s)unknown target 'vax'.*x86-64-v3"):
        client.compile(affine(3), targets=["vax"])
    with pytest.raises(ArgumentError, match="expected a Graph, not function"):
        client.compile(affine)
    with pytest.raises(ArgumentError, match="no option 'fast'"):
        client.compile(affine(3), options={"fast": True})
    with pytest.raises(UnavailableError, match=r"(?s)cannot reach .*refused.*fusery serve"):
        client.compile(affine(3))
    with pytest.raises(ArgumentError, match="not the URL of a service"):
        fy.Client("localhost:8000").compile(affine(3))
