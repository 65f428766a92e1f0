"""The tuner, through the service. Nothing here depends on which candidate is faster."""

import json
import threading

import numpy as np
import pytest

import fusery as fy
from fusery import schedule as fs
from fusery import targets
from fusery.cli import main
from fusery.errors import ArgumentError, TargetError
from fusery.service import calls
from fusery.tuning.processors import cpu_model
from fusery_registry.builds.tuning import BUILT_IN, Tuning, TuningKey
from fusery_registry.stores import DirectoryStore
from tests import gpus

FOREVER = 600


@pytest.fixture
def client(service, tmp_path):
    return service.client(tmp_path)


def product(rows):
    """Each test has a shape, and so records, of its own."""
    a, b = np.ones((rows, 16), np.float32), np.ones((16, 16), np.float32)
    return fy.trace(np.matmul, a, b)


def tiles(*sizes):
    return fs.define(
        lambda root: fs.tile(fs.match(root, "linalg.matmul"), [fs.knob("size", sizes)])
    )


def test_a_small_space_is_searched_in_full_and_then_not_again(client):
    events = []
    schedule = tiles(2, 4, -1)
    result = client.tune(
        product(24), FOREVER, schedule=schedule, on_event=events.append, trace=True
    )
    found = [(trial.index, trial.choices["size"], trial.status) for trial in result.trials]
    assert found == [(0, 2, "ok"), (1, 4, "ok"), (2, -1, "failed")]
    assert "got -1" in str(result.trials[2].error)
    assert result.kernels[0].exhausted

    assert (events[0]["type"], events[-1]["type"]) == ("search_start", "search_stop")
    for trial in result.trials:
        own = [event for event in events if event.get("index") == trial.index]
        assert (own[0]["type"], own[-1]["type"]) == ("candidate_start", "candidate_stop")
        assert {event["digest"] for event in own} == {trial.digest}
    names = {event.get("name") for event in events if event.get("index") == 1}
    assert {"transform.structured.tile_using_for", "one-shot-bufferize"} <= names
    stream = client.connection.ask(calls.GetEvents(result.job))["events"]
    assert [record["event"] for record in stream] == events

    again = client.tune(product(24), FOREVER, schedule=schedule)
    assert [trial.choices for trial in again.trials] == [{"size": 2}]  # the default, as a yardstick
    ones = np.ones((24, 16), np.float32)
    run = client.compile(product(24), schedule=result.schedule).load()
    np.testing.assert_array_equal(run(ones, ones[:16]), 16 * ones)
    assert client.compile(product(24), schedule="tuned").id == client.compile(product(24)).id


def test_a_search_starts_from_the_default_and_resumes(client):
    first = client.tune(product(96), budget_s=0.01, concurrency=2, on="client")
    default, neighbour = (trial.choices for trial in first.trials)
    assert default == first.kernels[0].default
    assert sum(default[name] != neighbour[name] for name in default) == 1
    assert all(trial.value > 0 for trial in first.trials)
    second = client.tune(product(96), budget_s=0.01, concurrency=2)
    assert second.trials[1].choices not in (default, neighbour)


def test_tuned_takes_the_best_known_for_any_model_with_that_kernel(client, service, tmp_path):
    graph, x = product(80), np.ones((80, 16), np.float32)
    usual = client.compile(graph, schedule="tuned")
    result = client.tune(graph, 0.01, concurrency=2, evaluator=lambda each: -each.index)
    [kernel] = result.kernels
    assert kernel.choices == result.trials[1].choices
    assert client.compile(graph, schedule="tuned").id == usual.id  # an evaluator's is not shared

    manifest = usual.variants[0].artifact().manifest
    key = TuningKey(kernel.kernel, manifest.target, BUILT_IN, manifest.options, cpu_model())
    Tuning(DirectoryStore(service.data / "store")).set_best(key, "any", {"choices": kernel.choices})
    assert (
        client.compile(graph, schedule="tuned").id
        == client.compile(graph, schedule=result.schedule).id
    )
    assert client.compile(graph).id == usual.id

    larger = fy.trace(lambda a, b, c: (a @ b, c + 1), x, x[:16], x[0])
    build = service.client(tmp_path / "other").compile(larger, schedule="tuned")
    assert build.variants[0].artifact().manifest.notes["scheduled"] == [kernel.kernel]
    np.testing.assert_array_equal(build.load()(x, x[:16], x[0])[0], 16 * x)


