"""Real models, compiled, against ONNX Runtime."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest

import fusery as fy
from benchmarks import models, streams
from fusery.errors import PaddingWarning
from tests.onnx_models import assert_close, onnx_runtime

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
    ours, theirs = (streams.results_of(engine, name) for engine in ("fusery", "onnxruntime"))
    assert streams.check(name, ours, theirs) is None


def test_minilm_matches_at_each_of_several_shapes_and_between_them():
    dims = {"batch_size": [1, 3], "sequence_length": [37, 128]}
    graphs = fy.from_onnx(models.minilm().path, dims)
    pad = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}
    with warnings.catch_warnings(action="error", category=PaddingWarning):
        run = fy.Client().compile(graphs).load(pad=pad)
    for example in (models.minilm(1, 128), models.minilm(3, 37), models.minilm(2, 50)):
        [theirs] = onnx_runtime(example.path, example.inputs)
        np.testing.assert_allclose(run(**example.inputs), theirs, 0, 1e-4)


def test_one_build_of_minilm_matches_at_every_size():
    dims = {"batch_size": fy.Dim("b", 32), "sequence_length": fy.Dim("n", 512)}
    run = fy.Client().compile(fy.from_onnx(models.minilm().path, dims)).load()
    for sizes in [(1, 1), (1, 2), (1, 512), (32, 1), (3, 37), (7, 129), (32, 512), (1, 30)]:
        example = models.minilm(*sizes)
        [theirs] = onnx_runtime(example.path, example.inputs)
        np.testing.assert_allclose(run(**example.inputs), theirs, 0, 1e-4)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (models.open_resnet50, [(1,), (3,), (32,)]),
        (models.open_segformer, [(32, 32), (37, 1024), (1024, 50), (225, 301)]),
    ],
    ids=["resnet50", "segformer"],
)
def test_one_build_of_an_image_model_matches_at_every_size(model, sizes):
    run = fy.Client().compile(fy.from_onnx(model().path, model().dims)).load()
    for example in (model(*each) for each in sizes):
        assert_close([run(**example.inputs)], onnx_runtime(example.path, example.inputs), 1e-4)


def export_decoder(path):
    """One step of a small GPT-2 with random weights."""
    import torch
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = GPT2LMHeadModel(GPT2Config(n_positions=64, n_embd=32, n_layer=1, n_head=2))

        def forward(self, ids, mask, keys, values):
            cache = DynamicCache()
            cache.update(keys, values, 0)
            logits = self.model(ids, attention_mask=mask, past_key_values=cache).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    past = {0: "batch", 2: "past"}
    axes = {"ids": {0: "batch", 1: "n"}, "mask": {0: "batch", 1: "past + 1"}}
    axes |= {"keys": past, "values": past}
    example = torch.ones(2, 3).long(), torch.ones(2, 8).long(), *torch.ones(2, 2, 2, 5, 16)
    torch.manual_seed(0)
    torch.onnx.export(
        Step().eval(), example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False
    )


@pytest.mark.filterwarnings("ignore")  # the exporter's
def test_one_build_of_a_decoder_takes_the_prompt_and_each_token(tmp_path):
    export_decoder(path := tmp_path / "decoder.onnx")
    run = fy.Client().compile(fy.from_onnx(path)).load()
    random, keys, values = np.random.default_rng(0), *np.zeros((2, 3, 2, 0, 16), np.float32)
    for count in (7, 1, 1, 54, 1):
        ids, mask = random.integers(0, 50257, (3, count)), np.ones((3, keys.shape[2] + count), int)
        mask[0, 1] = 0
        feeds = {"ids": ids, "mask": mask, "keys": keys, "values": values}
        _, keys, values = ours = run(**feeds)
        assert_close(ours, onnx_runtime(path, feeds), 1e-4)


@pytest.mark.parametrize("name", models.MODELS)
def test_importing_and_loading_take_little_more_memory_than_the_weights(name, service):
    example = models.MODELS[name]()
    arguments = [example.path, json.dumps(example.dims), service.url]
    ratio = float(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *arguments]))
    print(f"{name}: {ratio:.2f} times the weights")
    assert ratio <= 2.5
