"""What a worker found out about a graph, with the user's names and lines put back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fusery.documents import Data
from fusery.graph import Graph, dump
from fusery.graph.anonymous import anonymize
from fusery.placement import CPU
from fusery.sizes.text import renamed

AT_LOAD, EACH_CALL = "at load", "each call"


@dataclass(frozen=True)
class Value:
    id: int  # which stays the same from stage to stage
    op: str
    operands: list[int]
    type: str
    origin: str
    device: str  # once it is placed
    slot: int | None  # of an input
    depth: int = 0  # how many loops and branches it lies in
    returns: list[list[int]] = field(default_factory=list)  # what each of its bodies gives

    @property
    def is_view(self) -> bool:
        return self.op in ("reshape", "broadcast")

    @property
    def scalar(self) -> str | None:
        """The number, if this is a constant of one element."""
        op, *numbers = self.op.split()
        return numbers[0] if op == "constant" and len(numbers) == 1 else None

    def line(self, operands: Iterable[str]) -> str:
        definition = " ".join([f"%{self.id}: {self.type} = {self.op}", *operands])
        return f"{definition}  # {self.origin}" if self.origin else definition

    def __str__(self) -> str:
        device = [] if self.device in ("", CPU) else [f"on {self.device}"]
        returns = [f"-> ({', '.join(f'%{x}' for x in each)})" for each in self.returns]
        return self.line([*(f"%{each}" for each in self.operands), *returns, *device])


@dataclass(frozen=True)
class GraphStage:
    name: str
    values: list[Value]
    outputs: list[int]

    def __str__(self) -> str:
        returned = ", ".join(f"%{each}" for each in self.outputs)
        return "\n".join([*("    " * x.depth + str(x) for x in self.values), f"return {returned}"])


@dataclass(frozen=True)
class Kernel:
    """One launch. Launches with one hash share their code."""

    number: int
    hash: str
    label: str
    runs: str  # AT_LOAD or EACH_CALL
    device: str
    grid: list[int | str]  # an open size is text
    computes: list[int]  # values of the last graph
    serves: list[int]  # values that others compute from what this lays out or checks
    loops: int = 0  # how many it lies in
    tasks: int | None = None  # unless it is on a GPU or under a user's script
    share: float | None = None  # of a call's work, if it has `tasks` and runs in each call


@dataclass(frozen=True)
class Refusal:
    """Why `value` is not in the kernel that has `other_value`."""

    kernel: int
    value: int
    other_kernel: int
    other_value: int
    reason: str


@dataclass(frozen=True)
class Decision:
    """A question of the planner's, which a schedule may answer."""

    key: str
    answer: Any
    default: Any
    options: list[Any]


@dataclass(frozen=True)
class Buffer:
    id: int  # which its copy on the other device shares
    value: int | None  # what it holds, or what it is made for
    space: str
    index: int  # the slot of an input or output, and otherwise an offset
    bytes: int
    writers: list[int]  # kernels
    readers: list[int]
    open_bytes: str = ""  # in terms of dims, where `bytes` is for their bounds


@dataclass(frozen=True)
class Transfer:
    """A copy between two spaces, to a GPU or from it."""

    source: str
    target: str
    bytes: int
    runs: str
    kernels_before: int


@dataclass(frozen=True)
class MemoryPlan:
    arena_bytes: int
    load_arena_bytes: int
    prepared_bytes: int
    constant_bytes: int
    buffers: list[Buffer]
    transfers: list[Transfer]


@dataclass(frozen=True)
class Threads:
    """Estimates for one call, from the kernels that have a `share`."""

    serial: float  # the share of the work that one thread does alone
    busy_on_16: float  # the share of 16 cores' time that they would work
    busy_on_mixed: float  # the same, if 8 of them were half as fast


@dataclass(frozen=True)
class Facts:
    stages: list[GraphStage]
    output_names: list[str]
    kernels: list[Kernel]
    refusals: list[Refusal]
    decisions: list[Decision]
    memory: MemoryPlan
    notes: list[str]
    dims: dict[str, list[int]]  # the bounds of each
    threads: Threads | None

    @cached_property
    def values(self) -> dict[int, Value]:
        """Those of the graph that was cut into kernels."""
        return {value.id: value for value in self.stages[-1].values}

    def behind_views(self, number: int) -> Value:
        value = self.values[number]
        while value.is_view:
            value = self.values[value.operands[0]]
        return value

    def brief_lines(self, kernel: Kernel) -> list[str]:
        """A kernel's values, without reshapes and broadcasts, and with numbers written in place."""
        lines = []
        for value in (self.values[each] for each in kernel.computes):
            if not value.is_view and not value.scalar:
                operands = map(self.behind_views, value.operands)
                lines.append(value.line(x.scalar or f"%{x.id}" for x in operands))
        return lines

    @staticmethod
    def of(data: Data, graph: Graph) -> "Facts":
        anonymous = anonymize(graph)

        def named(text: Any) -> Any:
            return renamed(text, anonymous.dims) if isinstance(text, str) else text

        # Apart from the kernels, of which a released client takes no further fields.
        threads = data.get("threads", {"kernels": {}, "call": None})

        def kernel(item: Data) -> Kernel:
            found = Kernel(**item, **threads["kernels"].get(str(item["number"]), {}))
            return replace(found, label=named(found.label), grid=list(map(named, found.grid)))

        def buffer(item: Data) -> Buffer:
            return Buffer(**item | {"open_bytes": named(item.get("open_bytes", ""))})

        def value(item: Data) -> Value:
            found = Value(**item | {"op": named(item["op"]), "type": named(item["type"])})
            if found.slot is not None:
                return replace(found, op=printable(dump.label(graph.slots[found.slot])), origin="")
            return replace(found, origin=printable(anonymous.restore(found.origin)))

        buffers = list(map(buffer, data["memory"]["buffers"]))
        transfers = [Transfer(**item) for item in data["memory"]["transfers"]]
        return Facts(
            [
                GraphStage(s["name"], [*map(value, s["values"])], s["outputs"])
                for s in data["stages"]
            ],
            list(map(printable, graph.output_names)),
            list(map(kernel, data["kernels"])),
            [Refusal(**item) for item in data["refusals"]],
            [Decision(**item) for item in data.get("decisions", [])],
            MemoryPlan(**data["memory"] | {"buffers": buffers, "transfers": transfers}),
            [printable(anonymous.restore(note)) for note in data["notes"]],
            {dim.name: list(dim.range) for dim in graph.dims},
            threads["call"] and Threads(**threads["call"]),
        )


def printable(text: str) -> str:
    """A name in a model may hold anything, such as a newline or a terminal's escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
