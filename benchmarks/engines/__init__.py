"""The engines. Each is a module that only its own process imports.

Its `prepare(workload)` gives the ways in which the engine can run the workload, of which the
fastest counts, and none where the engine does not apply. Each way is a function from NumPy arrays
to a fresh NumPy array.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.processes import Process
from tests.environments import RELEASE


@dataclass(frozen=True)
class Engine:
    title: str
    package: str  # whose version is reported
    prepare: str  # module:function, under this package
    setup: str = ""  # the same, of what its process does first


FUSERY = "fusery"
ENGINES = {  # results are checked against those of the first that applies
    "numpy": Engine("NumPy", "numpy", "on_numpy:prepare"),
    "torch": Engine("PyTorch", "torch", "on_torch:prepare"),
    "onnxruntime": Engine("ONNX Runtime", "onnxruntime", "on_onnxruntime:prepare"),
    "openvino": Engine("OpenVINO", "openvino", "on_openvino:prepare"),
    "torch.compile": Engine("torch.compile", "torch", "on_torch:prepare_compiled"),
    "jax": Engine("JAX", "jax", "on_jax:prepare"),
    "iree": Engine("IREE", "iree-base-compiler", "on_iree:prepare"),
    RELEASE: Engine(RELEASE, "fusery", "on_fusery:prepare", "on_release:enter"),
    FUSERY: Engine("Fusery", "fusery", "on_fusery:prepare"),
}
_OTHER_TITLES = {  # of those that race only in other suites
    "alone": "One process alone",
    "fixed": "Fusery, fixed",
    "inductor": "Inductor",
    "llama_cpp": "llama.cpp",
    "numba": "Numba",
}


class Engines(dict[str, Process]):
    """A process for each name, which lasts from one workload to the next."""

    def __missing__(self, name: str) -> Process:
        setup = ENGINES[name].setup if name in ENGINES else ""
        return self.setdefault(name, Process(setup=setup and f"{__name__}.{setup}"))

    def of(self, names: Iterable[str]) -> dict[str, Process]:
        return {name: self[name] for name in names}

    def close(self) -> None:
        for process in self.values():
            process.close()

    def __enter__(self) -> "Engines":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def title(engine: str) -> str:
    return ENGINES[engine].title if engine in ENGINES else _OTHER_TITLES[engine]


def cores() -> int:
    """How many this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
