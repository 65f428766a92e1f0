"""ONNX files as people have them, each with a stream of requests, for `benchmarks.sessions`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import kokoro_parts, ml_models, models
from benchmarks.contest import disagreement
from benchmarks.group_query_decoder import write_smollm2
from benchmarks.models import kept_model
from benchmarks.streams import Request, sentences


@dataclass(frozen=True)
class Case:
    path: Path
    requests: list[Request]
    tolerance: float = 1e-4  # as a share of each output's largest value
    judging_threads: int = 0  # of ONNX Runtime, where the order of its sums decides ties
    parts: "Case | None" = None  # what is compared, where the whole cannot be

    def disagreement(self, ours: list[list[Any]], theirs: list[list[Any]]) -> str | None:
        if list(map(len, ours)) != list(map(len, theirs)):
            return "it has another number of outputs"
        pairs = (pair for each in zip(ours, theirs) for pair in zip(*each))
        return next(filter(None, (self._difference(*pair) for pair in pairs)), None)

    def _difference(self, result: Any, expected: Any) -> str | None:
        if isinstance(expected, list):  # of maps
            if list(map(sorted, result)) != list(map(sorted, expected)):
                return "its maps have other keys"
            result, expected = (
                np.array([[row[k] for k in sorted(row)] for row in x]) for x in (result, expected)
            )
        if result.dtype != expected.dtype:
            return f"its result is {result.dtype}, not {expected.dtype}"
        return disagreement(result, expected, self.tolerance)


def _minilm(name: str, rewrite: Callable[[Path, Path], None]) -> Case:
    path = kept_model(name, partial(rewrite, models.minilm().path))
    return Case(path, sentences(np.random.default_rng(0)))


def save_extended(source: Path, path: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)


def save_fused(source: Path, path: Path, kind: str = "bert") -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), kind).save_model_to_file(str(path))


def save_4bit(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _export(module: Any, example: tuple[Any, ...], path: Path, *axes: dict[str, Any]) -> None:
    """Through TorchScript, as most published files were. `axes` are the inputs' and outputs'."""
    import torch

    inputs, outputs = axes
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    torch.onnx.export(
        module.eval(), example, path, **names, dynamic_axes=inputs | outputs, dynamo=False
    )


def wav2vec2() -> Case:
    """One to five seconds of sound. In the batch of two, the second row ends early."""

    def write(path: Path) -> None:
        import torch
        from transformers import Wav2Vec2ForCTC

        module = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
        example = torch.randn(2, 4000), torch.arange(4000).lt(torch.tensor([[4000], [3000]])).long()
        inputs = {name: {0: "batch", 1: "samples"} for name in ("input_values", "attention_mask")}
        _export(module, example, path, inputs, {"logits": {0: "batch", 1: "frames"}})

    def request(*lengths: int) -> Request:
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        sound = random.standard_normal(mask.shape, np.float32) * mask
        return {"input_values": sound, "attention_mask": mask.astype(np.int64)}

    random = np.random.default_rng(0)
    requests = [request(48_000), request(16_000), request(32_000, 20_000), request(80_000)]
    return Case(kept_model("wav2vec2-base-masked", write), requests, 1e-3)


def _cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]


def _decoding(layers: int, heads: int, vocabulary: int) -> list[Request]:
    """A prompt of 32 tokens, and then 16 single ones, each after its own length of past."""
    random, names = np.random.default_rng(0), _cache_names("past_key_values", layers)
    return [
        {
            "input_ids": random.integers(0, vocabulary, (1, count)),
            "attention_mask": np.ones((1, past + count), np.int64),
            **{name: random.standard_normal((1, heads, past, 64), np.float32) for name in names},
        }
        for past, count in [(0, 32), *((past, 1) for past in range(32, 160, 8))]
    ]


def distilgpt2() -> Case:
    def write(path: Path) -> None:
        import torch
        from transformers import DynamicCache, GPT2LMHeadModel

        class Step(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

            def forward(self, ids: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
                cache = DynamicCache()
                for layer in range(len(past) // 2):
                    cache.update(past[2 * layer], past[2 * layer + 1], layer)
                logits = self.model(ids, attention_mask=mask, past_key_values=cache).logits
                return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

        tokens, total = {0: "batch", 1: "length"}, "past_length + 1"
        inputs = {"input_ids": tokens, "attention_mask": {0: "batch", 1: total}}
        inputs |= {
            name: {0: "batch", 2: "past_length"} for name in _cache_names("past_key_values", 6)
        }
        outputs = {"logits": tokens}
        outputs |= {name: {0: "batch", 2: total} for name in _cache_names("present", 6)}
        example = torch.ones(2, 3).long(), torch.ones(2, 8).long(), *torch.ones(12, 2, 12, 5, 64)
        _export(Step(), example, path, inputs, outputs)

    return Case(kept_model("distilgpt2-with-past", write), _decoding(6, 12, 50257))


def smollm2() -> Case:
    return Case(kept_model("smollm2-group-query", write_smollm2), _decoding(30, 3, 49152), 1e-3)


def _phonemes(count: int, symbols: int) -> np.ndarray:
    return np.random.default_rng(count).integers(3, symbols, (1, count))


def piper() -> Case:
    """Its first and last scale are those of its noise."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    scales = np.array([0, 1, 0], np.float32)
    requests = [
        {"input": _phonemes(count, 60), "input_lengths": np.array([count]), "scales": scales}
        for count in (61, 21, 151)
    ]
    return Case(Path(path), requests, 1e-3)


def kokoro() -> Case:
    """With a made-up style in place of a voice's."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 8
    requests = [
        {
            "input_ids": np.pad(_phonemes(count, 150), [(0, 0), (1, 1)]),
            "style": style,
            "speed": np.ones(1, np.float32),
        }
        for count in (20, 8)
    ]
    cut = kept_model("kokoro-parts", partial(kokoro_parts.write, Path(path), requests))
    given = [{**each, **np.load(cut.with_name(f"{i}.npz"))} for i, each in enumerate(requests)]
    return Case(Path(path), requests, np.inf, parts=Case(cut, given, 1e-3))


def _classical(example: Callable[[], models.Example]) -> Case:
    made = example()
    return Case(made.path, [made.inputs], 1e-3, judging_threads=1)


NETWORKS: dict[str, Callable[[], Case]] = {
    "minilm_extended": partial(_minilm, "minilm-extended", save_extended),
    "minilm_bert": partial(_minilm, "minilm-bert", save_fused),
    "minilm_4bit": partial(_minilm, "minilm-4bit", save_4bit),
    "wav2vec2": wav2vec2,
    "distilgpt2": distilgpt2,
    "smollm2": smollm2,
    "piper": piper,
    "kokoro": kokoro,
}
CASES = NETWORKS | {name: partial(_classical, each) for name, each in ml_models.MODELS.items()}
