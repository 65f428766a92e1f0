"""The steps that schedules and the tuner run in the sandbox, as steps.py has those of a build."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fusery import targets
from fusery.documents import Data
from fusery.errors import TargetError
from fusery.graph import Graph
from fusery.options import Options
from fusery.schedule.source import EMPTY
from fusery.tuning import bench
from fusery.tuning.processors import cpu_model
from fusery_compiler import driver, search
from fusery_compiler.ir import dialect, plan_format, reference
from fusery_compiler.ir.pass_events import reporting_to
from fusery_compiler.link import jit
from fusery_compiler.scheduling import Recipe, compile_recipe, plan_decided
from fusery_compiler.transform import Script, mlir_context, policy, queries, scope


def query(request: Data) -> Data:
    return dict(queries.answer(request))


def settle(schedule: Data) -> Data | None:
    """Vet a user's script, and give its digest and the form that a build takes."""
    with mlir_context():
        script = queries.read(schedule)
        policy.check_ops(script)
        return _alias(script)


def plan_tuned(graph: bytes, target: str, options: Data, answers: Data, place: Data | None) -> Data:
    """The `sources` of the kernels under recorded answers, and the `answers` that still count."""
    parsed, settings = Graph.from_json(graph), Options.of(options)
    plan, _ = plan_decided(parsed, target, settings, answers, place=place)
    return {"sources": plan.kernels, "answers": plan.decisions}


def settle_tuned(
    bests: Data, sources: dict[str, str], answers: Data, target: str, options: Data
) -> Data | None:
    """`settle` for the built-in schedule with these choices, less those that no longer fit it."""
    chosen = {
        name: choices
        for name, choices in bests.items()
        if search.still_allowed(sources[name], target, Options.of(options), choices)
    }
    with mlir_context():
        script = scope.with_selections(Script(EMPTY), chosen, target)
        return _alias(scope.with_decisions(script, answers))


def outline(graph: bytes, target: str, options: Data, answers: Data) -> Data:
    plan, found = search.outline(Graph.from_json(graph), target, Options.of(options), answers)
    return found | {"plan": plan_format.encode_plan(plan)}


def knobs(sources: dict[str, str], target: str, options: Data) -> Data:
    return {
        f"{name}: {kernel}": knob
        for kernel, source in sources.items()
        for name, knob in search.knobs(source, target, Options.of(options)).items()
    }


def compile_unchecked(source: str, choices: Data, target: str, options: Data) -> bytes:
    compiled = driver.compile_kernel(source, target, Options.of(options), choices)
    return plan_format.encode_kernel(compiled)


def survey(
    graph: bytes, target: str, options: Data, schedule: Data | None, sizes: Data | None
) -> Data:
    found = search.subjects(Graph.from_json(graph), target, Options.of(options), schedule, sizes)
    processor = cpu_model() if target in targets.runnable() else None
    return {"subjects": [vars(subject) for subject in found], "processor": processor}


def propose(
    subject: Data, target: str, options: Data, centre: Data, tried: list[Data], count: int
) -> list[Data]:
    found = search.Subject(**subject)
    return search.propose(found, target, Options.of(options), centre, tried, count)


def compile_candidate(
    subject: Data, choices: Data, target: str, options: Data, trace: bool
) -> Data:
    events: list[Data] = []
    recipe = replace(Recipe(**subject["recipe"]), choices=choices)
    with reporting_to(events.append if trace else None):
        compiled = compile_recipe(subject["source"], target, Options.of(options), recipe)
    return {"kernel": plan_format.encode_kernel(compiled), "events": events}


def link_candidate(source: str, kernel: bytes, target: str) -> Data:
    """A program of that one kernel, for a client to time."""
    plan = jit.plan_of(dialect.read(source), source)
    artifact = driver.link(plan, {jit.NAME: plan_format.decode_kernel(kernel)}, target)
    return {"manifest": artifact.manifest.to_bytes(), "blobs": dict(artifact.blobs)}


def sample(source: str, dims: list[int]) -> bytes:
    return reference.sample_of(dialect.read(source), dims).to_bytes()


def measure(
    source: str, dims: list[int], target: str, code: bytes, default: bytes | None, seconds: float
) -> Data:
    if target not in targets.runnable():
        raise TargetError(f"this worker cannot run {target}", hint='tune with on="client"')
    kernel = dialect.read(source)
    plan = jit.plan_of(kernel, source)

    def jitted(data: bytes) -> jit.JitProgram:
        return driver.link_in_process(plan, plan_format.decode_kernel(data), target)

    operands = bench.Bench(reference.sample_of(kernel, dims))
    contenders = jitted(code), jitted(default) if default else None
    with _machine_to_itself():
        return operands.judge(*contenders, seconds)


def _alias(script: Script) -> Data | None:
    """None for a script that asks for nothing, and so stands for the default build."""
    script = scope.settled(script)
    if script.is_empty and not (scope.selections(script) or scope.decisions(script)):
        return None
    return {"digest": script.digest, "schedule": script.to_data()}


@contextmanager
def _machine_to_itself() -> Iterator[None]:
    """Searches that share a machine time their candidates one at a time."""
    with Path(tempfile.gettempdir(), f"fusery-timing-{os.getuid()}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
