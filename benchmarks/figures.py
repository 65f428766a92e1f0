"""Every figure of the README beside its goal, from a fixed sample or from every row."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks import latency, race, sessions, sharing, streams, torch_compile
from benchmarks.command import Rows
from benchmarks.contest import Row, Settings
from benchmarks.decoder import FORMATS, speed
from benchmarks.engines import ENGINES, FUSERY, RELEASE, Engines
from benchmarks.report import markdown
from benchmarks.science import session as science
from benchmarks.session_models import CASES, NETWORKS
from benchmarks.torch_compile import MODELS, TRAININGS, Variant
from benchmarks.workloads import GENERAL, HEADLINE, Model


@dataclass(frozen=True)
class Figure:
    what: str
    goal: float  # the least speed-up, or the most seconds
    names: Sequence[str] = ()  # of the rows that count, if not all do
    combine: Callable[[list[float]], float] = statistics.geometric_mean
    over: str | None = None  # an engine, if not each row's fastest peer
    is_time: bool = False  # Fusery's own, in place of a speed-up

    def _value(self, row: Row) -> float | None:
        return row.seconds.get(FUSERY) if self.is_time else row.over(self.over or row.fastest_peer)

    def cells(self, rows: Iterable[Row]) -> list[str] | None:
        """Its value, its goal and a verdict, or None if none of its rows has run."""
        wanted = [row for row in rows if row.workload in self.names or not self.names]
        values, unit = list(map(self._value, wanted)), " s" if self.is_time else "×"
        goal = f"at {'most' if self.is_time else 'least'} {self.goal:g}{unit}"
        if not values or None in values:
            return ["", goal, "**not measured**"] if values else None
        value = self.combine(values)
        is_met = value <= self.goal if self.is_time else value >= self.goal
        return [f"{value:.2f}{unit}", goal, "met" if is_met else "**missed**"]


@dataclass(frozen=True)
class Sample:
    """What the quick suite runs of a part."""

    names: Sequence[str]
    note: str = ""  # how it differs from the whole
    options: dict[str, Any] = field(default_factory=dict)  # for the part's `rows`
    timing: dict[str, Any] = field(default_factory=lambda: {"rounds": 3})


@dataclass(frozen=True)
class Part:
    rows: Rows
    names: Sequence[str]
    settings: Settings
    sample: Sample
    figures: Sequence[Figure]

    def sampled(self) -> "Part":
        def rows(*arguments: Any, **options: Any) -> Iterator[Row]:
            return self.rows(*arguments, **self.sample.options | options)

        settings = replace(self.settings, **self.sample.timing)
        return replace(self, rows=rows, names=self.sample.names, settings=settings)


def _cold_rows(names: Sequence[str], engines: Engines, settings: Settings) -> Iterator[Row]:
    lines = latency.cold_compiles(settings.realtime)
    for name, (_, _, ours, _, theirs) in zip(names, lines, strict=True):
        yield Row(name, {FUSERY: ours, "torch.compile": theirs})


_HEADLINE, _GENERAL = ([each.name for each in suite] for suite in (HEADLINE, GENERAL))
_PROGRAMS = [each.name for each in GENERAL if not isinstance(each, Model)]
_SHORT_ROUNDS = {"rounds": 5, "round_seconds": 0.06}
_ON_MODELS = ("onnxruntime", "openvino", RELEASE, FUSERY)
_MODEL_PEERS = "On models, the only peers are ONNX Runtime and OpenVINO."
_SIX = [f"{format} {phase}" for format in FORMATS for phase in ("prompt", "decode")]

PARTS = {
    "headline": Part(
        race.rows,
        _HEADLINE,
        Settings(),
        Sample(_HEADLINE, _MODEL_PEERS, {"on_models": _ON_MODELS}, _SHORT_ROUNDS),
        [
            Figure("Headline programs, over the fastest peer", 1.5),
            Figure("The lowest of them", 1, combine=min),
            Figure(f"The same, over the release {RELEASE}", 1.1, over=RELEASE),
            Figure("MiniLM, over ONNX Runtime", 1, ["minilm"], over="onnxruntime"),
            Figure("ResNet-50, likewise", 1, ["resnet50"], over="onnxruntime"),
        ],
    ),
    "general": Part(
        race.rows,
        _GENERAL,
        Settings(),
        Sample(
            [*_PROGRAMS[1::3], "mobilenet_v2"],
            f"Every third array program, and MobileNetV2. {_MODEL_PEERS}",
            {"chosen": set(ENGINES) - {RELEASE}, "on_models": _ON_MODELS},
            _SHORT_ROUNDS,
        ),
        [
            Figure("Other programs and models, over the fastest peer", 1.7),
            Figure("The lowest of them", 0.95, combine=min),
        ],
    ),
    "torch_compile": Part(
        torch_compile.rows,
        MODELS + TRAININGS,
        torch_compile.SETTINGS,
        Sample(
            ["bert", "train_transformer"],
            "BERT, and five steps of the transformer's training, each one layer deep.",
            {"variant": Variant(layers=1, steps=5)},
        ),
        [
            Figure("Models under `torch.compile`, over Inductor", 1.3, MODELS),
            Figure("The lowest of them", 1, MODELS, min),
            Figure("Training, the lowest", 1.1, TRAININGS, min),
        ],
    ),
    "sessions": Part(
        sessions.rows,
        list(CASES),
        sessions.SETTINGS,
        Sample(
            ["minilm_extended", "distilgpt2"],
            "The first MiniLM and DistilGPT2, without OpenVINO.",
            {"with_openvino": False},
        ),
        [
            Figure(
                "Networks under `InferenceSession`, over ONNX Runtime",
                1.1,
                list(NETWORKS),
                over="onnxruntime",
            )
        ],
    ),
    "streams": Part(
        streams.rows,
        list(streams.STREAMS),
        streams.SETTINGS,
        Sample(["minilm", "minilm_int8"], "The two MiniLMs."),
        [
            Figure("MiniLM on requests of mixed sizes, over the faster peer", 1.2, ["minilm"]),
            Figure("The same in int8", 1.15, ["minilm_int8"]),
            Figure("ResNet-50 and SegFormer, the lower", 1, ["resnet50", "segformer"], min),
            Figure("ResNet-50 in int8", 1.15, ["resnet50_qdq"]),
        ],
    ),
    "decoder": Part(
        speed.rows,
        [f"{format} {phase}" for format in FORMATS for phase in ("prompt", "decode", "late")],
        speed.SETTINGS,
        Sample(_SIX, "Without the tokens late in a conversation, which are in no figure."),
        [
            Figure("A decoder's prompts and decoding, over llama.cpp", 1.15, _SIX),
            Figure("The lowest of them", 0.95, _SIX, min),
        ],
    ),
    "science": Part(
        science.rows,
        list(science.PROGRAMS),
        science.SETTINGS,
        Sample(list(science.PROGRAMS)[::4], "Every fourth program."),
        [
            Figure("Scientists' programs, over the fastest peer", 2),
            Figure("The lowest of them", 0.7, combine=min),
        ],
    ),
    "cold": Part(
        _cold_rows,
        latency.COLD,
        Settings(),
        Sample(latency.COLD),
        [
            Figure("A cold compile of MiniLM, over `torch.compile`'s speed", 5, ["minilm"]),
            Figure("Of ResNet-50", 3, ["resnet50"]),
            Figure("A small `jit`", 0.2, ["relu_sin"], is_time=True),
        ],
    ),
    "sharing": Part(
        sharing.rows,
        sharing.NAMES,
        sharing.SETTINGS,
        Sample(["matmul_small", "minilm"], "A short call and MiniLM."),
        [Figure("Four processes together, over one alone, the lowest", 0.85, combine=min)],
    ),
}


def text(results: dict[str, list[Row]], is_quick: bool) -> str:
    """The table of figures, and under it what the samples leave out."""
    lines, notes = [], []
    for name, rows in results.items():
        part = PARTS[name]
        for figure in part.figures:
            if cells := figure.cells(rows):
                wanted = figure.names or part.names
                count = sum(row.workload in wanted for row in rows)
                lines.append([figure.what, *cells, f"{count} of {len(wanted)}"])
        if is_quick and part.sample.note:
            notes.append(f"- {name}: {part.sample.note}")
    table = markdown(["Figure", "Measured", "Goal", "Verdict", "Rows"], lines)
    samples = ["These are from fixed samples. `full` runs every row.", "\n".join(notes)]
    return "\n\n".join(["## Figures", table, *(samples if notes else [])])
