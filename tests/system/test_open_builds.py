"""Open sizes through a service: builds, tags, files, explanations and pages."""

import json
import re
import urllib.request

import numpy as np
import pytest

import fusery as fy
from fusery import schedule as fs
from fusery.cli import main
from fusery.errors import (
    ArgumentError,
    FormatError,
    GraphError,
    LimitError,
    OutOfMemoryError,
    SizeError,
)
from fusery.graph import ops
from fusery.graph.primitives import Input
from fusery.sizes import text
from fusery_registry.access.limits import Limits
from tests.networks import positive_rows

X = np.float32([[1, 2, 3], [4, 5, 6], [-7, 8, 9]])


def check(run):
    doubled, head = run(X)
    assert doubled.tolist() == (2 * X).tolist() and head.tolist() == X[:2].tolist()
    with pytest.raises(SizeError, match=r"rows is 51, by axis 0 of 'x'"):
        run(np.ones((51, 3), "f4"))


def test_a_build_runs_from_a_tag_and_from_a_file(site, tmp_path, capsys):
    client, graph = site.client(), fy.Graph.from_json(positive_rows().to_json())
    build = client.compile(graph, options={"check": True})
    release = client.tag("open:prod", build)
    assert main(["pull", "open:prod", "-o", str(tmp_path / "open.fsy")]) == 0
    for run in (build.load(), fy.load("open:prod"), fy.load(tmp_path / "open.fsy")):
        check(run)
    labels = " ".join(kernel.label for kernel in run.profile())
    assert "kept" in labels and "d1" not in labels

    wider = client.compile(positive_rows(60))
    client.tag("open:next", wider)
    for words, dim in (("diff open:prod open:next", "rows"), (f"why {wider.id}", "d0")):
        capsys.readouterr()
        assert main(words.split()) == 0
        assert re.search(f"{dim}.*1..60", capsys.readouterr().out)
    for words in ("history open:prod", "verify", "gc --dry-run"):
        assert main(words.split()) == 0
    pages = {f"builds/{build.id}": "d0=1..50", f"releases/{release.reference}": "rows=1..50"}
    for path, bounds in pages.items():
        with urllib.request.urlopen(f"{site.url}/{path}") as page:
            assert bounds in page.read().decode()


def test_an_explanation_has_the_users_dims(site):
    explanation = site.client().explain(positive_rows())
    assert "open sizes: rows=1..50, kept=0..50" in str(explanation)
    assert "(12 * rows)" in explanation.text("memory")
    for shown in (explanation.text("fuse"), explanation.to_svg(), explanation.to_dot()):
        assert "f32[kept,3]" in shown and "[d0" not in shown
    assert json.loads(json.dumps(explanation.to_data()))["dims"]["rows"] == [1, 50]


@pytest.mark.parametrize("target", ["host", "opencl"])
def test_kernels_that_only_check_sizes_are_explained(site, target):
    graph = fy.trace(np.add, fy.Spec(fy.Dim("n", 9)), fy.Spec(fy.Dim("m", 8)))
    explanation = site.client().explain(graph, [target])
    assert not explanation.kernels[0].computes
    assert "f32[m] = add" in explanation.to_svg() and "(4 * n)" in explanation.text("memory")


def test_a_gpu_is_not_tuned_with_open_sizes(site):
    with pytest.raises(ArgumentError, match="tune at fixed sizes"):
        site.client().tune(positive_rows(), 1, target="opencl")


def test_what_could_never_run_is_refused_by_name(site):
    n, m = fy.Dim("n", 2**30), fy.Dim("m", 4)
    with pytest.raises(GraphError, match="no input's shape says what m is"):
        site.client().compile(fy.Graph([Input("x", fy.Spec(m * n))() * 2]))
    assert not site.requests
    with pytest.raises(OutOfMemoryError, match="lower the max of n "):
        site.client().compile(fy.Graph([ops.iota((n, n), 0)], [Input("x", fy.Spec(n))()]))


def test_sizes_that_explode_are_refused():
    dims = {name: [1, 2**40] for name in "abcdefgh"}
    with pytest.raises(FormatError, match="is not a size"):
        text.from_data({"size": "a" + "".join(f" % (b + {k})" for k in range(60)), "dims": dims})
    data = fy.Graph([Input("x", fy.Spec(3))()]).to_data()
    power = "(a - b + c - d + e) * (f - g + h - a) * (b - c + d)"
    size = {"size": f"min({power}, {power} // 7 + a * b)", "dims": dims}
    data["nodes"][0]["attributes"]["spec"]["shape"] = [size]
    with pytest.raises(LimitError, match="FUSERY_MAX_SIZE_STEPS"):
        Limits(size_steps=10_000).read_graph(data)


@pytest.mark.parametrize("on", ["worker", "client"])
def test_a_tuned_build_serves_every_size(site, on):
    client, graph = site.client(), fy.Graph([Input("x", fy.Spec((fy.Dim("n", 900), 40)))() * 2])
    with pytest.raises(SizeError, match="n is 901"):
        client.tune(graph, 0.1, sizes={"n": 901})
    result = client.tune(graph, 0.1, concurrency=2, on=on, sizes={"n": 100})
    assert [trial.status for trial in result.trials] == ["ok", "ok"]
    assert "d0" not in result.kernels[0].label
    run = client.compile(graph, schedule="tuned").load()
    assert all(run(np.ones((n, 40), "f4")).sum() == 80 * n for n in (1, 37, 900))


@pytest.mark.slow
def test_a_leader_is_raced_at_other_sizes_too(site):
    @fs.define
    def script(root):
        tile, *_ = fs.tile(fs.match(root), [16])
        fs.alternatives("vectorize", None, lambda: fs.vectorize(tile, [16]))

    graph = fy.trace(np.tanh, fy.Spec((fy.Dim("n", 900), 64)))
    events = []
    site.client().tune(graph, 60, schedule=script, on="client", on_event=events.append)
    [best] = [event["best"] for event in events if event["type"] == "kernel_stop"]
    assert best["choices"] == {"vectorize": 1} and "elsewhere" in best["metadata"]
