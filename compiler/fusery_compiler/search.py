"""Which kernels to tune, and which candidate to try next: always the nearest to the best so far."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusery.errors import ScheduleError
from fusery.graph import Graph
from fusery.options import Options
from fusery.schedule.choices import OTHERS, Selection
from fusery_compiler import driver
from fusery_compiler.ir import dialect
from fusery_compiler.ir.plan import Launch
from fusery_compiler.scheduling import Recipe, plan_scheduled
from fusery_compiler.transform import Script, mlir_context, queries, scope

Choices = dict[str, Selection]

_MOST_KERNELS = 32
_LEAST_SHARE = 0.002  # of the estimated work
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


def subjects(graph: Graph, target: str, options: Options, schedule: Any) -> list[Subject]:
    """The kernels that `schedule` applies to, or with none all, the most work first."""
    plan, recipes = plan_scheduled(graph, target, options, schedule and _started(schedule))
    steps = [step for step in plan.run if isinstance(step, Launch)]
    labels = {step.kernel: step.label for step in steps}
    found = []
    for name, launches in Counter(step.kernel for step in steps).items():
        recipe, source = recipes.get(name, Recipe()), plan.kernels[name]
        if (schedule is None or recipe.script) and not (kernel := dialect.read(source)).takes_over:
            work = kernel.work * launches
            found.append(Subject(name, labels[name], launches, work, source, vars(recipe), {}))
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
    axes = {
        choice.name: choice.options
        for choice in script.choices()
        if choice.options and choice.selected is None
    }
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
