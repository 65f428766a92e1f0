"""Real models in 8 bits, and what counts as a right result for them."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.files import kept
from benchmarks.models import Example

CALIBRATION_IMAGES = 4
# Which roundings tip is chance, so an engine that is just as good is further off half the time.
CHANCE = 1.25


def minilm() -> Example:
    """As published, with open sizes: it quantises its activations as it runs."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return Example(Path(path), models.minilm().inputs)


def resnet50() -> Example:
    """Static QDQ in the form that ONNX Runtime runs best on x86: uint8 by int8, per channel."""
    source = models.resnet50()

    def write(path: Path) -> None:
        random, shape = np.random.default_rng(1), source.inputs["pixel_values"].shape
        images = random.standard_normal((CALIBRATION_IMAGES, *shape), np.float32)
        quantize_static(source.path, path, [{"pixel_values": image} for image in images])

    return Example(kept(source.path.with_name("qdq.onnx"), write), source.inputs)


MODELS: dict[str, Callable[[], Example]] = {"minilm": minilm, "resnet50": resnet50}


def quantize_static(
    source: Path, result: Path, samples: Sequence[dict[str, np.ndarray]], **options: object
) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    usual = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, result, Samples(), **usual | options)


def disagreement(
    ours: Sequence[np.ndarray], optimized: Sequence[np.ndarray], unoptimized: Sequence[np.ndarray]
) -> str | None:
    """Whether we are further from ONNX Runtime's unoptimised results than its optimised ones are.

    A last bit that differs can tip a rounding, and later layers spread that. So no fixed
    tolerance suits a quantised model.
    """
    for result, expected in zip(ours, unoptimized, strict=True):
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return f"its result is {result.dtype}{result.shape}, not {expected.shape}"
    error, theirs = distance(ours, unoptimized), distance(optimized, unoptimized)
    print(
        f"From the unoptimised results: Fusery {error:.2e}, ONNX Runtime {theirs:.2e}",
        file=sys.stderr,
    )
    return None if error <= CHANCE * theirs else "it is further off than ONNX Runtime"


def distance(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The root mean square of the differences, as a share of that of the expected values."""
    x, y = (np.concatenate([each.ravel() for each in arrays]) for arrays in (results, expected))
    return float(np.linalg.norm(x - y) / np.linalg.norm(y))
