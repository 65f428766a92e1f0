"""What this machine could do at best, on all of its cores: arithmetic, and moving memory."""

import ctypes
import hashlib
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.engines import cores, on_fusery
from benchmarks.files import CACHE, kept
from benchmarks.stopwatch import priority
from benchmarks.workloads import Function, Workload
from fusery.graph.primitives import Unary

# The fewest multiply-adds that give a float32 to within a few units in its last place: to reduce
# the argument, and for a polynomial. A float64 takes twice as many.
MULTIPLY_ADDS = {"exp": 9, "log": 10, "sin": 9, "cos": 9, "tanh": 11, "erf": 11, "sqrt": 3}


def of(workload: Workload, bytes_written: int, realtime: bool) -> tuple[str, float]:
    """Which of the two limits a workload, and the least seconds that this allows."""
    width = np.dtype(getattr(workload, "dtype", "float32")).itemsize / 4
    flops = workload.flops + width * function_flops(workload)
    bounds = {"arithmetic": width * flops / peak_flops(realtime)}
    if isinstance(workload, Function):
        moved = bytes_written + (workload.bytes_read or sum(x.nbytes for x in workload.inputs()))
        bounds["bandwidth"] = moved / bandwidth(moved, realtime)
    return max(bounds.items(), key=lambda bound: bound[1])


def function_flops(workload: Workload) -> int:
    """In `exp` and its like, as the program is written."""
    nodes = [node for node in on_fusery.graph_of(workload).every_node if isinstance(node.op, Unary)]
    return sum(2 * MULTIPLY_ADDS.get(node.op.fn, 0) * math.prod(node.shape) for node in nodes)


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
    flags = ["-O2", "-mcpu=native", "-ffp-contract=fast", "-shared", "-nostdlib"]
    command = [sys.executable, "-m", "ziglang", "cc", *flags, source, "-o"]
    return ctypes.CDLL(str(kept(path, lambda draft: subprocess.check_call([*command, draft]))))
