"""What the planner hands to the back ends and the linker: kernels, and the steps that run them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from fusery.formats.artifact import Assertion
from fusery.graph import Spec
from fusery.placement import CPU
from fusery.sizes import (
    Condition,
    Dim,
)

ALIGNMENT = 64  # of the arena, the prepared weights, the constants and every buffer within them

HostSpace: TypeAlias = Literal["input", "output", "arena", "prepared", "constant"]
# An input or an output on the GPU is the caller's own array if that is there, and else a copy.
GpuSpace: TypeAlias = Literal["gpu_input", "gpu_output", "gpu_arena", "gpu_prepared"]
Space: TypeAlias = HostSpace | GpuSpace


@dataclass(frozen=True)
class Location:
    """Where a buffer lies: `index` is a slot for inputs and outputs, and else a byte offset."""

    space: Space
    index: int
    nbytes: int  # at the most
    skipped: int = 0  # the bytes of it before what a CPU kernel takes for its operand


@dataclass(frozen=True)
class Launch:
    """Run every task of a kernel. An operand may share memory with another."""

    kernel: str  # a key of Plan.kernels
    operands: tuple[Location, ...]
    written: tuple[bool, ...]  # for each operand
    label: str  # what it computes, such as "matmul add max -> f32[128,256]"
    device: str = CPU  # or a GPU target


@dataclass(frozen=True)
class Check:
    """Stop with an error unless some indices lie in [-size, size)."""

    operands: tuple[Location, ...]  # an int64 each: the lowest, the highest, and an open size
    size: int
    slots: tuple[int, ...]  # the inputs that the indices come from, for the message
    origin: str = ""  # of the node that indexes, in a program with loops or branches


@dataclass(frozen=True)
class Require:
    """Stop with an error unless an int64 lies in a range: a dim, a margin or a flag."""

    operands: tuple[Location, ...]  # the value, and the two ends of the range
    reason: Dim | Condition | Assertion
    origin: str = ""  # of a check of sizes that a loop or a branch makes


@dataclass(frozen=True)
class Connect:
    """Find the GPU and load its kernels. It comes first, and notes what it made at `session`."""

    session: Location  # the start of the prepared space


@dataclass(frozen=True)
class Transfer:
    """Copy a buffer to the GPU or from it."""

    source: Location
    target: Location
    length: Location | None = None  # if its size is open, an int64 on the host: the bytes in use


JumpKind: TypeAlias = Literal["always", "unless", "enter", "repeat"]


@dataclass(frozen=True)
class Jump:
    """Go on at another step.

    always
    unless  a bool holds
    enter   a loop: its index becomes 0, and the jump is taken if no step is to run
    repeat  its index grows by 1, and the jump is taken if another step is to run

    The last two read the index, the count, and a bool if the loop has a condition.
    """

    kind: JumpKind
    operands: tuple[Location, ...]
    target: int


Step: TypeAlias = Launch | Check | Require | Connect | Transfer | Jump


def locations_of(step: Step) -> list[tuple[Location, bool]]:
    """A step's locations, each with whether it is written."""
    match step:
        case Launch():
            return list(zip(step.operands, step.written, strict=True))
        case Check() | Require():
            return [(at, False) for at in step.operands]
        case Jump():
            counts = step.kind in ("enter", "repeat")
            return [(at, counts and i == 0) for i, at in enumerate(step.operands)]
        case Connect():
            return [(step.session, True)]
        case Transfer():
            length = [(step.length, False)] if step.length else []
            return [(step.source, False), (step.target, True), *length]


def loop_depths(steps: Sequence[Step]) -> list[int]:
    """For each launch, how many loops it lies in."""
    depths, ends = [], list[int]()
    for number, step in enumerate(steps):
        ends = [end for end in ends if end > number]
        if isinstance(step, Launch):
            depths.append(len(ends))
        elif isinstance(step, Jump) and step.kind == "enter":
            ends.append(step.target)
    return depths


@dataclass(frozen=True)
class Plan:
    """A graph cut into kernels, with its memory laid out. It holds none of the user's names."""

    inputs: tuple[Spec, ...]  # by slot
    weights: tuple[int, ...]  # the slots that are fixed at load
    outputs: tuple[Spec, ...]
    donated: tuple[tuple[int, int], ...]  # (output, slot) pairs that may be the same memory
    kernels: dict[str, str]  # each distinct kernel in the fusery dialect, by its hash
    prepare: tuple[Step, ...]  # once at load: reads weights and fills the prepared space
    run: tuple[Step, ...]
    arena_bytes: int  # for `run`, without the kernels' scratch
    prepare_arena_bytes: int
    prepared_bytes: int
    constants: bytes
    given_dims: tuple[Dim, ...] = ()  # their values are one more input
    defined_dims: tuple[Dim, ...] = ()  # and theirs one more output
    largest_buffers: tuple[int, ...] = ()  # open bytes that the arena holds at once
    decisions: dict[str, Any] = field(default_factory=dict)  # those that overruled their defaults


@dataclass(frozen=True)
class CompiledKernel:
    """One kernel for one target.

    On a CPU, `code` is an object file that imports nothing and exports

        void symbol(void *const *operands, void *scratch, int64_t begin, int64_t end)

    which runs tasks [begin, end) of `tasks`. Tasks may run in any order and on any threads, each
    thread with its own aligned scratch. One that `counts_tasks` has as many as its sizes are worth,
    and writes that number to the start of the scratch when it is given an empty range.
    A procedure is one task, and finds there a pointer to the `host` of native/pool.h.
    The second 64-bit word is 0 before a thread's first task, and the scratch lasts to its last.

    On a GPU, a task is a block of threads, and `code` is a CUBIN or the kernel in OpenCL C.
    """

    symbol: str
    code: bytes
    tasks: int
    scratch_bytes: int
    notes: dict[str, Any] = field(default_factory=dict)  # JSON values for the manifest
    device: str = CPU
    ptx: str = ""  # for GPUs later than the CUBIN's
    counts_tasks: bool = False
    is_procedure: bool = False
    shared_bytes: int = 0  # that a launch asks for, where CUDA does not let a kernel declare them
