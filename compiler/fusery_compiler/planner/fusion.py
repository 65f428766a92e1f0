"""Group stages into kernels. `grids` says what is legal; this and the back end say what pays."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fusery_compiler.ir import grids
from fusery_compiler.ir.estimates import (
    volume,
)
from fusery_compiler.ir.grids import Member
from fusery_compiler.ir.kernel import SMALL_WORK, TAKE_OVER, Access, Buffer, Kernel, Stage
from fusery_compiler.ir.memory import with_fitting_locals
from fusery_compiler.planner.blocks import Block, crossing
from fusery_compiler.planner.program import Program

MOST_STAGES, MOST_COST = 24, 1200  # in one kernel, to bound its compile time
LARGE_OPERAND, SMALL_WEIGHTS = 2**18, 2**15  # elements
SEARCH_LIMIT = 64  # kernels visited in looking for a cycle


@dataclass(frozen=True)
class Refusal:
    """Why `stage` did not join the kernel that holds `other`."""

    stage: Stage
    other: Stage
    reason: str


@dataclass(eq=False)
class _Group:
    members: list[Member]
    last: int  # the position of its last stage in the program
    followers: dict["_Group", None] = field(default_factory=dict)  # an ordered set


def fuse(
    program: Program, blocks: Sequence[Block]
) -> tuple[dict[Block, list[Kernel]], list[Refusal]]:
    """The kernels of each block, in an order in which they can run."""
    checked, required = program.checked, program.required
    lasting = checked | program.overwritten | crossing(blocks)
    kernels, refusals = {}, []
    for block in blocks:
        fuser = _Fuser(program, checked, required)
        for position, stage in enumerate(block.stages):
            fuser.place(stage, position)
        kernels[block] = fuser.kernels(lasting)
        refusals += fuser.refusals
    return kernels, refusals


class _Fuser:
    def __init__(self, program: Program, checked: set[Buffer], required: set[Buffer]) -> None:
        self.program = program
        self.groups: list[_Group] = []
        self.refusals: list[Refusal] = []
        self.writers: dict[Buffer, dict[_Group, None]] = defaultdict(dict)
        self.readers: dict[Buffer, dict[_Group, None]] = defaultdict(dict)
        self.checked, self.required = checked, required
        self.barrier: _Group | None = (
            None  # the latest check of sizes, which all that follows needs
        )
        self.backends = program.policy.placement.backends

    def place(self, stage: Stage, position: int) -> None:
        before = self._predecessors(stage)
        for group, index, theirs, ours in self._candidates(stage):
            joined = self._joined(group, index, theirs, stage, ours, before)
            if not isinstance(joined, str):
                group.members, group.last = joined, position
                break
            self.refusals.append(Refusal(stage, group.members[index].stage, joined))
        else:
            group = _Group([Member.alone(stage)], position)
            self.groups.append(group)
        for other in before - {group}:
            other.followers[group] = None
        for buffer in stage.written:
            self.writers[buffer][group] = None
        if not self.required.isdisjoint(stage.written):
            self.barrier = group
        for access in stage.reads:
            self.readers[access.buffer][group] = None

    def _predecessors(self, stage: Stage) -> set[_Group]:
        before = {group for access in stage.reads for group in self.writers[access.buffer]}
        before.update([self.barrier] if self.barrier else [])
        for target in stage.written:
            before.update(self.writers[target], self.readers[target])
            if donor := self.program.donated.get(target):
                before.update(self.readers[donor])
                # A call that fails on a bad index must leave the donated arrays as they were.
                before.update(group for buffer in self.checked for group in self.writers[buffer])
        return before

    def _candidates(self, stage: Stage) -> Iterator[tuple[_Group, int, Access, Access]]:
        """Kernels that write what the stage reads, then those that read it or share its target."""
        reads = sorted(stage.reads, key=lambda access: -access.footprint(stage.sizes))
        whole = [a for a in reads if a.covers(stage.sizes)]
        tried: set[_Group] = set()
        for table, accesses in (
            (self.writers, reads),
            (self.readers, whole),
            (self.writers, [stage.target]),
        ):
            for ours in accesses:
                group = next(reversed(table[ours.buffer]), None)
                if group is None or group in tried:
                    continue
                tried.add(group)
                for index, member in reversed(list(enumerate(group.members))):
                    touched = [member.stage.target] if table is self.writers else member.stage.reads
                    if theirs := next((a for a in touched if a.buffer is ours.buffer), None):
                        yield group, index, theirs, ours
                        break

    def _joined(
        self,
        group: _Group,
        index: int,
        theirs: Access,
        stage: Stage,
        ours: Access,
        before: set[_Group],
    ) -> list[Member] | str:
        """The group's members with the stage among them, or the reason why not."""
        if reason := self._unsuited(group, stage, ours):
            return reason
        if _leads_to(group, before - {group}):
            return "another kernel must run between them"
        alone = Member.alone(stage)
        members = grids.joined(group.members, index, theirs, alone, ours, self.program.donated)
        backend = self.backends[stage.device]
        if backend.traits.whole_columns:
            axes = range(len(members[0].digits))
            whole = [i for i in axes if not any(member.splits_columns(i) for member in members)]
            members = [member.along(whole) for member in members]
        return backend.refusal(group.members, alone, members) or members

    def _unsuited(self, group: _Group, stage: Stage, ours: Access) -> str | None:
        stages = [member.stage for member in group.members]
        if stage.device != stages[0].device:
            return "they run on different devices"
        if group is self.barrier:
            return "sizes are checked between them"
        if TAKE_OVER in (stage.fn, stages[0].fn):
            return "a donated array is copied only if its output lies elsewhere"
        if "procedure" in (stage.kind, stages[0].kind):
            return "a loop is a kernel of its own"
        if "attention" in (stage.kind, stages[0].kind):
            return "attention is a kernel of its own"
        if not self.program.policy.fuse:
            return "fusion is switched off"
        if len(stages) >= MOST_STAGES or sum(s.cost for s in [*stages, stage]) > MOST_COST:
            return "the kernel would be too large"
        checks = [s.target.buffer in self.checked for s in (*stages, stage)]
        if any(checks) and not all(checks):
            return "indices are checked in a kernel of their own"
        reread = ours.footprint(stage.sizes) * 16 <= volume(stage.sizes)
        dwarfs = stage.work > max(SMALL_WORK, 16 * sum(s.work for s in stages))
        if reread and dwarfs and stage.kind != "matmul":
            return "it is much larger, and reads the other's result many times"
        products = [s for s in stages if s.kind == "matmul"]
        feeds = any(s.target.buffer is ours.buffer for s in stages)
        if feeds and ours.buffer in self.program.finished and ours is not stage.target:
            return self.program.finished[ours.buffer]
        if products and not feeds:
            return "a product gains nothing from sharing an operand with other work"
        if stage.kind != "matmul" or all(s.pieces for s in (stage, *products)):
            return None
        may_follow = self.backends[stage.device].traits.chains_products and feeds and not products
        if may_follow and not self.program.policy.is_scripted and _narrows(stage, ours):
            return None
        return "a product starts a kernel of its own"

    def kernels(self, lasting: set[Buffer]) -> list[Kernel]:
        """`lasting` are the buffers that are needed between kernels, or in other blocks."""
        waiting = dict.fromkeys(self.groups, 0)
        for group in self.groups:
            for follower in group.followers:
                waiting[follower] += 1
        ready = [(group.last, group) for group in self.groups if not waiting[group]]
        heapq.heapify(ready)
        kernels = []
        while ready:
            _, group = heapq.heappop(ready)
            private = self._private(group) - lasting
            kernel = Kernel((), (group.members[0].stage,))
            if not kernel.call:
                kernel = grids.make_kernel(group.members, private, self.program.dims)
            room = self.backends[kernel.device].traits.local_bytes
            kernels.append(kernel if room is None else with_fitting_locals(kernel, room))
            for follower in group.followers:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready, (follower.last, follower))
        return kernels

    def _private(self, group: _Group) -> set[Buffer]:
        return {
            buffer
            for buffer in (member.stage.target.buffer for member in group.members)
            if buffer.space == "arena" and {*self.writers[buffer], *self.readers[buffer]} == {group}
        }


def _narrows(product: Stage, operand: Access) -> bool:
    """Whether it makes a smaller result of a large operand, with weights that stay in the cache."""
    a, b = product.factors
    if operand != a or not product.layout or product.dims:
        return False
    is_large = a.footprint(product.sizes) >= LARGE_OPERAND and product.depth >= 2 * product.columns
    return is_large and b.footprint(product.sizes) <= SMALL_WEIGHTS


def _leads_to(start: _Group, others: set[_Group]) -> bool:
    """Whether one of `others` comes after `start`. A search that runs too long says yes."""
    seen: set[_Group] = set()
    pending = [start] if others else []
    while pending:
        for follower in pending.pop().followers:
            if follower in others or len(seen) > SEARCH_LIMIT:
                return True
            if follower not in seen:
                seen.add(follower)
                pending.append(follower)
    return False
