"""The search of a whole model, through the service. A rigged clock says which choices are fast."""

import os
import threading
import time

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.cli import main
from fusery.errors import ArgumentError, FuseryError, ScheduleError, WaitError
from fusery.options import Options
from fusery.runtime import Program
from fusery.schedule.source import EMPTY
from fusery.service.cache import blob_path
from fusery.tuning import model_bench, session
from fusery.tuning.processors import cpu_model
from fusery_registry.builds.tuning import WHOLE_MODEL, TuningKey

TARGET, FOREVER = targets.host(), 600
RANDOM = np.random.default_rng(0)


@pytest.fixture
def client(service, tmp_path):
    return service.client(tmp_path)


@pytest.fixture(autouse=True)
def whole_at_any_budget(monkeypatch):
    monkeypatch.setattr(session, "MODEL_BUDGET_S", 0)


def layer(rows):
    """Each test has a shape, and so records, of its own."""
    x, w = fy.Spec((rows, 24), "float32"), RANDOM.standard_normal((24, 16), np.float32)
    return fy.trace(lambda x: np.tanh(x @ w), x), w


def rig(monkeypatch, seconds):
    """A product takes what `seconds` makes of the manifest and the shape of the first input."""
    timed = Program.timed

    def rigged(program, values):
        call, each = timed(program, values), seconds(program.manifest, values[0].shape)
        steps = [each * 1e9 if "matmul" in step.label else 1 for step in program.manifest.run]
        return lambda: (call()[0], np.array(steps))

    monkeypatch.setattr(Program, "timed", rigged)
    monkeypatch.setattr(model_bench, "in_turns", lambda turns, *_: [[turn()] for turn in turns])


def unrolls(manifest):
    return any(x.notes["choices"].get("unroll_0") == 2 for x in manifest.kernels)


def is_decided(manifest, name):
    return any(key.startswith(name) for key in manifest.notes.get("decisions", ()))


@pytest.mark.slow
def test_what_is_faster_is_found_shared_and_shipped(client, service, tmp_path, monkeypatch):
    def seconds(manifest, shape):
        return (1 - 0.8 * is_decided(manifest, "copy_a")) * (1 - 0.2 * unrolls(manifest))

    rig(monkeypatch, seconds)
    (graph, w), x = layer(40), RANDOM.standard_normal((40, 24), np.float32)
    usual = client.compile(graph).id
    result = client.tune(graph, FOREVER, inputs=(x,))
    assert result.scope == "model"
    assert result.speedup == pytest.approx(1 / 0.2 / 0.8)
    assert result.kernels[0].exhausted
    assert "copy_a: 40 x 24 @ 24 x 16 float32, b fixed = True" in str(result)

    other = service.client(tmp_path / "other")
    build = other.compile(graph, schedule="tuned")
    assert build.id == client.compile(graph, schedule=result.schedule).id != usual
    assert client.compile(graph).id == usual
    build.save(tmp_path / "tuned.fsy")
    other.tag("tuning/layer:fast", build)
    for run in fy.load(tmp_path / "tuned.fsy"), other.load("tuning/layer:fast"):
        assert is_decided(run.manifest, "copy_a")
        np.testing.assert_allclose(run(x), np.tanh(x @ w), atol=1e-5)
    assert "in place of false" in other.explain(graph, schedule="tuned").text("decisions")

    again = client.tune(graph, FOREVER, inputs=(x,))  # has nothing left to try
    assert [each.choices for each in again.trials[1:]] == [result.kernels[0].choices] * 2

    rig(monkeypatch, lambda manifest, shape: 1 + len(manifest.notes.get("decisions", ())))
    assert client.tune(graph, 0.01, inputs=(x,)).speedup == 1
    assert client.compile(graph, schedule="tuned").id == usual


