"""Real models, compiled, against ONNX Runtime."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fusery as fy
from benchmarks import models, streams
from tests.onnx_models import onnx_runtime

pytestmark = pytest.mark.slow

MEASURE_MEMORY = """
import json, re, sys
import fusery as fy, fusery.onnx.importer, fusery.runtime

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before = kilobytes("VmRSS")
graph = fy.from_onnx(sys.argv[1], json.loads(sys.argv[2]))
fy.Client(sys.argv[3]).compile(graph).load()
print((kilobytes("VmHWM") - before) * 1024 / sum(w.nbytes for w in graph.weights.values()))
"""


@pytest.mark.parametrize("name", models.MODELS)
def test_a_stock_export_matches_onnx_runtime(name):
    example = models.MODELS[name]()
    ours = fy.Client().compile(fy.from_onnx(example.path, example.dims)).load()(**example.inputs)
    [theirs] = onnx_runtime(example.path, example.inputs)
    np.testing.assert_allclose(ours, theirs, 0, 1e-4 * np.ptp(theirs))


@pytest.mark.parametrize("name", [n for n, each in streams.STREAMS.items() if each.is_quantized])
def test_a_quantised_model_is_as_close_as_onnx_runtimes_own_optimisations(name):
    ours, theirs = (streams.prepare(engine, name) for engine in ("Fusery", "ONNX Runtime"))
    assert streams.check(name, ours, theirs) is None


def test_minilm_matches_at_each_of_several_shapes_and_between_them():
    dims = {"batch_size": [1, 3], "sequence_length": [37, 128]}
    graphs = fy.from_onnx(models.minilm().path, dims)
    pad = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}
    run = fy.Client().compile(graphs).load(pad=pad)
    for example in (models.minilm(1, 128), models.minilm(3, 37), models.minilm(2, 50)):
        [theirs] = onnx_runtime(example.path, example.inputs)
        np.testing.assert_allclose(run(**example.inputs), theirs, 0, 1e-4)


@pytest.mark.parametrize("name", models.MODELS)
def test_importing_and_loading_take_little_more_memory_than_the_weights(name, service):
    example = models.MODELS[name]()
    arguments = [example.path, json.dumps(example.dims), service.url]
    ratio = float(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *arguments]))
    print(f"{name}: {ratio:.2f} times the weights")
    assert ratio <= 2.5
