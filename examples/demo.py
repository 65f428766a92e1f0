"""Start a service, compile a sentence encoder once for every size, and rank sentences with it."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import fusery as fy

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH, TOKENS = fy.Dim("batch", max=32), fy.Dim("tokens", max=512)
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The cat is asleep on a warm windowsill.",
    "A compiler that fuses kernels speeds up deep learning models.",
    "Knead the dough for ten minutes, then let it rise.",
    "Inference is quicker on a processor with wide vector units.",
    "She ran the marathon in under three hours.",
]

Inputs = dict[str, np.ndarray]
Tokenize = Callable[[list[str]], Inputs]  # pads a batch to its longest text


@contextmanager
def service(folder: Path) -> Iterator[str]:
    """The URL of a new service with an empty registry."""
    command = [sys.executable, "-m", "fusery", "serve", "--port", "0", "--data", str(folder)]
    log = folder / "service.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            greeting = process.stdout.readline()
            if not greeting:
                sys.exit(f"The service did not start:\n{log.read_text()}")
            print(greeting.strip())
            yield greeting.split()[-1]
        finally:
            process.terminate()
    print("The service has stopped.")


def minilm() -> tuple[fy.Graph, Tokenize] | None:
    """The stock ONNX export and its tokenizer, or None if the model hub cannot be reached."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        model = hf_hub_download(MODEL, "onnx/model.onnx")
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    except Exception as error:  # the hub's client raises those of several libraries
        print(f"The model hub cannot be reached ({type(error).__name__}).")
        return None
    tokenizer.enable_truncation(TOKENS.max)
    tokenizer.enable_padding()

    def tokenize(texts: list[str]) -> Inputs:
        encoded = tokenizer.encode_batch(texts)
        return {
            "input_ids": np.array([each.ids for each in encoded]),
            "attention_mask": np.array([each.attention_mask for each in encoded]),
            "token_type_ids": np.array([each.type_ids for each in encoded]),
        }

    return fy.from_onnx(model, dims={"batch_size": BATCH, "sequence_length": TOKENS}), tokenize


def built_in() -> tuple[fy.Graph, Tokenize]:
    """An untrained network over pairs of letters. It sees likeness of spelling, not of meaning."""
    rng = np.random.default_rng(0)
    letters = rng.standard_normal((256, 128), np.float32)
    mixer = rng.standard_normal((128, 384), np.float32) / 16

    def encode(input_ids, attention_mask):
        embedded = letters[input_ids]
        pairs = embedded * np.concatenate([embedded[:, :1], embedded[:, :-1]], axis=1)[..., ::-1]
        return np.tanh(pairs @ mixer) * attention_mask[..., None].astype(np.float32)

    def tokenize(texts: list[str]) -> Inputs:
        longest = max(map(len, texts))
        ids = np.array([list(text.lower().encode().ljust(longest, b"\0")) for text in texts])
        return {"input_ids": ids, "attention_mask": np.sign(ids)}

    spec = fy.Spec((BATCH, TOKENS), "int64")
    return fy.trace(encode, spec, spec), tokenize


def compile_and_report(label: str, client: fy.Client, graph: fy.Graph) -> fy.Build:
    start = time.perf_counter()
    build = client.compile(graph)
    seconds = time.perf_counter() - start
    print(f"{label:13} {seconds:7.3f} s   cached={build.cached}, {build.kernels_compiled} kernels")
    return build


def time_and_report(run: Callable[..., np.ndarray], inputs: Inputs) -> None:
    times = timeit.repeat(lambda: run(**inputs), number=1, repeat=20)
    batch, tokens = inputs["input_ids"].shape
    print(
        f"{'Run time':13} {1e3 * statistics.median(times):7.3f} ms  for {batch} x {tokens} tokens"
    )


def rank(states: np.ndarray, mask: np.ndarray) -> None:
    vectors = (states * mask[..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print(f"\nMost like: {QUERY}")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES), reverse=True):
        print(f"  {score:6.3f}  {sentence}")
    print()


def main() -> None:
    found = minilm()
    print(f"Using {MODEL if found else 'a small built-in network instead of MiniLM'}.")
    graph, tokenize = found or built_in()
    with tempfile.TemporaryDirectory() as name, service(folder := Path(name)) as url:
        compile_and_report("Cold compile", fy.Client(url, cache_dir=folder / "first"), graph)
        other = fy.Client(url, cache_dir=folder / "second")
        run = compile_and_report("Cache hit", other, graph).load()
        print(f"One build for {run.target} takes up to {BATCH.max} x {TOKENS.max} tokens.")
        inputs = tokenize([QUERY, *SENTENCES])
        for each in (tokenize([QUERY]), tokenize([" ".join(SENTENCES)]), inputs):
            time_and_report(run, each)
        rank(run(**inputs), inputs["attention_mask"])


if __name__ == "__main__":
    main()
