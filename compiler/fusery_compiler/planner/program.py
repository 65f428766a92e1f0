"""The stages that a graph becomes, and the ways to add to them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fusery.graph import Node
from fusery.graph.spec import INT64, DType
from fusery.placement import CPU
from fusery.sizes import (
    Dim,
    dims_in,
)
from fusery_compiler.ir.estimates import (
    is_backward,
)
from fusery_compiler.ir.formulas import Formula, NotStridedError, aligned
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Kernel, Stage, load, strides_in_order
from fusery_compiler.planner.blocks import Block, Exit
from fusery_compiler.planner.checks import Bounds, Requirement
from fusery_compiler.planner.policy import Policy

T = TypeVar("T")


@dataclass
class Program:
    policy: Policy
    blocks: list[Block] = field(default_factory=lambda: [Block()])  # stages go to the last
    checks: list[Bounds | Requirement] = field(default_factory=list)
    dims: dict[Dim, Access] = field(default_factory=dict)  # where the value of each is
    sizes: dict[int, Buffer] = field(default_factory=dict)  # those that the host has worked out
    weights: set[Buffer] = field(default_factory=set)
    donated: dict[Buffer, Buffer] = field(default_factory=dict)  # each output's input
    source: Node | None = None  # the node being turned into stages
    packed: dict[Hashable, Buffer] = field(default_factory=dict)  # panels, by what they hold
    overwritten: set[Buffer] = field(default_factory=set)  # a loop's state, and the like
    # No kernel both writes and reads these, each for its reason.
    finished: dict[Buffer, str] = field(default_factory=dict)
    steady: set[Buffer] = field(default_factory=set)  # what the loop being staged only reads
    names_origins: bool = False  # whether a check of indices says which node it is for

    @property
    def stages(self) -> list[Stage]:
        return [stage for block in self.blocks for stage in block.stages]

    @property
    def may_not_run(self) -> bool:
        """Whether stages now go into a loop or a branch."""
        return self.blocks[-1].depth > 0

    @property
    def checked(self) -> set[Buffer]:
        """Those that checks and transfers read, between kernels."""
        return {*self.sizes.values(), *(b for check in self.checks for b in check.buffers)}

    @property
    def required(self) -> set[Buffer]:
        """Those that are checked before anything else may run."""
        return {check.value.buffer for check in self.checks if isinstance(check, Requirement)}

    def is_fixed(self, *values: Formula) -> bool:
        """Whether these depend on weights and constants alone, so can be computed at load."""
        fixed = all(self.holds_fixed(access.buffer) for x in values for access in x.reads)
        return fixed and not (self.dims and any(x.is_open for x in values))

    def is_steady(self, x: Formula) -> bool:
        """Whether a copy of it would be made only once: at load, or before a loop."""
        buffers = {access.buffer for access in x.reads}
        in_loop = buffers and buffers <= self.steady and not x.is_open
        return bool(in_loop) or self.is_fixed(x)

    @contextmanager
    def repeating(self, fixed: Iterable[Formula | None]) -> Iterator[None]:
        """While a body is staged, whose every run gets these same values."""
        outer, self.steady = self.steady, {a.buffer for x in fixed if x for a in x.reads}
        yield
        self.steady = outer

    def leave(self, exit: Exit, following: Block) -> None:
        self.blocks[-1].exit = exit
        self.blocks.append(following)
        self.forget_panels()

    def forget_panels(self) -> None:
        """What they were packed from may change, or their packing may not run."""
        self.packed = {key: b for key, b in self.packed.items() if self.holds_fixed(b)}

    def holds_fixed(self, buffer: Buffer) -> bool:
        return buffer.space in ("prepared", "constant") or buffer in self.weights

    def is_on_gpu(self, work: Kernel | Stage) -> bool:
        """Whether it runs on a device with memory of its own."""
        return self.policy.on(work.device).backend.traits.own_memory

    def buffer(self, size: int, dtype: DType, *made_from: Formula) -> Buffer:
        return Buffer(size, dtype, "prepared" if self.is_fixed(*made_from) else "arena")

    def add(self, stage: Stage) -> None:
        if self.dims and stage.target.buffer.space == "prepared":
            reads_fixed = all(self.holds_fixed(access.buffer) for access in stage.reads)
            if stage.dims or not reads_fixed:  # such as a sum of an open number of weights
                stage.target.buffer.space = "arena"
        for axis in stage.parallel_axes:
            if is_backward(stage.target.strides[axis]):
                stage = _reversed(stage, axis)
        self.blocks[-1].stages.append(
            replace(stage.coalesced(), source=self.source, device=self.policy.device)
        )

    def write(self, x: Formula, place: Formula) -> None:
        """Store x in `place`, a view of a buffer."""
        try:
            x, place = aligned([x, place])
        except NotStridedError:
            x, place = aligned([self.stored(x, row_major=True), place])
        assert place.access is not None
        self.add(Stage("map", x.axes, x.body, place.access))

    def scalar(self, x: Formula, place: Access | None = None) -> Access:
        """Store one number in every call, by default in a buffer of its own.

        The host does it, unless it would have to read an array, which may be on a GPU.
        """
        place = place or Access(Buffer(1, x.dtype), 0, ())
        stage = Stage("map", (), x.coalesced().body, place, source=self.source)
        self.blocks[-1].stages.append(replace(stage, device=self.policy.device if x.reads else CPU))
        return place

    def size(self, size: int) -> Buffer:
        """An open size on the host, stored as soon as its dims are, so that no GPU waits for it."""
        if size not in self.sizes:
            places = {self.dims[dim].buffer for dim in dims_in([size])}
            after = [
                (number, position + 1)
                for number, block in enumerate(self.blocks)
                for position, stage in enumerate(block.stages)
                if stage.target.buffer in places
            ]
            self.sizes[size] = buffer = Buffer(1, INT64)
            stage = Stage("map", (), load(Access(IOTA, size, ())), Access(buffer, 0, ()))
            number, position = max(after, default=(0, 0))
            self.blocks[number].stages.insert(position, stage)
        return self.sizes[size]

    def stored(self, x: Formula, row_major: bool = False) -> Formula:
        """x as a view of a buffer, which keeps the order of x's operands unless told otherwise."""
        if x.is_row_major if row_major else x.access:
            return x
        return self.copied(x, row_major)

    def copied(self, x: Formula, row_major: bool = False) -> Formula:
        axes = range(len(x.axes))
        order = axes if self.policy.plain or row_major else x.storage_order(axes)
        buffer = self.buffer(x.size, x.dtype, x)
        place = replace(x, body=load(Access(buffer, 0, strides_in_order(x.axes, order))))
        self.write(x, place)
        return place.coalesced()

    def with_strided(self, function: Callable[..., T], *operands: Formula) -> T:
        """`function(*operands)`, with the operands stored row-major first if it needs that."""
        try:
            return function(*operands)
        except NotStridedError:
            flat = [len(x.coalesced().axes) <= 1 for x in operands]
            plain = [x if ok else self.stored(x, row_major=True) for x, ok in zip(operands, flat)]
            return function(*plain)


def _reversed(stage: Stage, axis: int) -> Stage:
    def change(access: Access) -> Access:
        strides = tuple(-s if i == axis else s for i, s in enumerate(access.strides))
        last = (stage.sizes[axis] - 1) * access.strides[axis]
        return Access(access.buffer, access.offset + last, strides)

    return stage.reindexed(stage.sizes, change)