@pytest.mark.slow
def test_what_is_much_slower_at_other_sizes_is_not_kept(client, monkeypatch):
    def seconds(manifest, shape):
        return (0.1 if shape[0] == 30 else 2) if is_decided(manifest, "copy_a") else 1

    rig(monkeypatch, seconds)
    graph, _ = layer(fy.Dim("n", max=200))
    result = client.tune(graph, FOREVER, sizes={"n": 30})
    assert any(trial.score < 0.5 for trial in result.trials if trial.status == "ok")
    assert not any(key.startswith("copy_a") for key in result.kernels[0].choices)


def test_a_short_search_tries_decisions_and_leaves_the_default(
    service, tmp_path, capsys, monkeypatch
):
    rig(monkeypatch, lambda manifest, shape: 1)
    model, inputs, saved = (tmp_path / name for name in ("model.json", "x.npz", "tuned.mlir"))
    x = np.ones((20, 12), np.float32)
    model.write_text(fy.trace(lambda x: x @ x.T, x).to_json())
    np.savez(inputs, x=x)
    how = ["--budget", "0.01", "--concurrency", "1", "-i", str(inputs), "-o", str(saved)]
    assert not main(["tune", str(model), "--url", service.url, *how])
    assert capsys.readouterr().out.startswith("1.00× from 2 trials")
    assert "fusery.decisions" not in saved.read_text()


def test_a_schedule_answers_decisions_for_its_own_target(client):
    (graph, w), x = layer(48), np.ones((48, 24), np.float32)
    key, empty = "swap: 48 x 24 @ 24 x 16 float32, b fixed", fy.Schedule(EMPTY, client=client)
    run = client.compile(graph, schedule=empty.for_kernels({}, "host", {key: True})).load()
    assert run.manifest.notes["decisions"] == {key: True}
    np.testing.assert_allclose(run(x), np.tanh(x @ w), atol=1e-5)
    with pytest.raises(ScheduleError, match=r"choose from \[False, True\]"):
        client.compile(graph, schedule=empty.for_kernels({}, TARGET, {key: "yes"}))
    with pytest.warns(RuntimeWarning, match="matches no kernel"):
        client.compile(graph, schedule=empty.for_kernels({}, "opencl", {key: True}))


def test_explain_refuses_a_knob_that_is_not_on_offer(client):
    graph, empty = layer(48)[0], fy.Schedule(EMPTY, client=client)
    choices = {client.explain(graph).kernels[-1].hash: {"block_0": 0}}
    with pytest.raises(ScheduleError, match=r"'block_0' is one of .*, not 0"):
        client.explain(graph, schedule=empty.for_kernels(choices))


def test_what_rules_out_the_whole_model_is_named(client):
    graph, x = layer(8)[0], np.ones((8, 24), np.float32)
    for how, cause in [
        ({"scope": "model", "target": "opencl"}, "with a GPU target"),
        ({"inputs": (x,), "on": "worker"}, 'with on="worker"'),
        ({"scope": "all"}, 'scope is "model" or "kernels"'),
        ({"inputs": x}, r"write inputs=\(x,\)"),
        ({"inputs": {"y": x}}, "there is no input 'y'"),
        ({"inputs": (x[:4],)}, r"\[4,24\]"),
    ]:
        with pytest.raises(FuseryError, match=cause):
            client.tune(graph, 1, **how)
    with pytest.raises(ArgumentError, match="give inputs or sizes"):
        client.tune(layer(fy.Dim("n", max=9))[0], 1, inputs=(x,), sizes={"n": 8})


@pytest.mark.slow
def test_a_model_that_fails_on_made_up_inputs_has_its_kernels_tuned(client):
    graph = fy.trace(lambda x, i: x[i - 9] @ x.T, fy.Spec((8, 16), "float32"), np.ones(4, int))
    with pytest.warns(UserWarning, match="tuning kernels one by one"):
        assert client.tune(graph, 0.01, concurrency=1).scope == "kernels"
    with pytest.raises(FuseryError, match="pass real ones"):
        client.tune(graph, 0.01, scope="model")


