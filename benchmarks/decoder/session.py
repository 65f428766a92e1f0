"""What runs inside an engine's process, which holds the model in one format at a time."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from benchmarks import stopwatch
from benchmarks.decoder import PHASES, PROMPT, engine
from examples import chat

Step = Callable[[np.ndarray, int], np.ndarray]


@lru_cache(maxsize=1)
def steps_of(name: str, model: str, format: str, every: bool) -> list[Step]:
    return engine(name).load(model, format, every)


def weight_bytes(name: str, model: str, format: str, every: bool) -> int:
    return engine(name).weight_bytes(model, format, every)


def all_scores(name: str, model: str, format: str, ids: np.ndarray) -> np.ndarray:
    result = np.array(steps_of(name, model, format, True)[0](ids, 0))
    stopwatch.wait_until_quiet()
    return result


def prepare(name: str, model: str, format: str, phase: str) -> list[stopwatch.Way]:
    ids = np.random.default_rng(0).integers(0, chat.read_config(model)["vocab_size"], chat.ROOM)
    at, end, each = PHASES[phase]

    def way(step: Step) -> stopwatch.Way:
        def run() -> None:
            for place in range(at, end, each):
                step(ids[place : place + each], place)

        scores = np.array(step(ids[:PROMPT], 0))
        if at > PROMPT:
            step(ids[:at], 0)
        return stopwatch.Way(run, lambda: scores, count=end - at)

    return [way(step) for step in steps_of(name, model, format, False)]
