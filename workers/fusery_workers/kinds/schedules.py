"""Reading schedules: a client's questions, and the aliases by which the API finds builds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fusery.documents import Data
from fusery.errors import CompileError, ScheduleError
from fusery.formats.artifact import Manifest
from fusery.service.protocol import DEFAULT_SCHEDULE
from fusery.tuning.keys import decisions_in
from fusery_registry.builds.catalog import ArtifactKey
from fusery_registry.builds.tuning import BUILT_IN, WHOLE_MODEL, TuningKey
from fusery_workers.run import Run

STEPS = "fusery_workers.schedule_steps"
SCRIPT_SECONDS = 30.0  # for a step that a user's script can prolong


@contextmanager
def blaming_script(blamed: bool = True) -> Iterator[None]:
    """MLIR aborts on many scripts that verify. That is the script's fault, and not a 500."""
    try:
        yield
    except CompileError as error:
        if not blamed:
            raise
        slow = error.details.get("timed_out") or "timer expired" in error.message
        raise ScheduleError(
            "the schedule keeps the compiler busy too long"
            if slow
            else f"under this schedule, {error.message}",
            hint="unroll less, or vectorise smaller tiles"
            if slow
            else "remove ops until it stops, to find the one that does not apply",
            where=error.where,
            details=error.details | {"timed_out": bool(slow)},
        ) from None


def check_notes(key: ArtifactKey, manifest: Manifest) -> Data:
    """What a manifest says of its schedule, and of the check against the reference."""
    checks = [kernel.notes["checked"] for kernel in manifest.kernels if "checked" in kernel.notes]
    notes: Data = {}
    if checks:
        notes["check"] = (
            "passed" if all(checks) else f"not checked: the worker cannot run {key.target}"
        )
    if key.schedule != DEFAULT_SCHEDULE:
        notes["scheduled"] = [
            kernel.hash for kernel in manifest.kernels if kernel.notes.get("scheduled")
        ]
    return notes


def query(run: Run) -> Any:
    with blaming_script():
        return run.isolated(f"{STEPS}:query", {"request": run.payload}, seconds=SCRIPT_SECONDS)


def alias(run: Run) -> None:
    settled = settle(run, run.payload)
    run.registry.schedules.put_alias(run.job.id, settled["digest"], settled["schedule"])


def settle(run: Run, question: Data) -> Data:
    """A schedule's digest, and the schedule as the planner takes it."""
    if "schedule" in question:
        with blaming_script():
            settled = run.isolated(f"{STEPS}:settle", question, seconds=SCRIPT_SECONDS)
    else:
        settled = _tuned(run, question)
    return settled or {"digest": DEFAULT_SCHEDULE, "schedule": None}


def _tuned(run: Run, question: Data) -> Data | None:
    """The best known decisions for a graph, and choices for the kernels that those lead to."""
    target, options = question["target"], question["options"]

    def best(subject: str, script: str) -> Data:
        key = TuningKey(subject, target, script, options, question["processor"])
        return dict((run.registry.tuning.best(key) or {}).get("choices", {}))

    where = {"target": target, "options": options}
    arguments = {"graph": run.graph(question["graph"]), "place": question.get("place"), **where}
    answers = decisions_in(best(question["graph"], WHOLE_MODEL))
    planned = run.isolated(f"{STEPS}:plan_tuned", arguments | {"answers": answers})
    bests = {name: found for name in planned["sources"] if (found := best(name, BUILT_IN))}
    planned["sources"] = {name: planned["sources"][name] for name in bests}
    settled: Data | None = run.isolated(f"{STEPS}:settle_tuned", planned | where | {"bests": bests})
    return settled
