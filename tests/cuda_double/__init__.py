"""A test double of NVIDIA's driver, which runs the PTX of our kernels on the CPU."""

import ctypes
import fcntl
import subprocess
import sys
from functools import cache
from pathlib import Path

from fusery_compiler import native, toolchain
from tests import tools

SOURCES = Path(__file__).parent
COUNTS = (
    "launches graphs replays updates cubins ptxs modules streams uploads downloads waits_for_all"
)


@cache
def folder():
    """Where its libcuda.so.1 is, built on first use."""
    name = "".join(toolchain.source_digest(path)[:8] for path in (SOURCES, native.SOURCES))
    place = tools.ROOT / "cuda-double" / name
    place.mkdir(parents=True, exist_ok=True)
    with (place / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (place / "libcuda.so.1").exists():
            compiler = [sys.executable, "-m", "ziglang", "cc", "-O2", "-Wall", "-shared", "-fPIC"]
            flags = ["-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", f"-I{native.SOURCES}", "-lm"]
            sources = sorted(SOURCES.glob("*.c"))
            subprocess.run([*compiler, *flags, *sources, "-o", place / "draft.so"], check=True)
            (place / "draft.so").rename(place / "libcuda.so.1")
    return place


def counts():
    """How often things have happened, and how many modules, streams and bytes are alive.

    For a process that was started with the double on its library path.
    """
    library, names = ctypes.CDLL("libcuda.so.1"), COUNTS.split()
    library.cuda_double_bytes.restype = ctypes.c_size_t
    numbers = (ctypes.c_long * len(names)).in_dll(library, "cuda_double_counts")
    return dict(zip(names, numbers)) | {"bytes": library.cuda_double_bytes()}
