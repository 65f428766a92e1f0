"""The language model of examples/chat.py beside llama.cpp: python -m benchmarks.decoder

Each engine is a module that only its own process imports. Its `load(model, format, every)` gives
the ways in which it can run, of which the fastest counts. A way is a function of some tokens and
how many came before them. It gives the scores after the last one, or with `every` after each.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.files import CACHE, kept

FORMATS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}  # ours, and llama.cpp's beside it
ENGINES = ("fusery", "llama_cpp")
SESSION = "benchmarks.decoder.session"

PROMPT, ANSWER, LATE = 128, 64, 1500
# The tokens before those that are timed, the tokens in all, and those in each call
PHASES = {
    "prompt": (0, PROMPT, PROMPT),
    "decode": (PROMPT, PROMPT + ANSWER, 1),
    "late": (LATE, LATE + ANSWER // 2, 1),
}


def engine(name: str):
    return pkgutil.resolve_name(f"benchmarks.decoder.on_{name}")


def cached(model: str, name: str, write: Callable[[Path], None]) -> Path:
    return kept(CACHE / f"{model.strip('/').replace('/', '--')}-{name}", write)
