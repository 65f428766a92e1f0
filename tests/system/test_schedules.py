"""Users' schedules, through the service."""

import json

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.cli import main
from fusery.errors import ScheduleError, SilenceableError
from tests.scheduling import EVERY_KERNEL, MATCH, MATMUL, TILE_AND_VECTORIZE, script, tiling

A, B = np.random.default_rng(6).standard_normal((2, 64, 64), np.float32)
GRAPH = fy.trace(lambda a, b: (a @ b, np.exp(a[:5]).sum(1)), A, B)


@pytest.fixture
def client(service, tmp_path):
    return service.client(tmp_path)


def notes(build, target=None):
    return build.variants[0].artifact(target).manifest.notes


def test_a_selection_is_a_build_of_its_own_whatever_its_spelling(client):
    schedule = fy.Schedule.from_file(TILE_AND_VECTORIZE, client=client)
    first, second, *_ = candidates = schedule.enumerate()
    assert (len(candidates), second) == (6, {"tile_size": 8, "vectorize": 1})
    usual = client.compile(GRAPH)
    build = client.compile(GRAPH, schedule=schedule.resolve(second))
    assert (build.cached, build.kernels_compiled) == (False, 1)  # the other kernel is the default's
    assert notes(build)["check"] == "passed"
    np.testing.assert_allclose(build.load()(A, B)[0], A @ B, atol=1e-4)

    respelled = fy.Schedule(f"// the same\n\n{schedule.text}", client=client).resolve(second)
    for form in respelled, respelled.bytecode, respelled.text.replace("\n", "\r\n"):
        again = client.compile(GRAPH, schedule=form)
        assert (again.cached, again.id) == (True, build.id)
    other = client.compile(GRAPH, schedule=schedule.resolve(first))
    assert len({usual.id, build.id, other.id}) == 3

    kernels = client.compile(fy.trace(np.matmul, A, B)).variants[0].artifact().manifest.kernels
    assert not any(kernel.notes.get("scheduled") for kernel in kernels)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "uint8"])
def test_long_and_short_sorts_under_a_script(client, dtype):
    def sorts(x):
        return np.sort(x), np.argsort(x, kind="stable"), np.argsort(x, 0, kind="stable")

    x = np.random.default_rng(0).uniform(0, 200, (3, 1000)).astype(dtype)
    build = client.compile(fy.trace(sorts, x), schedule=EVERY_KERNEL)
    assert len(notes(build)["scheduled"]) == len(build.variants[0].artifact().manifest.kernels)
    for ours, theirs in zip(build.load()(x), sorts(x), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_manifest_says_when_the_worker_could_not_check(client):
    foreign = next(name for name in ("aarch64", "x86-64-v2") if name not in targets.runnable())
    build = client.compile(fy.trace(np.matmul, A, B), [foreign], script(tiling([8])))
    assert notes(build, foreign)["check"] == f"not checked: the worker cannot run {foreign}"


def test_a_schedule_that_matches_nothing_warns_and_changes_nothing(client):
    client.compile(GRAPH)
    with pytest.warns(RuntimeWarning, match="matches no kernel"):
        build = client.compile(GRAPH, schedule=script(tiling([8]).replace("matmul", "conv_2d")))
    assert build.kernels_compiled == 0


def test_diagnostics_cross_http(client):
    failing = fy.Schedule(
        script(MATCH, "transform.split_handle %m : (!op) -> (!op, !op)"), client=client
    )
    for attempt in lambda: failing.apply(MATMUL), lambda: client.compile(GRAPH, schedule=failing):
        with pytest.raises(SilenceableError) as raised:
            attempt()
        assert raised.value.where == "schedule:6:1"
        assert "2 payloads" in raised.value.diagnostics[0]["message"]


ABORTS = [  # a tile size too many, which MLIR only finds with an assertion
    MATCH,
    "transform.structured.fuse %m tile_sizes [4, 4, 0, 4] : (!op) -> (!op, !op, !op, !op)",
]
PADS_WITH_ONES = [
    MATCH,
    """transform.structured.pad %m pad_to_multiple_of [5] {padding_dimensions = [2],
        padding_values = [1.0 : f32, 1.0 : f32, 0.0 : f32]} : (!op) -> (!op, !op, !op)""",
]
DOUBLING = [
    "%h0 = transform.merge_handles %root, %root : !op",
    *(f"%h{i + 1} = transform.merge_handles %h{i}, %h{i} : !op" for i in range(7)),
    "transform.foreach %h7 : !op { ^bb0(%a: !op): transform.foreach %h7 : !op { ^bb0(%b: !op):",
    "transform.foreach %h7 : !op { ^bb0(%c: !op): transform.verify %c : !op } } }",
]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["transform.print"], "transform.print is not allowed"),
        ([tiling([-1])], "got -1"),
        (
            [TILE_AND_VECTORIZE.read_text().splitlines()[6].replace("!size", "!p")],
            "nothing is selected",
        ),
        (ABORTS, "under this schedule, the compiler crashed"),
        (PADS_WITH_ONES, "disagrees with the reference"),
        pytest.param(DOUBLING, "busy too long", marks=pytest.mark.slow),
    ],
)
def test_a_bad_script_fails_its_job_alone(client, lines, message):
    with pytest.raises(ScheduleError, match=message):
        client.compile(GRAPH, schedule=script(*lines))
    assert client.compile(GRAPH).targets


def test_the_command_line_chooses_and_checks(service, tmp_path, capsys):
    model = tmp_path / "model.json"
    model.write_text(GRAPH.to_json())
    command = ["compile", str(model), "--url", service.url, "--json"]
    choices = ["--choose", "tile_size=8", "--choose", "vectorize=1"]
    assert not main([*command, "--schedule", str(TILE_AND_VECTORIZE), *choices, "--check"])
    resolved = fy.Schedule.from_file(TILE_AND_VECTORIZE, client=service.client()).resolve(
        {"tile_size": 8, "vectorize": 1}
    )
    build = service.client().compile(GRAPH, schedule=resolved, options={"check": True})
    assert build.id == json.loads(capsys.readouterr().out)["id"]
    assert all(each.notes["checked"] for each in build.variants[0].artifact().manifest.kernels)

    assert main([*command, "--schedule", str(TILE_AND_VECTORIZE)])
    printed = capsys.readouterr()
    assert "--choose tile_size=VALUE" in printed.out + printed.err
