"""One build of a whole model under some choices, as a job of its own, for the client to time."""

from fusery.documents import Data
from fusery.service.protocol import DEFAULT_SCHEDULE
from fusery.tuning.keys import Choices, decisions_in, knobs_in, subject_of
from fusery_compiler import toolchain
from fusery_compiler.ir.plan_format import decode_plan
from fusery_registry.builds.catalog import KernelKey
from fusery_registry.stores import Stored, records
from fusery_registry.stores.records import digest_of
from fusery_workers.kinds import building
from fusery_workers.kinds.schedules import STEPS
from fusery_workers.kinds.tuning.candidates import put_program, stored
from fusery_workers.kinds.tuning.credit import Variant
from fusery_workers.run import Run


def build_variant(run: Run) -> str:
    """Gives the blob of a `Variant`. It takes the plan of the one it is `like`, if that will do."""
    request = run.payload
    choices, like = request["choices"], request["like"] and read(run, request["like"])
    outline: Data
    if like and decisions_in(like.choices) == decisions_in(choices):
        plan, outline = (
            stored(run, like.plan),
            {"launches": like.launches, "decisions": like.decisions},
        )
    else:
        arguments = {"graph": run.graph(request["graph"]), "answers": decisions_in(choices)}
        outline = run.isolated(f"{STEPS}:outline", arguments | request["build"], shared=True)
        plan = outline.pop("plan")
    planned, knobs = decode_plan(plan), knobs_in(choices)
    kernels = {name: _kernel(run, name, x, knobs.get(name)) for name, x in planned.kernels.items()}
    arguments = {"plan": plan, "kernels": kernels, "target": request["build"]["target"]}
    code = put_program(run, run.isolated(f"{building.STEPS}:link_plan", arguments, shared=True))
    # A decision may replace a kernel, or lead to other decisions, and so leave choices idle.
    taken = planned.decisions | {key: x for key, x in choices.items() if subject_of(key) in kernels}
    variant = Variant(taken, plan=run.registry.blobs.put(plan), code=code, **outline)
    return run.registry.blobs.put(records.encode("variant", vars(variant)))


def read(run: Run, digest: str) -> Variant:
    return Variant(**records.decode("variant", Stored(stored(run, digest), "")) or {})


def _kernel(run: Run, name: str, source: str, choices: Choices | None) -> bytes:
    """One with its defaults is a build's. Others are filed apart, as nothing has checked them."""
    build, builds = run.payload["build"], run.registry.builds
    schedule = f"candidate-{digest_of(choices)}" if choices else DEFAULT_SCHEDULE
    key = KernelKey(name, schedule, build["target"], build["options"], toolchain.digest())
    if found := builds.kernel(key):
        return found
    arguments = {"source": source, "choices": choices} if choices else {"source": source}
    step = f"{STEPS}:compile_unchecked" if choices else f"{building.STEPS}:compile_kernel"
    kernel: bytes = run.isolated(
        step, arguments | build, seconds=run.payload["timeout_s"], shared=True
    )
    builds.put_kernel(key, kernel)
    return kernel
