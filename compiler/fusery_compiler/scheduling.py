"""Plans a graph under a user's or the tuner's schedule, and compiles each kernel by its recipe.

A kernel that has no recipe is the same as in a build with no schedule, and is shared with those.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusery import targets
from fusery.documents import canonical_json, digest
from fusery.errors import ScheduleError
from fusery.graph import Graph, origin
from fusery.options import Options
from fusery.placement import CPU, gpu_of
from fusery.schedule.choices import OTHERS, Selection
from fusery.tuning.bench import Bench
from fusery_compiler import driver
from fusery_compiler.backends.cpu.backend import CpuBackend
from fusery_compiler.backends.cpu.whole import payload_of
from fusery_compiler.ir import dialect, instances, reference
from fusery_compiler.ir.decisions import Decision, answering
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Launch, Location, Plan
from fusery_compiler.link import jit
from fusery_compiler.machines import host_machine, machine
from fusery_compiler.planner.planning import Fusion
from fusery_compiler.transform import Script, mlir_context, policy, queries, scope
from fusery_compiler.transform.matching import matches


@dataclass(frozen=True)
class Recipe:
    """How one kernel is compiled, as JSON values."""

    choices: dict[str, Selection] = field(default_factory=dict)  # in place of the defaults
    plain: bool = False  # whether it is compiled whole, rather than by the built-in schedule
    script: dict[str, str] | None = None  # the user's, which a plain kernel may be under
    script_digest: str | None = None
    shared: list[int] = field(default_factory=list)  # operands that it overwrites in place

    @property
    def digest(self) -> str:
        """Leaves out how the script is spelled."""
        return digest(canonical_json(vars(self) | {"script": None}))


def plan_scheduled(
    graph: Graph,
    target: str,
    options: Options,
    schedule: Any,
    observe: Observer | None = None,
    place: Mapping[str, str] | None = None,
) -> tuple[Plan, dict[str, Recipe]]:
    """The plan, and the recipes of those of its kernels that `schedule` bears on."""
    if schedule is None and observe is None:
        return driver.plan_graph(graph, target, options, place=place), {}
    if schedule is None:
        return plan_decided(graph, target, options, {}, observe, place=place)[0], {}
    with mlir_context():
        planner = _Planner(graph, target, options, queries.read(schedule), place or {})
        return planner.plan(observe)


def plan_decided(
    graph: Graph,
    target: str,
    options: Options,
    answers: Mapping[str, Selection],
    observe: Observer | None = None,
    plain_nodes: frozenset[int] | None = frozenset(),
    place: Mapping[str, str] | None = None,
) -> tuple[Plan, dict[str, Decision]]:
    """The plan with those of the answers that are on offer, and all that was decided for it."""
    with answering(answers) as decisions:
        plan = driver.plan_graph(graph, target, options, observe, plain_nodes, place)
    if observe:
        observe("decisions", decisions)
    # Equal layers may differ in their options and defaults, so any answer on offer may count.
    taken = {
        key: x for key, each in decisions.items() for x in each.options if x == answers.get(key)
    }
    return replace(plan, decisions=taken), decisions


def compile_recipe(
    source: str,
    target: str,
    options: Options,
    recipe: Recipe,
    observe: Observer | None = None,
) -> CompiledKernel:
    if not recipe.plain:
        compiled = driver.compile_kernel(source, target, options, recipe.choices, observe)
        notes: dict[str, Any] = {"scheduled": True} if recipe.choices else {}
        return replace(compiled, notes=compiled.notes | notes)
    with mlir_context(), origin(""):
        script = recipe.script and policy.vetted(queries.read(recipe.script), recipe.choices)
        backend = CpuBackend(machine(target))
        compiled = backend.compile_whole(source, script or None, recipe.shared, observe)
    notes = {"scheduled": bool(script), "script": recipe.script_digest, "choices": recipe.choices}
    return replace(compiled, notes=notes)


def check(source: str, target: str, compiled: CompiledKernel) -> CompiledKernel:
    """Run a kernel against the reference, and note that we did, or that we could not."""
    target = host_machine(target).target
    checked = False
    if target in targets.runnable() and compiled.device == CPU and not compiled.is_procedure:
        kernel = dialect.read(source)
        code = driver.link_in_process(jit.plan_of(kernel, source), compiled, target)
        for dims in instances.for_checks(kernel):
            Bench(reference.sample_of(kernel, dims)).check(code)
            if compiled.notes.get("script"):
                for sample in reference.one_sided_samples(kernel, dims):
                    Bench(sample).check(code)
            checked = True
    return replace(compiled, notes=compiled.notes | {"checked": checked})


# A kernel's hash changes with its layouts, so from plan to plan it is known by its main stages:
# their kinds, and the positions of the nodes that they come from.
_Marks = set[tuple[str, int]]


@dataclass(frozen=True)
class _Draft:
    plan: Plan
    marks: dict[str, _Marks]  # by kernel


class _Planner:
    def __init__(
        self, graph: Graph, target: str, options: Options, script: Script, place: Mapping[str, str]
    ) -> None:
        self.graph, self.target, self.options, self.place = graph, target, options, place
        self.names, self.selections = scope.named_kernels(script), scope.selections(script)
        self.suits_target = scope.suits(script, target)
        self.answers = scope.decisions(script) if self.suits_target else {}
        self.script = scope.without_scope(script)
        self._matches: dict[str, bool] = {}

    def plan(self, observe: Observer | None) -> tuple[Plan, dict[str, Recipe]]:
        wanted = taken = self._wanted()
        while True:  # a kernel is plain throughout, or not at all
            draft = self._draft(_nodes(taken))
            grown = taken.union(*(marks for marks in draft.marks.values() if marks & taken))
            if _nodes(grown) == _nodes(taken):
                break
            taken = grown
        if observe:
            self._draft(_nodes(taken), observe)

        recipes = {}
        for name, marks in draft.marks.items():
            if marks & taken:
                recipes[name] = self._plain_recipe(draft.plan, name, bool(marks & wanted))
            elif name in self.selections and self.suits_target:
                recipes[name] = Recipe(self.selections[name])
        return draft.plan, recipes

    def _wanted(self) -> _Marks:
        """The marks of the kernels that the script names, or else of those that it matches."""
        if self.script.is_empty:
            return set()
        if gpu := gpu_of(self.target, self.place):
            raise ScheduleError(
                f"a script of your own cannot steer {gpu}",
                hint="build GPU targets with no schedule, or with one that the tuner has made",
            )
        whole = self._draft(None)
        if not self.names:
            found = [m for name, m in whole.marks.items() if self._is_matched(whole.plan, name)]
            return set().union(*found)
        usual = self._draft(frozenset())
        known = whole.marks | usual.marks
        found = [marks for name, marks in known.items() if name.startswith(tuple(self.names))]
        if not found:
            listed = dict.fromkeys(f"{x.kernel:.8} ({x.label})" for x in _launches(usual.plan))
            raise ScheduleError(
                f"the graph has none of the kernels {self.names}",
                hint=f"for {self.target} it has {', '.join(list(listed)[:20])}",
            )
        return set().union(*found)

    def _draft(self, nodes: frozenset[int] | None, observe: Observer | None = None) -> _Draft:
        """A plan in which these nodes, or all, are left plain."""
        fusions: list[Fusion] = []

        def watch(stage: str, thing: Any) -> None:
            if isinstance(thing, Fusion):
                fusions.append(thing)
            if observe:
                observe(stage, thing)

        build = self.graph, self.target, self.options
        plan, decisions = plan_decided(*build, self.answers, watch, nodes, self.place)
        for key, answer in self.answers.items():
            if key in decisions and answer not in decisions[key].options:
                raise ScheduleError(
                    f"the decision {key!r} cannot be {answer!r:.60}",
                    hint=f"choose from {decisions[key].options}, or tune again",
                )
        [fusion] = fusions
        positions = {node: position for position, node in enumerate(fusion.graph.every_node)}
        marks: dict[str, _Marks] = {}
        for launch, kernel in zip(_launches(plan), fusion.prepare + fusion.run, strict=True):
            if kernel.call:  # no script sees a procedure
                continue
            main = [stage for stage in kernel.stages if stage.kind != "map"] or kernel.stages
            kinds = [
                stage.kind.replace("attention", "matmul") for stage in main
            ]  # its last product
            found = {(kind, positions[x.source]) for kind, x in zip(kinds, main) if x.source}
            marks.setdefault(launch.kernel, set()).update(found)
        return _Draft(plan, marks)

    def _choices(self, name: str) -> dict[str, Selection]:
        return self.selections.get(OTHERS, {}) | self.selections.get(name, {})

    def _is_matched(self, plan: Plan, name: str) -> bool:
        if name not in self._matches:
            payload = payload_of(dialect.read(plan.kernels[name]))
            self._matches[name] = matches(policy.vetted(self.script, self._choices(name)), payload)
        return self._matches[name]

    def _plain_recipe(self, plan: Plan, name: str, wanted: bool) -> Recipe:
        launches = [launch for launch in _launches(plan) if launch.kernel == name]
        shared = sorted({index for launch in launches for index in _shared(plan, launch)})
        if not (wanted if self.names else self._is_matched(plan, name)):
            return Recipe(plain=True, shared=shared)
        return Recipe(self._choices(name), True, self.script.to_data(), self.script.digest, shared)


def _nodes(marks: _Marks) -> frozenset[int]:
    """A map is plain anyway, and its node may be a neighbour that only asked for its result."""
    return frozenset(position for kind, position in marks if kind != "map")


def _launches(plan: Plan) -> list[Launch]:
    return [step for step in (*plan.prepare, *plan.run) if isinstance(step, Launch)]


def _shared(plan: Plan, launch: Launch) -> Iterator[int]:
    """The operands that a launch only reads, though it writes to their memory."""

    def overlap(read: Location, written: Location) -> bool:
        if (read.space, written.space) == ("input", "output"):
            return (written.index, read.index) in plan.donated
        if read.space != written.space or read.space == "output":
            return False
        return (
            read.index < written.index + written.nbytes and written.index < read.index + read.nbytes
        )

    outputs = [at for at, written in zip(launch.operands, launch.written) if written]
    for index, at in enumerate(launch.operands):
        if not launch.written[index] and any(overlap(at, output) for output in outputs):
            yield index
