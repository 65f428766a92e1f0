"""From a graph to files that run with no service."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fusery as fy
from fusery import targets
from fusery.bundle import Bundle
from fusery.cli import main
from fusery.graph.interpreter import interpret
from tests.compiler.test_kernels import CASES, build
from tests.emulation import emulator
from tests.system.test_every_target import PROGRAMS

GRAPH, (X,) = build(CASES["dense"][0], (5, 7), (7, 9), (9,), weights=[1, 2])
(EXPECTED,) = interpret(GRAPH, X)
EVERY = [*targets.CPU_TARGETS, "cuda:sm_80", "cuda:sm_90", "cuda:sm_120", "opencl"]
LOAD_AND_RUN = """
import sys, numpy as np, fusery as fy
run = fy.load("model.fsy")
np.save("y.npy", run(np.load("x.npy")))
print(run.target, *{"fusery_compiler", "mlir", "urllib3"} & set(sys.modules))
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fy.Client().compile(GRAPH, ["host", "x86-64-v2", "aarch64"]).save("model.fsy")
    np.save("x.npy", X)


def test_a_saved_build_runs_without_a_compiler_or_a_connection(saved):
    output = subprocess.check_output([sys.executable, "-c", LOAD_AND_RUN], text=True)
    assert output.split() == [targets.host()]
    np.testing.assert_allclose(np.load("y.npy"), EXPECTED, atol=1e-5)


@pytest.mark.slow
def test_an_older_processor_picks_the_older_variant(saved, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # which may name a newer one
    command = [*emulator("x86-64-v2"), sys.executable, "-c", LOAD_AND_RUN]
    assert subprocess.check_output(command, text=True).split() == ["x86-64-v2"]
    np.testing.assert_allclose(np.load("y.npy"), EXPECTED, atol=1e-5)


def test_the_commands_pull_run_and_export_a_file(saved, capsys):
    assert main(["pull", "model.fsy", "--target", "host", "-o", "host.fsy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["targets"] == [targets.host()]
    assert main(["run", "host.fsy", "x.npy", "-o", "y.npz"]) == 0
    assert main(["export", "model.fsy", "-o", "exported"]) == 0
    subprocess.run(["exported/fusery-run", "x.npy"], check=True)
    np.testing.assert_allclose(np.load("output_0.npy"), EXPECTED, atol=1e-5)
    np.testing.assert_array_equal(np.load("output_0.npy"), np.load("y.npz")["output_0"])


def test_programs_name_their_outputs_and_one_of_several_shapes_exports(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    graphs = [fy.trace(lambda x: {"twice": x * 2, "less": x - 1}, fy.Spec(n)) for n in (2, 3)]
    client = fy.Client(cache_dir=tmp_path / "cache")
    monkeypatch.setenv("FUSERY_CACHE", str(tmp_path / "cache"))
    both = client.compile(graphs)
    both.save("both.fsy")
    client.tag("both:v1", both)
    for run in (both.load(), both.load().programs[1], fy.load("both.fsy"), fy.load("both:v1")):
        assert (run.input_names, run.output_names) == (("x",), ("twice", "less"))
    assert both.load().programs[1].output_specs == (fy.Spec(3), fy.Spec(3))

    for more in ([], ["--shape", "3"]):
        assert main(["export", "both:v1", "-o", "out", *more]) == 1
        assert "2: x f32[3]" in (error := capsys.readouterr().err) and "--shape 1" in error
    assert main(["export", "both:v1", "-o", "out", "--shape", "2"]) == 0
    np.save("x.npy", np.float32([1, 2, 3]))
    subprocess.run(["out/fusery-run", "x.npy"], check=True)
    assert np.load("output_0.npy").tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("export model.fsy --target host,aarch64 -o out", "for one target"),
        ("export model.fsy --target arm64-macos -o out", "arm64-macos was not built"),
        ("pull model.fsy --dim n=1 -o out.fsy", "compiled already"),
        ("pull absent.fsy -o out.fsy", "absent.fsy: cannot read it"),
        ("pull model.fsy -o x.npy/out.fsy", "cannot write it"),
    ],
)
def test_a_wrong_command_says_why(saved, capsys, words, message):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("graph", "every"),
    [
        pytest.param(GRAPH, ["cuda:sm_90", "opencl"], id="dense"),
        *(
            pytest.param(graph, EVERY, id=name, marks=pytest.mark.slow)
            for name, (graph, _) in PROGRAMS.items()
        ),
    ],
)
def test_builds_from_empty_registries_are_the_same_bytes(tmp_path, graph, every):
    """In separate processes, whose sets iterate in different orders. Only the signatures differ."""
    (tmp_path / "graph.json").write_text(graph.to_json())
    for seed in "12":
        settings = [f"PYTHONHASHSEED={seed}", f"FUSERY_CACHE=cache{seed}"]
        words = ["pull", "graph.json", "--target", ",".join(every), "-o", seed]
        command = ["env", *settings, sys.executable, "-m", "fusery", *words]
        subprocess.run(command, cwd=tmp_path, check=True)
    first, second = (Bundle.read(tmp_path / seed).variants[0].artifacts for seed in "12")
    for target in every:  # a manifest has the digest of every blob, which reading has checked
        assert first[target].manifest.to_bytes() == second[target].manifest.to_bytes(), target
