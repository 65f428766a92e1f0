"""Making one artifact: plan, compile the kernels that the registry lacks, link, publish."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from fusery.documents import Data
from fusery.errors import ArgumentError, FuseryError, IntegrityError, UnavailableError
from fusery.formats.artifact import Artifact, Manifest
from fusery.service.protocol import DEFAULT_SCHEDULE
from fusery_compiler import toolchain
from fusery_compiler.ir.plan_format import decode_plan
from fusery_registry.audit.chain import fields
from fusery_registry.audit.subjects import owner, project_of_caller
from fusery_registry.builds.catalog import ArtifactKey, KernelKey
from fusery_registry.stores import records
from fusery_workers.cores import cores
from fusery_workers.kinds.schedules import SCRIPT_SECONDS, blaming_script, check_notes
from fusery_workers.run import Run, Suspend

STEPS = "fusery_workers.steps"
_BATCH = 16  # kernels in one job, at most, since other requests wait for its slot
_FEW = 3  # kernels, which compile sooner than jobs for them pass through a bucket


class _Order(NamedTuple):
    """A kernel to be compiled."""

    name: str
    source: str
    recipe: Data | None


def build(run: Run) -> Data | Suspend:
    key = ArtifactKey(**run.payload["key"])
    children = run.children()
    for child in children:
        # What a child was only kept from compiling is compiled below.
        if child.error and child.error["code"] != UnavailableError.code:
            raise FuseryError.from_problem(child.error)

    plan, recipes = _plan(run, key, run.payload["schedule"])
    orders = _orders(plan, recipes)
    kernels = _find_kernels(run, key, orders)
    missing = [order for order in orders if order.name not in kernels]
    if len(missing) > (_FEW if run.registry.store.remote else 1) and not children:
        batches = [
            {"key": key.to_data(), "orders": batch} for batch in _split(missing, _slots(run))
        ]
        jobs = [run.child("kernels", batch) for batch in batches]
        return Suspend(jobs, {"plan": run.registry.blobs.put(plan), "recipes": recipes})
    kernels |= {order.name: _compile(run, key, order) for order in missing}

    builds = run.registry.builds
    keeping = [partial(builds.put_kernel, _kernel_key(key, x), kernels[x.name]) for x in missing]
    *_, artifact = run.registry.store.together(*keeping, partial(_link, run, key, plan, kernels))
    builds.put_artifact(key, artifact, run.job)
    return {"kernels_compiled": len(missing) + sum(child.result or 0 for child in children)}


def rebuild(run: Run) -> Data:
    """Make the artifact of an audit entry again, from no stored kernel, and keep none of it."""
    number = run.payload.get("entry")
    link = run.registry.audit.chain.link(number) if type(number) is int and number > 0 else None
    entry = fields(link) if link and link.digest else {}
    project = project_of_caller(run.job.who)
    if "manifest" not in entry or project not in (None, owner(entry)):
        raise ArgumentError('a rebuild needs "entry", the number of a build in the audit log')
    key = ArtifactKey(**entry["key"])
    if key.toolchain != toolchain.digest():
        return {"outcome": "other toolchain"}
    record = records.read(run.registry.store, key.path, "artifact")  # even under a retired key
    if record is None or run.registry.builds.graph(key.graph) is None:
        return {"outcome": "deleted"}
    plan, recipes = _plan(run, key, record["schedule"])
    kernels = {order.name: _compile(run, key, order) for order in _orders(plan, recipes)}
    made = _link(run, key, plan, kernels).manifest.digest
    same = made == entry["manifest"] == record["manifest"]
    return {"outcome": "reproduced" if same else "differs", "manifest": made}


def compile_batch(run: Run) -> int:
    """Compile some of a build's kernels, and count those that no other job has made meanwhile."""
    key, builds = ArtifactKey(**run.payload["key"]), run.registry.builds
    with ThreadPoolExecutor(1) as meanwhile:  # so that the compiler does not wait for the store
        writes = [
            meanwhile.submit(builds.put_kernel, _kernel_key(key, order), _compile(run, key, order))
            for order in map(_Order._make, run.payload["orders"])
            if builds.kernel(_kernel_key(key, order)) is None
        ]
    return len([write.result() for write in writes])


def _plan(run: Run, key: ArtifactKey, schedule: Data | None) -> tuple[bytes, Data]:
    """The plan, and the recipes of the kernels that the schedule bears on."""
    if run.job.memo and (kept := run.registry.blobs.find(run.job.memo["plan"])):
        return kept, run.job.memo["recipes"]
    arguments = {"graph": run.graph(key.graph), "target": key.target, "options": key.options}
    with blaming_script(schedule is not None):
        planned = run.isolated(
            f"{STEPS}:plan",
            arguments | {"schedule": schedule, "place": key.place},
            shared=schedule is None,
        )
    if planned["graph"] != key.graph:
        raise IntegrityError("the stored graph does not match its hash", hint="submit it again")
    return bytes(planned["plan"]), planned["recipes"]


def _orders(plan: bytes, recipes: Data) -> list[_Order]:
    sources = decode_plan(plan).kernels
    return [_Order(name, source, recipes.get(name)) for name, source in sources.items()]


def _kernel_key(key: ArtifactKey, order: _Order) -> KernelKey:
    schedule = order.recipe["digest"] if order.recipe else DEFAULT_SCHEDULE
    return KernelKey(order.name, schedule, key.target, key.options, key.toolchain)


def _find_kernels(run: Run, key: ArtifactKey, orders: Iterable[_Order]) -> dict[str, bytes]:
    keys = [_kernel_key(key, order) for order in orders]
    found = run.registry.store.each(run.registry.builds.kernel, keys)
    return {each.kernel: data for each, data in zip(keys, found) if data}


def _slots(run: Run) -> int:
    """How many jobs could compile at once."""
    workers = [each for each in run.registry.workers.present() if run.job.queue in each.queues]
    return sum(worker.slots for worker in workers) or cores()


def _split(orders: list[_Order], slots: int) -> Iterator[list[_Order]]:
    """Few batches, since each costs a job and a process, and ever smaller ones, so that the slots
    end together. The first kernels of a plan, which pack weights, are light, and so go last."""
    while orders:
        size = min(math.ceil(len(orders) / (2 * slots)), _BATCH)
        yield orders[-size:]
        orders = orders[:-size]


def _compile(run: Run, key: ArtifactKey, order: _Order) -> bytes:
    recipe = order.recipe["fields"] if order.recipe else None
    scripted = bool(recipe and recipe["script"])
    arguments = {"source": order.source, "target": key.target, "options": key.options}
    try:
        with blaming_script(scripted):
            kernel: bytes = run.isolated(
                f"{STEPS}:compile_kernel",
                arguments | {"recipe": recipe},
                seconds=SCRIPT_SECONDS if scripted else None,
                shared=not scripted,
            )
    except FuseryError as error:
        error.where = error.where or f"kernel {order.name[:12]} for {key.target}"
        raise
    return kernel


def _link(run: Run, key: ArtifactKey, plan: bytes, kernels: dict[str, bytes]) -> Artifact:
    arguments = {"plan": plan, "kernels": kernels, "target": key.target}
    linked = run.isolated(f"{STEPS}:link_plan", arguments, shared=True)
    artifact = Artifact(Manifest.from_bytes(linked["manifest"]), linked["blobs"])
    notes = artifact.manifest.notes | check_notes(key, artifact.manifest)
    notes |= {"place": key.place} if key.place else {}
    return artifact.replace(
        graph=key.graph, schedule=key.schedule, options=key.options, notes=notes
    )
