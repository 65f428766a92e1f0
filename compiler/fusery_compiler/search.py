"""What there is to tune: a model's decisions and knobs, or one kernel's candidates in order."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusery.documents import Data
from fusery.errors import ArgumentError, ScheduleError
from fusery.graph import Graph
from fusery.options import Options
from fusery.placement import CPU
from fusery.schedule.choices import OTHERS, Selection
from fusery_compiler import driver
from fusery_compiler.ir import instances, procedure_text
from fusery_compiler.ir.kernel import Kernel
from fusery_compiler.ir.plan import Launch, Plan, loop_depths
from fusery_compiler.planner.planning import Fusion
from fusery_compiler.scheduling import Recipe, plan_decided, plan_scheduled
from fusery_compiler.transform import Script, mlir_context, queries, scope

Choices = dict[str, Selection]

_MOST_KERNELS = 32
_LEAST_SHARE = 0.002  # of the estimated work
_USUAL_STEPS = 32  # of a loop, for that estimate
_MOST_VISITS = 20_000  # constraints may rule out nearly all of an enormous space


@dataclass(frozen=True)
class Subject:
    """A kernel worth tuning, as JSON values."""

    kernel: str
    label: str
    launches: int
    work: int  # an estimate, for all of them
    source: str
    recipe: dict[str, Any]
    default: Choices
    sizes: list[list[int]]  # its dims: where it is timed, and then where it must not be much slower


def outline(graph: Graph, target: str, options: Options, answers: Choices) -> tuple[Plan, Data]:
    """The plan under these answers; and its `launches` and `decisions`, with the nodes of each.

    Nodes go by their places in the graph, which are the same whatever is decided.
    """
    seen: dict[str, Any] = {}
    plan, decisions = plan_decided(graph, target, options, answers, seen.__setitem__)
    places = {node.origin: place for place, node in enumerate(graph.every_node)}

    def nodes(origins: Iterable[str]) -> list[int]:
        return sorted({places[origin] for origin in origins if origin in places})

    steps = [step for step in plan.run if isinstance(step, Launch)]
    launches = [
        {"kernel": step.kernel, "nodes": nodes(x.source.origin for x in kernel.stages if x.source)}
        for step, kernel in zip(steps, seen["fuse"].run, strict=True)
    ]
    described = {
        key: {
            "default": each.default,
            "options": sorted(each.options),
            "nodes": nodes(each.origins),
        }
        for key, each in decisions.items()
    }
    return plan, {"launches": launches, "decisions": described}


def knobs(source: str, target: str, options: Options) -> Data:
    """The `default` of each of a kernel's knobs, and the `options` that its constraints allow."""
    if procedure_text.is_procedure(source):
        return {}
    text, defaults = driver.kernel_space(source, target, options)
    with mlir_context():
        script = Script(text)
        return {
            name: {
                "default": defaults[name],
                "options": [x for x in each if script.active(defaults | {name: x}) is not None],
            }
            for name, each in _open_choices(script).items()
        }


def subjects(
    graph: Graph,
    target: str,
    options: Options,
    schedule: Any,
    sizes: Mapping[str, int] | None = None,
) -> list[Subject]:
    """The kernels that `schedule` applies to, or with none all, the most work first.

    `sizes` are the values at which to time some of the graph's dims, by name.
    """
    seen: dict[str, Any] = {}
    plan, recipes = plan_scheduled(
        graph, target, options, schedule and _started(schedule), seen.__setitem__
    )
    fusion: Fusion = seen["fuse"]
    steps = [step for step in plan.run if isinstance(step, Launch)]
    first: dict[str, tuple[str, Kernel]] = {}
    for step, kernel in zip(steps, fusion.run, strict=True):
        if not kernel.call:  # a procedure has no knobs
            first.setdefault(step.kernel, (step.label, kernel))
    given = {dim: sizes[dim.name] for dim in graph.dims if sizes and dim.name in sizes}
    runs: Counter[str] = Counter()
    for step, depth in zip(steps, loop_depths(plan.run)):
        runs[step.kernel] += _USUAL_STEPS**depth
    found = []
    for name, launches in Counter(step.kernel for step in steps if step.kernel in first).items():
        recipe, source, (label, kernel) = (
            recipes.get(name, Recipe()),
            plan.kernels[name],
            first[name],
        )
        if kernel.dims and kernel.device != CPU:
            raise ArgumentError(
                "a GPU's kernels cannot be tuned with open sizes", hint="tune at fixed sizes"
            )
        if (schedule is None or recipe.script) and (at := instances.for_timing(kernel, given)):
            work = instances.instance(kernel, at[0]).work * runs[name]
            found.append(Subject(name, label, launches, work, source, vars(recipe), {}, at))
    if schedule is not None and not found:
        raise ScheduleError("the schedule matches no kernel, so there is nothing to tune")
    least = _LEAST_SHARE * sum(subject.work for subject in found)
    found = sorted((each for each in found if each.work >= least), key=lambda each: -each.work)
    with mlir_context():
        return [replace(x, default=_space(x, target, options)[1]) for x in found[:_MOST_KERNELS]]