def test_a_search_shares_the_kernels_of_the_default_build(site):
    client, graph = site.client(), layer(56)[0]
    client.tune(graph, 0.01, concurrency=1)
    keys = [item.key.split("/") for item in site.store.list("kernels")]
    assert len({config for _, _, schedule, config in keys if schedule == "default"}) == 1


def test_the_host_is_the_target_that_a_build_would_take(client, monkeypatch):
    best, least = targets.runnable()[0], targets.runnable()[-1]
    monkeypatch.setattr(targets, "host", lambda in_bytes=False: best if in_bytes else least)
    graph, events = fy.trace(lambda x: x @ x, np.ones((4, 4), np.int8)), []
    client.tune(graph, 0.01, concurrency=1, on_event=events.append)
    assert (events[0]["target"],) == client.compile(graph).targets == (best,)


def test_a_model_that_launches_nothing_gains_nothing(client):
    assert client.tune(fy.trace(lambda x: x + 1, np.ones((0, 3), np.float32)), 0.01).speedup == 1


def test_a_loop_that_might_never_end_is_not_run_on_made_up_inputs(client):
    def collatz(n):
        while n != 1:  # for ever from 0
            n = np.where(n % 2, 3 * n + 1, n // 2)
        return n

    graph = fy.trace(collatz, np.array(6))
    with pytest.warns(UserWarning, match="a loop might never end"):
        assert client.tune(graph, 0.01).scope == "kernels"
    assert client.tune(graph, 0.01, inputs=(np.array(6),)).scope == "model"


def test_a_slow_model_has_time_for_its_calls(client, monkeypatch):
    timed = Program.timed

    def slowly(program, values):
        call = timed(program, values)
        return lambda: time.sleep(0.05) or call()

    monkeypatch.setattr(Program, "timed", slowly)
    result = client.tune(fy.trace(np.negative, np.ones(5)), 0.01, concurrency=1, timeout_s=0.3)
    assert result.trials[0].status == "ok"


def test_a_winner_outlasts_searches_that_cannot_judge_it(site, monkeypatch):
    def impatient(bench, code, *rest):
        late = {"status": "timeout", "error": WaitError("too late").to_problem()}
        return late if unrolls(code.manifest) else judge(bench, code, *rest)

    rig(monkeypatch, lambda manifest, shape: 1 - 0.5 * unrolls(manifest))
    client, graph, judge = site.client(), layer(12)[0], model_bench.ModelBench.judge
    winner = {f"unroll_0: {client.explain(graph).kernels[-1].hash}": 2}
    best = {"choices": winner, "digest": "", "value": 1, "metadata": {}}
    key = TuningKey(graph.hash, TARGET, WHOLE_MODEL, Options().to_data(), cpu_model())
    site.registry.tuning.set_best(key, "", best)
    for each in impatient, judge:
        monkeypatch.setattr(model_bench.ModelBench, "judge", each)
        assert client.tune(graph, 0.01, concurrency=1).kernels[0].choices == winner

    stop = threading.Event()
    result = client.tune(graph, 1, scope="kernels", cancel=stop, on_event=lambda _: stop.set())
    assert (result.kernels[0].choices, result.speedup) == ({"unroll_0": 2}, 1)


def test_a_collection_leaves_what_a_search_needs(site):
    client, graph = site.client(), layer(64)[0]
    library = client.compile(graph).variants[0].artifact().manifest.blobs["library"]
    os.utime(path := site.folder / blob_path(library), (0, 0))
    client.tune(graph, 0.01, concurrency=1)
    assert path.stat().st_mtime > 0


def test_a_default_that_stays_is_no_gain_or_loss(client):
    def step(x):
        x += 1

    result = client.tune(fy.trace(step, x := np.zeros(7), donate_argnums=0), 0.01, inputs=(x,))
    assert (result.speedup, result.trials[0].status, x.sum()) == (1, "ok", 0)
