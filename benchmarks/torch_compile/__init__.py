"""Fusery beside Inductor, as backends of `torch.compile`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.contest import TOLERANCE, Contest, Row, Settings, relative_error
from benchmarks.engines import FUSERY, Engines, title

MODELS = ("bert", "vit", "resnet50", "gpt2", "t5", "whisper")
TRAININGS = ("train_transformer", "train_resnet18")
SETTINGS = Settings(rounds=5, round_seconds=0.3)
LOSS_TOLERANCE = 1e-2  # a last bit can tip a ReLU, and fifty steps amplify that
SESSION = "benchmarks.torch_compile.session"


@dataclass(frozen=True)
class Variant:
    batch: int | None = None  # by default, 1 for inference and 8 or 16 for training
    size: int | None = None  # tokens, or an image's side
    layers: int | None = None  # of each stack, in place of the real depth
    steps: int = 50  # of the optimiser, whose losses are compared
    freezing: bool = False
    dynamic: bool = False


USUAL = Variant()


def rows(
    names: Sequence[str], engines: Engines, settings: Settings, variant: Variant = USUAL
) -> Iterator[Row]:
    for name in names:
        contest = Contest(name, engines.of([FUSERY, "inductor"]), settings)
        contest.prepare(f"{SESSION}:prepare", name, variant)
        expected = engines["inductor"].call(f"{SESSION}:results_of", None, name, variant)
        for (backend, _), first in list(contest.results.items()):
            # Side by side, each would wait at every barrier for a thread that the other displaced.
            further = range(len(expected) - 1)
            results = [first, *(x for _ in further for x in contest.ask(backend, "results") or [])]
            if backend in contest.row.problems:
                continue
            error = relative_error(np.array(results), expected)
            contest.row.notes[f"{title(backend)}'s error"] = f"{error:.1e}"
            tolerance = LOSS_TOLERANCE if name in TRAININGS else TOLERANCE
            if backend == FUSERY and not error <= tolerance:
                contest.disqualify(FUSERY, "its results are not those of eager PyTorch")
        yield contest.run()
