"""The language model of examples/chat.py beside llama.cpp: python -m benchmarks.decoder

Each engine is a module that only its own process imports. Its `load(model, format, every)` gives
the ways in which it can run, of which the fastest counts. A way is a function of some tokens and
how many came before them. It gives the scores after the last one, or with `every` after each.
"""

import os
import pkgutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.engines.exports import CACHE

FORMATS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}  # ours, and llama.cpp's beside it
ENGINES = {"fusery": "Fusery", "llama_cpp": "llama.cpp"}
SESSION = "benchmarks.decoder.session"


def engine(name: str):
    return pkgutil.resolve_name(f"benchmarks.decoder.on_{name}")


def cached(model: str, name: str, write: Callable[[Path], None]) -> Path:
    path = CACHE / f"{model.strip('/').replace('/', '--')}-{name}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_name(f"{path.name}.{os.getpid()}"))
        partial.replace(path)
    return path