def propose(
    subject: Subject,
    target: str,
    options: Options,
    centre: Choices,
    tried: Sequence[Choices],
    count: int,
) -> list[dict[str, Any]]:
    """The choices and digests of the next candidates. None are left once the space is spent."""
    with mlir_context():
        script, _ = _space(subject, target, options)
        seen = set(map(_identity, tried))
        fresh = (each for each in outward(script, centre) if _identity(each) not in seen)
        return [
            {"choices": choices, "digest": script.resolve(choices).digest}
            for choices in itertools.islice(fresh, count)
        ]


def still_allowed(source: str, target: str, options: Options, choices: Choices) -> bool:
    """Whether a record, perhaps of an older compiler, fits the kernel's built-in script."""
    text, defaults = driver.kernel_space(source, target, options)
    with mlir_context():
        try:
            Script(text).resolve(defaults | choices)
        except ScheduleError:
            return False
    return True


def outward(script: Script, centre: Mapping[str, Selection]) -> Iterator[Choices]:
    """Every candidate, by its distance from `centre`, which comes first.

    A step to the neighbouring option counts 1, and each choice that differs at all counts 1 more.
    """
    axes = _open_choices(script)
    start = tuple(
        options.index(centre[name]) if centre.get(name) in options else 0
        for name, options in axes.items()
    )
    pending, visited, given = [(0, start)], {start}, set()
    while pending and len(visited) < _MOST_VISITS:
        _, point = heapq.heappop(pending)
        moved = {name: options[i] for (name, options), i in zip(axes.items(), point)}
        active = script.active({**centre, **moved})
        if active is not None and _identity(active) not in given:
            given.add(_identity(active))
            yield active
        for (axis, options), step in itertools.product(enumerate(axes.values()), (-1, 1)):
            near = (*point[:axis], point[axis] + step, *point[axis + 1 :])
            if 0 <= near[axis] < len(options) and near not in visited:
                visited.add(near)
                distance = sum(abs(a - b) + (a != b) for a, b in zip(near, start))
                heapq.heappush(pending, (distance, near))


def _open_choices(script: Script) -> dict[str, tuple[Selection, ...]]:
    return {x.name: x.options for x in script.choices() if x.options and x.selected is None}


def _identity(choices: Choices) -> str:
    return repr(sorted(choices.items()))


def _started(schedule: Any) -> dict[str, str]:
    """A user's script with its first candidate as the default."""
    with mlir_context():
        script = queries.read(schedule)
        chosen = scope.selections(script)
        if OTHERS not in chosen:
            first = script.enumerate(1)
            if not first:
                raise ScheduleError("the schedule's constraints rule out every candidate")
            script = scope.with_selections(script, chosen | {OTHERS: first[0]})
        return script.to_data()


def _space(subject: Subject, target: str, options: Options) -> tuple[Script, Choices]:
    recipe = Recipe(**subject.recipe)
    if recipe.script:
        script, default = queries.read(recipe.script), recipe.choices
    else:
        text, default = driver.kernel_space(subject.source, target, options)
        script = Script(text)
    return script, script.resolve(default).selections
