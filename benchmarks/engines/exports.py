"""Files that one framework makes for another to run, kept between runs.

They are made in a separate process, so that no engine is timed with another one loaded.
"""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from benchmarks.engines import ENGINES, FUSERY, RELEASE
from benchmarks.files import CACHE, kept
from benchmarks.models import Example
from benchmarks.processes import Process
from benchmarks.workloads import Model, Workload

_exporter = Process(daemon=True)


def onnx_model(workload: Model) -> Example:
    if workload.stock:
        return workload.stock()
    return Example(onnx_file(workload), workload.named_inputs())


def onnx_file(workload: Workload) -> Path:
    if isinstance(workload, Model) and workload.stock:
        return workload.stock().path
    return cached(workload, "onnx", partial(_export, "on_torch", workload))


def stablehlo_file(workload: Workload) -> Path:
    return cached(workload, "mlir", partial(_export, "on_jax", workload))


def cached(workload: Workload, suffix: str, write: Callable[[Path], None]) -> Path:
    return kept(cache_path(workload, suffix), write)


def cache_path(workload: Workload, suffix: str) -> Path:
    """A name that changes with the workload's shapes, the programs and the peers' versions."""
    CACHE.mkdir(parents=True, exist_ok=True)
    fields = {name: value for name, value in vars(workload).items() if not callable(value)}
    digest = hashlib.sha256(f"{fields} {_surroundings()}".encode()).hexdigest()
    return CACHE / f"{workload.name}-{digest[:12]}.{suffix}"


def versions() -> dict[str, str]:
    """Of each engine that is installed."""
    found = {}
    for name, engine in ENGINES.items():
        if name != RELEASE and (distributions := list(metadata.distributions(name=engine.package))):
            found[name] = distributions[0].version
    return found


@cache
def _surroundings() -> str:
    programs = sorted((Path(__file__).parent.parent / "programs").glob("*.py"))
    peers = {name: version for name, version in versions().items() if name != FUSERY}
    return f"{peers} {[path.read_text() for path in programs if FUSERY not in path.name]}"


def _export(engine: str, workload: Workload, path: Path) -> None:
    _exporter.call(f"benchmarks.engines.{engine}:export", workload, path)