@pytest.mark.slow
def test_an_evaluator_and_a_selector_replace_ours(client):
    def evaluator(candidate):
        size = candidate.choices["size"]
        if size == 3:
            raise RuntimeError("no threes")
        if size == 4:
            candidate.cancelled.wait()
        return size, {"seconds": candidate.seconds()}

    def largest(trials):
        return max(trials, key=lambda trial: trial.value)

    how = {"schedule": tiles(1, 2, 3, 4), "evaluator": evaluator, "selector": largest}
    client.tune(product(12), FOREVER, **how | {"evaluator": lambda each: 0})  # compiles them
    result = client.tune(product(12), FOREVER, timeout_s=1, **how)
    assert [trial.status for trial in result.trials] == ["ok", "ok", "failed", "timeout"]
    assert result.trials[1].metadata["seconds"] > 0
    assert "no threes" in str(result.trials[2].error)
    assert result.kernels[0].choices == {"size": 2}


def test_a_running_evaluator_sees_cancellation_and_the_rest_never_run(client):
    cancel, seen = threading.Event(), []

    def evaluator(candidate):
        if candidate.index == 1:
            cancel.set()
            seen.append(candidate.cancelled.wait(30))
        return 1

    how = {"schedule": tiles(1, 2, 3, 4, 6), "concurrency": 3, "cancel": cancel}
    result = client.tune(product(12), FOREVER, evaluator=evaluator, **how)
    assert (result.cancelled, seen) == (True, [True])
    assert [trial.status for trial in result.trials] == ["ok", "cancelled", "cancelled"]
    assert client.connection.ask(calls.GetJob(result.job))["state"] == "cancelled"


@pytest.mark.parametrize("schedule", [None, tiles(2, 4)])
def test_a_search_that_is_cancelled_before_it_starts_has_a_result(client, schedule):
    cancel = threading.Event()
    cancel.set()
    result = client.tune(product(20), FOREVER, schedule=schedule, cancel=cancel)
    assert result.cancelled and result.speedup == 1 and str(result)


def test_a_candidate_that_compiles_too_slowly_times_out(client):
    result = client.tune(product(20), FOREVER, schedule=tiles(5), timeout_s=0.001)
    assert [trial.status for trial in result.trials] == ["timeout"]


ON_A_GPU = """
import sys, numpy as np, fusery as fy
url, cache, target = sys.argv[1:]
x = np.ones((20, 12), np.float32)
graph, client = fy.trace(lambda x: x @ x.T, x), fy.Client(url, cache_dir=cache)
second = lambda candidate: -candidate.index * candidate.run()
result = client.tune(graph, 0.01, target=target, concurrency=2, evaluator=second)
build = client.compile(graph, [target], result.schedule)
[kernel] = build.variants[0].artifact(target).manifest.kernels
assert kernel.notes["choices"] == result.trials[1].choices
print(*[trial.status for trial in result.trials], build.load(target)(x).mean())
"""


@pytest.mark.slow
def test_a_gpu_is_tuned_on_the_client(service, tmp_path):
    printed = gpus.run_python(ON_A_GPU, gpus.pocl(), service.url, tmp_path, "opencl")
    assert printed == "ok ok 12.0"


def test_bad_arguments_are_explained(client):
    with pytest.raises(ArgumentError, match="budget_s"):
        client.tune(product(8), budget_s=-1)
    with pytest.raises(ArgumentError, match="no argument 'budget'"):
        client.tune(product(8), budget=1)
    foreign = next(name for name in ("aarch64", "x86-64-v2") if name not in targets.runnable())
    with pytest.raises(TargetError, match="does not run on the worker or on the client"):
        client.tune(product(8), target=foreign)


def test_the_command_line_shows_before_and_after(service, tmp_path, capsys):
    model, saved = tmp_path / "model.json", tmp_path / "tuned.mlir"
    model.write_text(product(96).to_json())
    where = [str(model), "--url", service.url]
    assert not main(["tune", *where, "--budget", "0.01", "--concurrency", "1", "-o", str(saved)])
    header, kernel, total, _ = capsys.readouterr().out.splitlines()
    assert header.split()[:4] == ["kernel", "before", "µs", "after"]
    assert "matmul" in kernel
    assert total.startswith("in all")
    assert not main(["compile", *where, "--schedule", str(saved), "--json"])
    assert json.loads(capsys.readouterr().out)["targets"] == [targets.host()]
