"""The real models that the benchmarks and the slow tests run, each with example inputs.

MiniLM is a stock download. The others are exported by PyTorch on first use, which needs `torch`,
`transformers` and `onnxscript`, and kept in ~/.cache/fusery-models (or $FUSERY_MODELS).
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fusery as fy
from benchmarks.files import kept


@dataclass(frozen=True)
class Example:
    path: Path  # of the ONNX file
    inputs: dict[str, np.ndarray]
    dims: dict[str, int] = field(default_factory=dict)  # for fy.from_onnx


def minilm(batch: int = 1, tokens: int = 128) -> Example:
    """The last quarter of each row is padding."""
    from huggingface_hub import hf_hub_download

    mask = np.ones((batch, tokens), np.int64)
    mask[:, tokens - tokens // 4 :] = 0
    inputs = {
        "input_ids": _random().integers(1000, 30000, (batch, tokens)) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return Example(path, inputs, {"batch_size": batch, "sequence_length": tokens})


def open_minilm() -> Example:
    dims = {"batch_size": fy.Dim("batch", max=32), "sequence_length": fy.Dim("length", max=512)}
    return replace(minilm(), dims=dims)


def open_lstm() -> Example:
    """One layer from 128 to 256 features, over 1 to 500 steps, with PyTorch's initial weights."""
    from onnx import TensorProto, helper, numpy_helper, save

    def write(path: Path) -> None:
        shapes, random = {"w": (1, 1024, 128), "r": (1, 1024, 256), "b": (1, 2048)}, _random()
        graph = helper.make_graph(
            [helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=256)],
            "lstm",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["steps", 1, 128])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["steps", 1, 1, 256])],
            [
                numpy_helper.from_array(random.uniform(-1 / 16, 1 / 16, shape).astype("f"), name)
                for name, shape in shapes.items()
            ],
        )
        opsets = [helper.make_opsetid("", 18)]
        save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)

    path = kept(folder() / "lstm-128-256.onnx", write)
    inputs = {"x": _random().standard_normal((100, 1, 128), np.float32)}
    return Example(path, inputs, {"steps": fy.Dim("steps", max=500)})


def resnet50(batch: int = 1) -> Example:
    inputs = _images(batch, 224, 224)
    build = partial(_classifier, "microsoft/resnet-50")
    return Example(_exported(f"resnet-50-{batch}", build, inputs, "logits"), inputs)


def open_classifier(repository: str, batch: int = 1) -> Example:
    """One file and one `dims` for every batch. The argument sizes only the inputs."""
    inputs, name = _images(batch, 224, 224), f"{repository.split('/')[1]}-open"
    path = _exported(name, partial(_classifier, repository), inputs, "logits", {0: "batch"})
    return Example(path, inputs, {"batch": fy.Dim("batch", max=32)})


open_resnet18 = partial(open_classifier, "microsoft/resnet-18")
open_resnet50 = partial(open_classifier, "microsoft/resnet-50")


def open_segformer(height: int = 512, width: int = 512) -> Example:
    """SegFormer-B0 for ADE20K's 150 classes, with random weights, for images of any size."""

    def build() -> Any:
        import torch
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        torch.manual_seed(0)
        return SegformerForSemanticSegmentation(SegformerConfig(num_labels=150))

    axes = {2: "height", 3: "width"}
    path = _exported("segformer-b0-open", build, _images(1, 96, 160), "logits", axes)
    dims = {name: fy.Dim(name, max=1024, min=32) for name in axes.values()}
    return Example(path, _images(1, height, width), dims)


def distilgpt2(tokens: int = 64) -> Example:
    def build() -> Any:
        from transformers import GPT2LMHeadModel

        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)

    inputs = {"input_ids": _random().integers(0, 50257, (1, tokens))}
    return Example(_exported(f"distilgpt2-{tokens}", build, inputs, "logits"), inputs)


def whisper_encoder() -> Example:
    def build() -> Any:
        from transformers import WhisperModel

        return WhisperModel.from_pretrained("openai/whisper-tiny").encoder

    inputs = {"input_features": _random().uniform(-1, 1, (1, 80, 3000)).astype(np.float32)}
    return Example(_exported("whisper-tiny-encoder", build, inputs, "last_hidden_state"), inputs)


MODELS: dict[str, Callable[[], Example]] = {
    "minilm": minilm,
    "resnet50": resnet50,
    "distilgpt2": distilgpt2,
    "whisper_encoder": whisper_encoder,
}


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def _images(batch: int, height: int, width: int) -> dict[str, np.ndarray]:
    return {"pixel_values": _random().standard_normal((batch, 3, height, width), np.float32)}


def _classifier(repository: str) -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(repository)


def folder() -> Path:
    return Path(os.environ.get("FUSERY_MODELS", Path.home() / ".cache" / "fusery-models"))


def kept_model(name: str, write: Callable[[Path], object]) -> Path:
    """An ONNX file that is written once, in a folder of its own."""

    def write_folder(draft: Path) -> None:
        draft.mkdir()
        write(draft / "model.onnx")

    return kept(folder() / name, write_folder) / "model.onnx"


def _exported(
    name: str,
    build: Callable[[], Any],
    inputs: dict[str, np.ndarray],
    output: str,
    open_axes: dict[int, str] | None = None,
) -> Path:
    """A model with `open_axes` goes through TorchScript, as most published files did."""

    def write(path: Path) -> None:
        import torch

        torch.onnx.export(
            build().eval(),
            (),
            path,
            kwargs={key: torch.from_numpy(value) for key, value in inputs.items()},
            input_names=list(inputs),
            output_names=[output],
            dynamo=not open_axes,
            dynamic_axes=open_axes and dict.fromkeys(inputs, open_axes),
            verbose=False,
        )

    return kept_model(name, write)
