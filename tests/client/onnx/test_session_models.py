"""Files as people have them, through InferenceSession, against ONNX Runtime's."""

import shutil

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

import fusery as fy
from benchmarks import models, quantized_models, session_models, sessions
from fusery.graph.interpreter import interpret
from tests.onnx_models import assert_close, onnx_runtime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the exporters'


@pytest.mark.parametrize("name", session_models.CASES)
def test_only_the_import_changes(name):
    assert sessions.check(session_models.CASES[name]()) is None


@pytest.mark.parametrize("model", [models.resnet50, models.distilgpt2, models.open_segformer])
def test_other_models_after_the_extended_optimiser(model, tmp_path):
    example = model()
    session_models.save_extended(example.path, path := tmp_path / "extended.onnx")
    for data in example.path.parent.glob("*.data"):  # which the new file still refers to
        shutil.copy(data, tmp_path)
    ours = interpret(fy.from_onnx(path), **example.inputs)
    assert_close(ours, onnx_runtime(path, example.inputs), 1e-4)


def test_bert_after_its_optimiser_and_then_the_dynamic_quantiser(tmp_path):
    source, inputs = session_models.CASES["minilm_bert"]().path, models.minilm(2, 20).inputs
    floats = {"DefaultTensorType": 1}
    quantize_dynamic(source, path := tmp_path / "int8.onnx", extra_options=floats)
    ours, theirs = interpret(fy.from_onnx(path), **inputs), onnx_runtime(path, inputs)
    lost = quantized_models.distance(theirs, onnx_runtime(source, inputs))
    assert np.isfinite(ours).all() and quantized_models.distance(ours, theirs) < lost
