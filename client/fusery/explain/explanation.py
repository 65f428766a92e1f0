"""What `Client.explain` gives."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeAlias

from fusery.documents import Data
from fusery.errors import ArgumentError
from fusery.explain import pictures, texts
from fusery.explain.facts import EACH_CALL, Facts, Kernel
from fusery.explain.promotion import promotion_notes
from fusery.graph import Graph
from fusery.options import Options

FORMAT, VERSION = "fusery.explanation", 1

# Has a worker explain the graph, with the listings of these kernels or, given None, of any one.
Ask: TypeAlias = Callable[[list[str] | None], Data]
Which: TypeAlias = int | str | None  # a kernel's number, the start of its hash, or all kernels

_PLAN_STAGES = ("decisions", "fuse", "memory")
_NOT_THE_PROGRAM = (*_PLAN_STAGES, "schedule")  # so that nothing is diffed against these


class Explanation:
    """How one graph is compiled for one target. It prints as a summary.

    A kernel's listings are long, so they are fetched when they are first wanted.
    """

    def __init__(self, graph: Graph, target: str, options: Options, ask: Ask) -> None:
        self.graph_hash, self.target, self.options = graph.hash, target, options
        self._ask = ask
        data = ask(None)
        self._facts = facts = Facts.of(data, graph)
        self._graphs = {stage.name: stage for stage in facts.stages}
        self._listings: dict[str, dict[str, str]] = {}  # by kernel hash and stage
        self._keep(data)
        self.kernels, self.refusals, self.memory = facts.kernels, facts.refusals, facts.memory
        self.values, self.threads, self.decisions = facts.values, facts.threads, facts.decisions
        promotions = promotion_notes(graph) if options.float_type in (None, "float64") else []
        self.notes = promotions + facts.notes

    @property
    def stages(self) -> list[str]:
        """Their names, in order: the graph's, the plan's, and then each kernel's."""
        fetched = list(self._listings.values())  # to which another thread may add
        lowered = [name for listings in fetched for name in listings]
        return list(dict.fromkeys([*self._graphs, *_PLAN_STAGES, *lowered]))

    def text(self, stage: str = "all", kernel: Which = None) -> str:
        """The program after a stage, or after each one."""
        chosen = self._chosen(kernel)
        if stage == "all":
            return self._each(self.text, kernel)
        if stage in self._graphs:
            return str(self._graphs[stage])
        if stage == "decisions":
            return texts.decisions(self.decisions) or "none"
        if stage == "fuse":
            return texts.kernels(self._facts, chosen)
        if stage == "memory":
            return texts.memory(self._facts)
        found = self._having(stage, chosen)
        return "\n\n".join(f"== {texts.title(k)}\n{code[stage].strip()}" for k, code in found)

    def diff(self, stage: str = "all", kernel: Which = None, since: str | None = None) -> str:
        """What a stage has changed, as a unified diff against the stage before or `since`."""
        chosen = self._chosen(kernel)
        if stage == "all":
            return self._each(self.diff, kernel)
        if stage in self._graphs:
            return _diff({name: str(each) for name, each in self._graphs.items()}, stage, since)
        if stage in _PLAN_STAGES:
            return _diff({stage: self.text(stage, kernel)}, stage, since)
        found = self._having(stage, chosen)
        return "\n\n".join(f"== {texts.title(k)}\n{_diff(code, stage, since)}" for k, code in found)

    def to_data(self, kernel: Which = None, listings: bool = True) -> Data:
        """All of it as JSON values, with the listings of one kernel, of all or of none."""
        fetched = self._fetch(self._chosen(kernel)) if listings else []
        return {
            "format": FORMAT,
            "version": VERSION,
            "graph": self.graph_hash,
            "target": self.target,
            "options": self.options.to_data(),
            **asdict(self._facts),
            "notes": self.notes,
            "listings": {each.hash: code for each, code in fetched},
        }

    def to_dot(self) -> str:
        """Every value, with the kernels as clusters."""
        return pictures.dot(self._facts)

    def to_svg(self, fold: bool = True) -> str:
        """The kernels, their values, and what flows between them, with repeated layers folded."""
        return pictures.kernels_svg(self._facts, fold)

    _repr_svg_ = to_svg  # for notebooks

    def __str__(self) -> str:
        per_call = [kernel for kernel in self.kernels if kernel.runs == EACH_CALL]
        parts = [
            f"graph {self.graph_hash:.12} for {self.target}\n{texts.overview(self._facts)}",
            texts.kernels(self._facts, per_call, brief=True),
            texts.decisions(each for each in self.decisions if each.answer != each.default),
            texts.memory_totals(self._facts),
            texts.threads(self._facts),
            *(f"note: {note}" for note in self.notes),
            f"stages: {', '.join(self.stages)}",
        ]
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _each(self, show: Callable[[str, Which], str], kernel: Which) -> str:
        lowered = [name for _, code in self._fetch(self._chosen(kernel)) for name in code]
        names = dict.fromkeys([*self._graphs, *_PLAN_STAGES, *lowered])
        return "\n\n".join(f"==== {name}\n{show(name, kernel)}" for name in names)

    def _chosen(self, which: Which) -> list[Kernel]:
        if which is None:
            return self.kernels
        if isinstance(which, str):
            found = [kernel for kernel in self.kernels if kernel.hash.startswith(which)]
        else:
            found = [kernel for kernel in self.kernels if kernel.number == which]
        if not found:
            hint = f"give the start of a hash, or a number below {len(self.kernels)}"
            raise ArgumentError(f"there is no kernel {which!r}", hint=hint)
        return found

    def _having(self, stage: str, chosen: Sequence[Kernel]) -> list[tuple[Kernel, dict[str, str]]]:
        # Only a kernel for another device can have stages that we have not yet heard of.
        self._fetch(list({kernel.device: kernel for kernel in chosen}.values()))
        if stage not in self.stages:
            raise ArgumentError(
                f"there is no stage {stage!r}", hint=f"use {', '.join(self.stages)}"
            )
        return [(kernel, code) for kernel, code in self._fetch(chosen) if stage in code]

    def _fetch(self, chosen: Sequence[Kernel]) -> list[tuple[Kernel, dict[str, str]]]:
        """The first of each distinct kernel, with its listings."""
        first: dict[str, Kernel] = {}
        for kernel in chosen:
            first.setdefault(kernel.hash, kernel)
        if missing := [name for name in first if name not in self._listings]:
            self._keep(self._ask(missing))
        if not first.keys() <= self._listings.keys():
            raise ArgumentError(
                "the service's compiler has changed", hint="explain the graph again"
            )
        return [(kernel, self._listings[name]) for name, kernel in first.items()]

    def _keep(self, data: Data) -> None:
        for name, listings in data["listings"].items():
            self._listings[name] = {each["name"]: each["text"] for each in listings}


class Explanations(tuple[Explanation, ...]):
    """One for each graph and target, where there are several."""

    def to_data(self) -> list[Data]:
        return [each.to_data() for each in self]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self))


def _diff(stages: dict[str, str], stage: str, since: str | None) -> str:
    earlier = list(stages)[: list(stages).index(stage)]
    if since is None and stage not in _NOT_THE_PROGRAM:
        since = next((name for name in reversed(earlier) if name not in _NOT_THE_PROGRAM), None)
    elif since is not None and since not in earlier:
        hint = f"use {', '.join(earlier)}" if earlier else "nothing comes before it in this form"
        raise ArgumentError(f"{stage} cannot be compared with {since!r}", hint=hint)
    before = stages[since].splitlines() if since else []
    after = stages[stage].splitlines()
    lines = difflib.unified_diff(before, after, since or "nothing", stage, lineterm="")
    return "\n".join(lines) or "no change"
