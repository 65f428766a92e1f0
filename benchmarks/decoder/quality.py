"""How far each engine's narrow formats stray from its own float32, on Python's manual."""

import re
from argparse import Namespace
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.decoder import ENGINES, FORMATS, SESSION
from benchmarks.engines import Engines, title
from examples import chat

PASSAGE = 512  # tokens


def passages(model: str, count: int) -> list[np.ndarray]:
    """Paragraphs of prose, from places spread over the manual."""
    from tokenizers import Tokenizer

    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    prose = [" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][a-z]* ", each)]
    tokenizer = Tokenizer.from_file(str(chat.fetch(model, "tokenizer.json")))
    ids = np.array(tokenizer.encode("\n\n".join(dict.fromkeys(prose))).ids)
    return [part[:PASSAGE] for part in np.array_split(ids, count)]


def divergence(exact: np.ndarray, scores: np.ndarray) -> float:
    """The mean KL divergence of the softmax of `scores` from that of `exact`, in nats."""
    pairs = zip(*(map(_log_softmax, np.atleast_2d(each)) for each in (exact, scores)))
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def measure(engine: str, options: Namespace) -> dict[str, tuple[float, float]]:
    """For each narrow format, its divergence and its bits a weight."""
    narrow = [format for format in options.formats if format != "float32"]
    found = {format: [] for format in narrow}
    with Engines() as held:

        def ask(format: str, function: str, argument: object) -> Any:
            return held[format].call(
                f"{SESSION}:{function}", engine, options.model, format, argument
            )

        sizes = {format: ask(format, "weight_bytes", True) for format in ("float32", *narrow)}
        for ids in passages(options.model, max(options.tokens // PASSAGE, 1)):
            exact = ask("float32", "all_scores", ids)
            for format in narrow:
                found[format].append(divergence(exact, ask(format, "all_scores", ids)))
    return {each: (np.mean(found[each]), 32 * sizes[each] / sizes["float32"]) for each in narrow}


def report(options: Namespace) -> bool:
    """Whether ours are no worse, at no more bits."""
    print(f"KL divergence from float32 over {options.tokens:,} tokens, and bits a weight.")
    results = {engine: measure(engine, options) for engine in options.engines}
    for engine, formats in results.items():
        for format, (nats, bits) in formats.items():
            name = format if engine == "fusery" else FORMATS[format]
            print(f"{title(engine):10} {name:5} {nats:.5f} at {bits:.3f} bits")
    ours, theirs = (results.get(engine, {}) for engine in ENGINES)
    return all(np.less_equal(ours[each], theirs[each]).all() for each in ours.keys() & theirs)
