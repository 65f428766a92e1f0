"""Complex arguments, weights and results, wherever the code came from."""

import json
import zipfile

import numpy as np
import pytest

import fusery as fy
from tests.compiling import artifact_of
from tests.emulation import run_exported
from tests.numpy_checks import assert_same

W = np.array([[1, 2j], [3 - 1j, 0.5]])
Z = np.array([[1j, 2], [-1, 1 + 1j], [0, 3]], np.complex64)


def mix(z, gain):
    return z @ W, z * gain


@pytest.mark.slow
def test_they_run_from_a_build_a_tag_and_a_file(site, tmp_path):
    graph = fy.trace(mix, fy.Spec((fy.Dim("n", max=8), 2), "complex64"), 1j)
    build = site.client().compile(graph)
    site.client().tag("mix:prod", build)
    build.save(tmp_path / "mix.fsy")
    for run in (build.load(), fy.load("mix:prod"), fy.load(tmp_path / "mix.fsy")):
        assert_same(run(Z, 2 - 1j), mix(Z, 2 - 1j))
    index = json.loads(zipfile.ZipFile(tmp_path / "mix.fsy").read("index.json"))
    assert index["version"] == graph.to_data()["version"] == 4
    assert "split-complex" in str(site.client().explain(graph))


def test_they_run_from_c():
    graph, gain = fy.trace(mix, Z, 1j), np.array(2 - 1j)
    artifact = artifact_of(graph)
    results = run_exported(artifact, graph.binding, graph.weights, [Z, gain], environment={})
    assert_same(tuple(results), mix(Z, 2 - 1j))
    assert artifact.manifest.to_data()["version"] == 4
