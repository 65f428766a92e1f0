"""Making one artifact: plan, compile the kernels that the registry lacks, link, publish."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from fusery.artifact import Artifact, Manifest
from fusery.errors import FuseryError, IntegrityError, UnsupportedError
from fusery.protocol import Data
from fusery_compiler.plan_format import decode_plan
from fusery_registry.builds import DEFAULT_SCHEDULE, ArtifactKey, KernelKey
from fusery_workers.run import Run, Suspend

STEPS = "fusery_workers.steps"
_BATCHES = 64  # at most this many jobs share a build's kernels
_READERS = 16  # a bucket answers slowly, but many requests at once


def build(run: Run) -> Data | Suspend:
    key = ArtifactKey(**run.payload["key"])
    if run.payload["schedule"] is not None or key.place:
        raise UnsupportedError("this worker takes no schedule and no placement")
    children = run.children()
    for child in children:
        if child.error:
            raise FuseryError.from_problem(child.error)

    plan = _plan(run, key)
    sources = decode_plan(plan).kernels
    kernels = _find_kernels(run, key, sources)
    missing = {name: source for name, source in sources.items() if name not in kernels}
    if len(missing) > 1 and not children:
        batches = [{"key": key.to_data(), "sources": batch} for batch in _split(missing)]
        jobs = [run.child("kernels", batch) for batch in batches]
        return Suspend(jobs, {"plan": run.registry.blobs.put(plan)})
    kernels |= {name: _compile(run, key, name, source) for name, source in missing.items()}

    arguments = {"plan": plan, "kernels": kernels, "target": key.target}
    linked = run.isolated(f"{STEPS}:link_plan", arguments)
    _publish(run, key, Artifact(Manifest.from_bytes(linked["manifest"]), linked["blobs"]))
    return {"kernels_compiled": len(missing) + sum(child.result for child in children)}


def compile_batch(run: Run) -> int:
    """Compile some of a build's kernels, and count those that no other job has made meanwhile."""
    key, compiled = ArtifactKey(**run.payload["key"]), 0
    for name, source in run.payload["sources"].items():
        if run.registry.builds.kernel(_kernel_key(key, name)) is None:
            _compile(run, key, name, source)
            compiled += 1
    return compiled


def _plan(run: Run, key: ArtifactKey) -> bytes:
    if run.job.memo and (kept := run.registry.blobs.find(run.job.memo["plan"])):
        return kept
    arguments = {"graph": run.graph(key.graph), "target": key.target, "options": key.options}
    planned = run.isolated(f"{STEPS}:plan", arguments)
    if planned["graph"] != key.graph:
        raise IntegrityError("the stored graph does not match its hash", hint="submit it again")
    return bytes(planned["plan"])


def _kernel_key(key: ArtifactKey, name: str) -> KernelKey:
    return KernelKey(name, DEFAULT_SCHEDULE, key.target, key.options, key.toolchain)


def _find_kernels(run: Run, key: ArtifactKey, names: Iterable[str]) -> dict[str, bytes]:
    keys = [_kernel_key(key, name) for name in names]
    with ThreadPoolExecutor(_READERS) as readers:
        found = readers.map(run.registry.builds.kernel, keys)
        return {each.kernel: data for each, data in zip(keys, found) if data}


def _split(sources: dict[str, str]) -> list[dict[str, str]]:
    items, size = list(sources.items()), math.ceil(len(sources) / _BATCHES)
    return [dict(items[start : start + size]) for start in range(0, len(items), size)]


def _compile(run: Run, key: ArtifactKey, name: str, source: str) -> bytes:
    arguments = {"source": source, "target": key.target, "options": key.options}
    try:
        kernel: bytes = run.isolated(f"{STEPS}:compile_kernel", arguments)
    except FuseryError as error:
        error.where = error.where or f"kernel {name[:12]} for {key.target}"
        raise
    run.registry.builds.put_kernel(_kernel_key(key, name), kernel)
    return kernel


def _publish(run: Run, key: ArtifactKey, artifact: Artifact) -> None:
    described = artifact.replace(graph=key.graph, schedule=key.schedule, options=key.options)
    run.registry.builds.put_artifact(key, described)
