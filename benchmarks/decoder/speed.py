"""The time of a token: in a prompt, after it, and late in a conversation."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks import command, limits
from benchmarks.contest import Contest, Row, Settings
from benchmarks.decoder import ENGINES, SESSION
from benchmarks.decoder.quality import divergence
from benchmarks.engines import Engines
from examples import chat

SETTINGS = Settings(rounds=5, round_seconds=0.1)
AGREEMENT = {"float32": 0.001, "int8": 0.05, "int4": 1.0}  # in nats, between the engines


def rows(
    names: Sequence[str],
    engines: Engines,
    settings: Settings,
    model: str = chat.MODEL,
    chosen: Sequence[str] = ENGINES,
) -> Iterator[Row]:
    """A name is a format and a phase, such as "int8 prompt"."""
    for name in names:
        format, phase = name.split()
        contest = Contest(name, engines.of(reversed(chosen)), settings)
        # Not side by side: llama.cpp's threads spin at each barrier, whoever else needs the core.
        contest.prepare(f"{SESSION}:prepare", model, format, phase, first_call=True)
        contest.check(partial(_disagreement, AGREEMENT[format]))
        row = contest.run()
        rates = [f"{1 / row.seconds[engine]:,.1f}" for engine in chosen if engine in row.seconds]
        row.notes = {"Tokens a second": " to ".join(rates)}
        if phase == "decode" and chosen[0] in row.seconds:  # which reads each weight once
            size = engines[chosen[0]].call(
                f"{SESSION}:weight_bytes", chosen[0], model, format, False
            )
            row.limit_seconds = size / limits.bandwidth(size, settings.realtime)
            row.limited_by = "bandwidth"
        yield row


def _disagreement(most: float, scores: np.ndarray, expected: np.ndarray) -> str | None:
    nats = divergence(scores, expected)
    return None if nats < most else f"its scores diverge by {nats:.2g} nats"


def report(options: Namespace) -> bool:
    """Whether the engines agree."""
    options.names = [f"{format} {phase}" for format in options.formats for phase in options.phases]
    chosen = [engine for engine in ENGINES if engine in options.engines]
    return not command.run(partial(rows, model=options.model, chosen=chosen), options, SETTINGS)
