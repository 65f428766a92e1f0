"""The harness of `make bench`, on small workloads and with NumPy as the peer."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import command, figures, limits, race, report
from benchmarks.__main__ import parse, select
from benchmarks.contest import Row, Settings
from benchmarks.engines import RELEASE, Engines
from benchmarks.processes import Failure, Process
from benchmarks.workloads import GENERAL, HEADLINE, WORKLOADS, Function

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_run_writes_a_table_data_and_charts(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSERY_BENCH_CACHE", str(tmp_path / "cache"))
    words = [sys.executable, "-m", "benchmarks", "mlp_step", "matmul_small", "--output", tmp_path]
    words += ["--engines=numpy,fusery", "--rounds=2", "--round-seconds=0.01"]
    printed = subprocess.check_output(words, cwd=ROOT, text=True)

    assert (tmp_path / "results.md").read_text() in printed
    data = json.loads((tmp_path / "results.json").read_text())
    assert data["machine"]["flops"] > 0
    for suite, name in (("headline", "mlp_step"), ("general", "matmul_small")):
        [row] = data["suites"][suite]
        assert (row["workload"], row["problems"]) == (name, {})
        assert row["speedup"] == row["seconds"]["numpy"] / row["seconds"]["fusery"]
        assert f"| {name} | {row['speedup']:.2f}× |" in printed
        assert name in ElementTree.parse(tmp_path / f"{suite}.svg").getroot().itertext()


class Scripted:
    """Stands for an engine's process."""

    def __init__(self, result, seconds):
        self.result, self.seconds, self.rounds = result, seconds, 0

    def call(self, function, *_, **__):
        if function.endswith("prepare"):
            return [np.float32(self.result)]
        self.rounds += 1
        if self.seconds is None:
            raise Failure("it crashed")
        return self.seconds


@pytest.fixture
def softmax_on(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "cache_path", lambda *_: tmp_path / "saved.npz")
    monkeypatch.setattr(limits, "of", lambda *_: ("bandwidth", 1))
    return lambda engines, **given: race.race(WORKLOADS["softmax"], engines, Settings(**given))


def test_a_wrong_result_is_reported_and_not_timed(softmax_on):
    engines = {
        "numpy": Scripted([1, 2], 6.0),
        "torch": Scripted([1, 2], None),
        "jax": Scripted([1, 2.01], 1.0),
        "iree": Scripted([1, np.nan], 1.0),
        "fusery": Scripted([1, 2.00001], 3.0),
    }
    row = softmax_on(engines)
    assert (row.seconds, row.speedup) == ({"numpy": 6, "fusery": 3}, 2)
    assert set(row.problems) == {"torch", "jax", "iree"}
    assert report.table([row]).count("failed") == 3

    assert softmax_on({"fusery": Scripted([1, 2], 2.0)}, saved_peers=True).speedup == 3
    assert softmax_on({"fusery": Scripted([1, 3], 2.0)}, saved_peers=True).problems


def test_the_release_is_no_peer_and_only_slow_peers_leave_early(softmax_on):
    times = {"numpy": 50.0, "torch": 22.0, "jax": 10.0, RELEASE: 4.0, "fusery": 80.0}
    engines = {name: Scripted([1], seconds) for name, seconds in times.items()}
    row = softmax_on(engines)
    assert (row.seconds, row.speedup, row.over(RELEASE)) == (times, 10 / 80, 4 / 80)
    assert [engine.rounds for engine in engines.values()] == [1, 3, 9, 9, 9]


@pytest.mark.slow
def test_the_release_races_from_its_own_source(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSERY_BENCH_CACHE", str(tmp_path))
    with Engines() as engines:
        [result] = engines[RELEASE].call(
            "benchmarks.stopwatch:prepare",
            "benchmarks.engines.ways:prepare",
            RELEASE,
            WORKLOADS["softmax"],
        )
        source = engines[RELEASE].call("builtins:eval", "__import__('fusery').__file__")
    np.testing.assert_allclose(result.sum(axis=1), 1, 1e-5)
    assert Path(source).is_relative_to(tmp_path)


def test_functions_such_as_exp_count_in_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "peak_flops", lambda _: 1.0)
    monkeypatch.setattr(limits, "bandwidth", lambda *_: np.inf)
    attention = Function("small", "attention", ((2, 8, 4),) * 3, flops=1000)
    assert limits.of(attention, 0, False) == ("arithmetic", 1000 + 2 * 9 * (2 * 8 * 8))
    wide = Function("wide", "softmax", ((5, 7),), dtype="float64")
    assert limits.of(wide, 0, False) == ("arithmetic", 4 * 2 * 9 * 35)


def test_an_engine_that_crashes_starts_again():
    with Process(setup="gc:disable") as process:
        with pytest.raises(Failure, match="status 3"):
            process.call("os:_exit", 3)
        assert process.call("gc:isenabled") is False


def chosen(*words):
    return {name: list(part.names) for name, part in select(parse(list(words))).items()}


def test_workloads_are_chosen_by_suite_name_or_pattern(monkeypatch):
    monkeypatch.setattr(command, "UNSET", ())
    assert len(WORKLOADS) == len(HEADLINE) + len(GENERAL)
    assert chosen("headline") == {"headline": [each.name for each in HEADLINE]}
    assert chosen("softmax*") == {"headline": ["softmax"], "general": ["softmax_float64"]}
    assert list(chosen("full", "--parts=science,cold")) == ["science", "cold"]
    quick, full = chosen(), chosen("full")
    assert quick.keys() == full.keys() and quick["headline"] == full["headline"]
    assert all(set(quick[name]) <= set(full[name]) for name in full)
    assert all(figures.PARTS[name].sample.note for name in full if quick[name] != full[name])
    for words in (["nonsense"], ["quick", "softmax"], ["--engines=abacus"], ["--rounds=0"]):
        with pytest.raises(SystemExit):
            parse(words)


def test_each_figure_stands_beside_its_goal():
    speedups = {"heat": 0.5, "wave": 18}
    results = {
        "science": [
            Row(name, {"fusery": 1, "jax": x, "numba": 20}) for name, x in speedups.items()
        ],
        "cold": [Row("relu_sin", {"fusery": 0.3}), Row("minilm", {"torch.compile": 9})],
    }
    text = figures.text(results, is_quick=True)
    assert [line.split(" | ")[1:] for line in text.splitlines()[4:8]] == [
        ["3.00×", "at least 2×", "met", "2 of 29 |"],
        ["0.50×", "at least 0.7×", "**missed**", "2 of 29 |"],
        ["", "at least 5×", "**not measured**", "1 of 1 |"],
        ["0.30 s", "at most 0.2 s", "**missed**", "1 of 1 |"],
    ]
    assert "- science: Every fourth program." in text
    assert "sample" not in figures.text(results, is_quick=False)
