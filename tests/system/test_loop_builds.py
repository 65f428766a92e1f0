"""Loops through a service: tags, files, exports, explanations, profiles, schedules and tuning."""

import numpy as np
import pytest

import fusery as fy
from fusery import schedule as fs
from fusery.cli import main
from fusery.graph import control, ops
from fusery.graph.interpreter import interpret
from tests.compiler.loops import CASES, build
from tests.compiling import artifact_of, check_results
from tests.scheduling import EVERY_KERNEL

GRAPH, ARGUMENTS = build(*CASES["recurrence"], weights=[1])


def check(run):
    with pytest.raises(IndexError, match=r"(?s)loops\.py:\d+.*index 7 is out of range"):
        run(np.array(8), *ARGUMENTS)
    check_results(run(np.array(7), *ARGUMENTS), interpret(GRAPH, np.array(7), *ARGUMENTS))


def test_a_build_runs_from_a_tag_and_from_a_file(site, tmp_path):
    client = site.client()
    built = client.compile(GRAPH, options={"check": True})
    client.tag("loop:prod", built)
    assert main(["pull", "loop:prod", "-o", str(tmp_path / "loop.fsy")]) == 0
    for run in (built.load(), fy.load("loop:prod"), fy.load(tmp_path / "loop.fsy")):
        check(run)

    def product(count):
        rows = run.profile(np.array(count), *ARGUMENTS)
        return sum(row.seconds for row in rows if "matmul" in row.label)

    assert product(0) == 0 < product(7)

    explanation = client.explain(GRAPH)
    assert "each call, in a loop): matmul" in str(explanation)
    assert "\n    %" in explanation.text("simplify")
    assert explanation.text() and explanation.to_dot() and explanation.to_svg()


def with_lists(x, k):
    sums, table, errors = [x[0]], [[0] * 2 for _ in range(40)], []
    for i in range(40):
        sums.append(sums[-1] / 2 + x[i])
        table[i][i % 2] = i
    for i in range(40):
        errors.append(x[i] - sums[i])
    return sums[k], table, errors


def test_lists_in_loops_run_from_a_tag_and_from_a_file(site, tmp_path):
    x, client = np.sin(np.arange(40.0)), site.client()
    graph = fy.trace(with_lists, x, np.int64(0))
    assert sum(isinstance(node.op, control.Loop) for node in graph.nodes) >= 2
    built = client.compile(graph)
    client.tag("lists:prod", built)
    built.save(tmp_path / "lists.fsy")
    for run in (built.load(), fy.load("lists:prod"), fy.load(tmp_path / "lists.fsy")):
        results = run(x, -2)
        assert [type(each) for each in results[1:]] == [list, list]
        for result, expected in zip(results, with_lists(x, -2), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-12)
        with pytest.raises(IndexError, match=r"test_loop_builds\.py:\d+"):
            run(x, 41)


def test_only_a_manifest_with_jumps_needs_their_version():
    unrolled = build(lambda _, x: [x * 2], (3,))[0]
    assert [artifact_of(x).manifest.encode()["version"] for x in (unrolled, GRAPH)] == [1, 3]


@pytest.mark.slow
def test_a_script_and_the_tuner_reach_the_kernels_of_a_loop(service, tmp_path):
    client = service.client(tmp_path)
    tiled = fs.define(lambda root: fs.tile(fs.match(root, "linalg.matmul"), [2]))
    for schedule in (tiled, EVERY_KERNEL):
        built = client.compile(GRAPH, schedule=schedule)
        assert any(x.notes.get("scheduled") for x in built.variants[0].artifact().manifest.kernels)
        check(built.load())
    assert "matmul" in client.tune(GRAPH, 0.1).kernels[0].label
    whole = client.tune(GRAPH, 0.1, scope="model", concurrency=1)
    assert {trial.status for trial in whole.trials} == {"ok"}
    check(client.compile(GRAPH, schedule="tuned").load())


def test_quantising_says_what_it_leaves_in_a_loop():
    def layers(n, x, first, second):
        start = ops.matmul(x, first)
        return control.loop(lambda _, h: (True, ops.matmul(h, second) / 9), [start], n)

    graph, (x,) = build(layers, (2, 256), (256, 256), (256, 256), weights=[1, 2])
    with pytest.warns(UserWarning, match="a loop or a branch multiplies by is not made int8: 'x2'"):
        narrow = fy.quantize(graph, "int8")
    assert {"x1.codes", "x2"} <= set(narrow.weights)
    check_results(interpret(narrow, np.array(2), x), interpret(graph, np.array(2), x), 0.05)
