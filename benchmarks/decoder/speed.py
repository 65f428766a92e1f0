"""Tokens a second. Engines take turns, and a figure is the median of the rounds."""

import statistics
from argparse import Namespace
from contextlib import ExitStack

import numpy as np

from benchmarks import limits
from benchmarks.decoder import ENGINES, SESSION
from benchmarks.decoder.quality import divergence
from benchmarks.engines import cores
from benchmarks.processes import Process
from benchmarks.report import processor
from examples import chat

PROMPT, ANSWER, LATE = 128, 64, 1500
# The tokens before those that are timed, the tokens in all, and those in each call
PHASES = {
    "prompt": (0, PROMPT, PROMPT),
    "decode": (PROMPT, PROMPT + ANSWER, 1),
    "late": (LATE, LATE + ANSWER // 2, 1),
}
AGREEMENT = {"float32": 0.001, "int8": 0.05, "int4": 1.0}  # in nats, between the engines


def race(format: str, options: Namespace) -> tuple[dict[str, dict[str, float]], int, bool]:
    """Each engine's rate in each phase, the bytes of the weights, and whether the engines agree."""
    vocabulary = chat.read_config(options.model)["vocab_size"]
    ids = np.random.default_rng(0).integers(0, vocabulary, chat.ROOM)
    rates, ways, sizes = {}, [], []
    with ExitStack() as stack:
        for engine in options.engines:
            process = stack.enter_context(Process())
            count, size = process.call(f"{SESSION}:prepare", engine, options.model, format, False)
            ways += [(engine, process, way) for way in range(count)]
            sizes.append(size)
        first, *others = (
            each.call(f"{SESSION}:scores", way, ids[:PROMPT]) for _, each, way in ways
        )
        for phase in options.phases:
            rates[phase] = _best_rates(ways, ids, phase, options)
    return rates, sizes[0], all(divergence(first, each) < AGREEMENT[format] for each in others)


def _best_rates(ways: list, ids: np.ndarray, phase: str, options: Namespace) -> dict[str, float]:
    at, end, each = PHASES[phase]
    for _, process, way in ways if at else ():
        process.call(f"{SESSION}:scores", way, ids[:at])
    rounds = [
        [
            p.call(f"{SESSION}:rate", way, ids[:end], at, each, options.realtime)
            for _, p, way in ways
        ]
        for _ in range(options.rounds)
    ]
    best = {}
    for (engine, _, _), rates in zip(ways, zip(*rounds)):
        best[engine] = max(best.get(engine, 0), statistics.median(rates))
    return best


def report(options: Namespace) -> bool:
    """Whether the engines agree."""
    print(f"{cores()} cores of {processor()}. Tokens a second; 'late' is at position {LATE:,}.")
    speedups, all_agree = [], True
    for format in options.formats:
        rates, size, agree = race(format, options)
        bandwidth = limits.bandwidth(size, options.realtime)
        for phase, by_engine in rates.items():
            cells = [
                f"{ENGINES[engine]} {rate:.1f}"
                + (f" ({rate * size / bandwidth:.0%} of bandwidth)" if phase == "decode" else "")
                for engine, rate in by_engine.items()
            ]
            if len(by_engine) == len(ENGINES):
                speedup = by_engine["fusery"] / by_engine["llama_cpp"]
                speedups += [speedup] if phase != "late" else []
                cells.insert(0, f"{speedup:.2f}×")
            print(
                f"{format:8} {phase:7}", *cells, *([] if agree else ["WRONG"]), sep="  ", flush=True
            )
        all_agree &= agree
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"Prompts and decoding: geometric mean {mean:.2f}×, least {min(speedups):.2f}×")
    return all_agree
