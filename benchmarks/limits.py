"""What this machine could do at best, on all of its cores: arithmetic, and moving memory."""

import ctypes
import hashlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.engines import cores
from benchmarks.engines.exports import CACHE
from benchmarks.stopwatch import priority


@cache
def peak_flops(realtime: bool) -> float:
    """Float32 operations a second."""
    return _best_rate("multiply_and_add", [(5_000_000,)] * cores(), realtime)


def bandwidth(working_set: int, realtime: bool) -> float:
    """Bytes a second, read or copied, over the same `working_set` bytes again and again."""
    share = max(working_set // cores() // 1024, 1) * 1024
    buffers = [np.ones(share // 4 + 16, np.float32) for _ in range(cores())]
    starts = [each.ctypes.data + -each.ctypes.data % 64 for each in buffers]
    calls = [(max(2, 300_000_000 // share), start, share) for start in starts]
    return max(_best_rate(name, calls, realtime) for name in ("read_memory", "copy_memory"))


def _best_rate(name: str, calls: list[tuple[int, ...]], realtime: bool) -> float:
    function = getattr(_library(), name)
    function.argtypes, function.restype = [ctypes.c_size_t] * len(calls[0]), ctypes.c_double
    rates = []
    with ThreadPoolExecutor(len(calls)) as threads, priority(realtime):
        for _ in range(5):
            start = time.perf_counter()
            work = sum(threads.map(lambda arguments: function(*arguments), calls))
            rates.append(work / (time.perf_counter() - start))
    return max(rates)


@cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    path = CACHE / f"limits-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        flags = ["-O2", "-mcpu=native", "-ffp-contract=fast", "-shared", "-nostdlib"]
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", path], check=True
        )
    return ctypes.CDLL(str(path))
