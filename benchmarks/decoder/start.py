"""Seconds until examples/chat.py prints its first token, and its peak memory by the end."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace

import numpy as np

from benchmarks.decoder import on_fusery
from examples import chat

TAG, QUESTION = "decoder:start", "What is the capital of France?"


def run(folder: str, *arguments: str) -> tuple[float, int]:
    """The peak is that of the chat's own process, and leaves out a local compiler's."""
    script = (
        "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__');"
        "print(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", script, chat.__file__, *arguments, "--temperature=0", QUESTION]
    settings = os.environ | {"FUSERY_CACHE": f"{folder}/cache", "FUSERY_DATA": f"{folder}/data"}
    settings.pop("FUSERY_URL", None)
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=settings) as process:
        process.stdout.read(1)
        seconds, rest = time.perf_counter() - start, process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, 1024 * int(rest.rpartition(b"VmHWM:")[2].split()[0])


def report(options: Namespace) -> bool:
    cache = np.array(chat.new_cache(chat.read_config(options.model))).nbytes
    print(
        f"The first token, and peak memory against the weights plus {cache / 1e6:.0f} MB of cache."
    )
    for format in options.formats:
        needed = on_fusery.weight_bytes(options.model, format, False) + cache
        model = ["--model", options.model]
        build = model if format == "float32" else [*model, "--quantize", format]
        with tempfile.TemporaryDirectory() as folder:
            cold = run(folder, *build)
            run(folder, *build, "--save", TAG)
            run(folder, *model, "--load", TAG)
            warm = run(folder, *model, "--load", TAG)
        for label, (seconds, peak) in (("cold", cold), ("from a tag", warm)):
            memory = f"{peak / 1e6:5.0f} MB, {peak / needed:.2f}×"
            print(f"{format:8} {label:11} {seconds:5.2f} s  {memory}", flush=True)
    return True
