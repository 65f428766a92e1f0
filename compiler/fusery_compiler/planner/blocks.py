"""Runs of stages with no jump among them, and the jumps that end them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusery_compiler.ir.kernel import Access, Buffer, Stage
from fusery_compiler.ir.plan import JumpKind


@dataclass(eq=False)
class Block:
    stages: list[Stage] = field(default_factory=list)
    exit: "Exit | None" = None  # only the last has none
    depth: int = 0  # how many loops and branches it lies in


@dataclass(frozen=True)
class Exit:
    """A `Jump` to a block. One that is not taken leads to the next block."""

    kind: JumpKind
    target: Block
    operands: tuple[Buffer, ...] = ()

    @property
    def written(self) -> set[Buffer]:
        """A loop's index."""
        return {self.operands[0]} if self.kind in ("enter", "repeat") else set()


def touched_by(stage: Stage) -> set[Buffer]:
    return {access.buffer for access in (*stage.reads, stage.target)}


def read_by_exits(blocks: Iterable[Block]) -> set[Buffer]:
    return {buffer for block in blocks if block.exit for buffer in block.exit.operands}


def crossing(blocks: Sequence[Block]) -> set[Buffer]:
    """The buffers that outlive a block, or come from another."""
    if len(blocks) == 1:
        return set()
    counts = Counter(b for block in blocks for b in set().union(*map(touched_by, block.stages)))
    return {buffer for buffer, count in counts.items() if count > 1} | read_by_exits(blocks)


def rename(blocks: Iterable[Block], new: Mapping[Buffer, Buffer]) -> None:
    def change(access: Access) -> Access:
        return replace(access, buffer=new.get(access.buffer, access.buffer))

    for block in blocks if new else ():
        block.stages = [
            x if touched_by(x).isdisjoint(new) else x.reindexed(x.sizes, change)
            for x in block.stages
        ]
