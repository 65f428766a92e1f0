"""Chooses the loops that run in vectors and on threads, by a rough count of cycles."""

import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

from fusery.graph.primitives import Binary, Unary
from fusery.graph.spec import INT64, accumulator, kind_of
from fusery_compiler.backends.cpu.procedures.lanes import Lanes
from fusery_compiler.ir.kernel import is_slow
from fusery_compiler.ir.linear import registers_in
from fusery_compiler.ir.procedures import (
    IN_ORDER,
    Block,
    Branch,
    Let,
    Loop,
    Memory,
    Procedure,
    Read,
    Statement,
    Swap,
    Write,
    blocks_of,
    memories_in,
    only_row,
    walk,
)
from fusery_compiler.machines import Machine

TASK_CYCLES = 10_000  # a loop is shared if it has two such parts
_STEP, _GATHER, _SCATTER = 0.4, 1.2, 2.0  # an instruction, and a lane that lies apart
_LATENCY = 3  # of an iteration that waits for the float of the one before
_DIVERGENCE = 1.5  # what lanes that leave a loop early waste
_LANE_BYTES = 2**12  # of the memories that are private to one lane
_FOLLOWING_BYTES = 2**15
_ROWS, _SHORT_STEP = 4, 16  # that are interleaved, if a step takes no more cycles
_LONG_ROW = 2**22  # steps, of which several rows still end within a fraction of a second
_FEW = 8  # iterations, which threads cannot share well
_UNWATCHED = 2**24  # cycles that may pass in a loop that never looks for an interrupt


@dataclass(frozen=True)
class Vectors:
    """Whole runs of `wide` iterations come first, and then the rest, `narrow` at a time."""

    lanes: Lanes
    wide: int
    narrow: int


class Strategy:
    def __init__(self, procedure: Procedure, machine: Machine, vectorize: bool) -> None:
        self.machine, self._vectorize = machine, vectorize
        self.vectors: dict[Loop, Vectors] = {}
        self.shared: dict[Loop, float] = {}  # the part of a task that a typical iteration is
        self.interleaved: dict[Loop, int] = {}  # how many iterations at a time
        self.cycles: dict[Loop, float] = {}  # of a typical iteration
        self.watched: dict[Loop, int] = {}  # the cycles that each iteration counts as
        self.total_cycles = self._best(procedure.body.statements)
        self._share(procedure.body)
        self._follow(procedure.body)
        self._watch(procedure.body)
        for loop in self.interleaved:  # which looks for an interrupt once for each of its rows
            self.watched[loop] = min(math.ceil(self.cycles[loop]), 2**16)

    def _best(self, statements: Sequence[Statement]) -> float:
        total = 0.0
        for each in statements:
            if isinstance(each, Loop):
                total += self._best_for(each)
            elif isinstance(each, Branch):
                total += 2 + (self._best(each.yes.statements) + self._best(each.no.statements)) / 2
            else:
                total += _cycles(each)
        return total

    def _best_for(self, loop: Loop) -> float:
        waits = any(kind_of(x.dtype) == "f" for x in loop.carried)
        body = max(self._best(loop.body.statements) + _STEP, _LATENCY * waits)
        total = loop.typical * body + 2
        if self._can_vectorize(loop):
            lanes, count = Lanes(loop), self._lane_count(loop)
            in_order = (loop.combiners or ()).count(IN_ORDER) * count * _LATENCY
            step = max(self._side_by_side(loop.body, lanes, count), 1.5 * in_order) + _STEP
            ours = math.ceil(loop.typical / count) * step + 4 + 8 * len(loop.carried)
            if ours < total:
                total = ours
                inner = set(walk(loop.body.statements))
                self.vectors = {x: how for x, how in self.vectors.items() if x not in inner}
                self.vectors[loop] = Vectors(lanes, count * self._copies(loop, lanes, count), count)
        if loop not in self.vectors and self._should_interleave(loop):
            self.interleaved[loop] = _ROWS
        self.cycles[loop] = total / max(loop.typical, 1)
        return total

    def _should_interleave(self, loop: Loop) -> bool:
        """Rows in which each step waits for the last, as in a table of edit distances, can wait
        at the same time."""
        if (
            not self._vectorize
            or loop.combiners is None
            or loop.private
            or IN_ORDER in loop.combiners
        ):
            return False
        row = only_row(loop)
        if row is None or row in self.vectors or not _FEW <= row.typical <= row.most <= _LONG_ROW:
            return False
        if any(isinstance(each, Branch) for each in walk([row])):
            return False  # a predicted branch hides the wait already, and rows in turn confuse it
        return (row.combiners is None or IN_ORDER in row.combiners) and self.cycles[
            row
        ] <= _SHORT_STEP

    def _can_vectorize(self, loop: Loop) -> bool:
        if not self._vectorize or loop.combiners is None or loop.order == "interleaved":
            return False
        swaps = any(isinstance(each, Swap) for each in walk(loop.body.statements))
        return not swaps and sum(memory.nbytes for memory in loop.private) <= _LANE_BYTES

    def _lane_count(self, loop: Loop) -> int:
        """By its widest data. Indices may take several registers."""
        inner = list(walk(loop.body.statements))
        dtypes = [each.memory.dtype for each in inner if isinstance(each, Read)]
        dtypes += [x.result.dtype for x in inner if isinstance(x, Let) and x.result.dtype != INT64]
        dtypes += [x.value.dtype for x in inner if isinstance(x, Write) and x.memory.size > 1]
        widest = max((accumulator(dtype).itemsize for dtype in dtypes), default=8)
        return self.machine.vector_bytes // max(widest, 4)

    def _copies(self, loop: Loop, lanes: Lanes, count: int) -> int:
        """Several vectors at a time hide the wait for values that are carried."""
        loops = [each for each in walk([loop]) if isinstance(each, Loop)]
        carried = sum(lanes.varies(x) for each in loops for x in each.carried)
        size = sum(1 for _ in walk(loop.body.statements))
        if not carried or size > 200 or IN_ORDER in (loop.combiners or ()):
            return 1
        is_small = carried <= 2 and size <= 24 and not any(map(lanes.diverges, loops[1:]))
        copies = 4 if is_small else 2
        while copies > 1 and copies * count > min(loop.typical, 64):
            copies //= 2
        return copies

    def _side_by_side(self, block: Block, lanes: Lanes, count: int) -> float:
        total = 0.0
        for each in block.statements:
            inner = sum(self._side_by_side(x, lanes, count) for x in blocks_of(each))
            match each:
                case Loop():
                    total += (
                        each.typical * (inner + 1) * (_DIVERGENCE if lanes.diverges(each) else 1)
                    )
                case Branch(condition=condition):
                    total += 2 + inner / (1 if lanes.varies(condition) else 2)
                case Read(memory=memory, address=address) | Write(memory, address):
                    stride = None if memory in lanes.private else lanes.usual_stride(address)
                    apart = count * (_GATHER if isinstance(each, Read) else _SCATTER)
                    is_whole = stride in (1, -1) or not lanes.varies(address)
                    total += 2 * _STEP if is_whole else apart
                case Let(op=Binary("div" | "floordiv" | "mod" | "fmod")) if (
                    each.result.dtype == INT64
                ):
                    total += _cycles(each) * (count if lanes.varies(each.result) else 1)
                case _:
                    total += 1.5 * _cycles(each)
        return total

    def _share(self, block: Block) -> None:
        """The outermost loops that may be long enough."""
        for loop in self._independent(block, self._may_be_long):
            self.shared[loop] = self.cycles[loop] / TASK_CYCLES

    def _follow(self, block: Block) -> None:
        """To move data between cores costs more than a pass over it. So a shorter loop is shared
        too, if it passes over memory that a shared one uses."""
        statements = list(walk(block.statements))
        busy = [x for x, share in self.shared.items() if x.typical * share >= 2]
        swapped = memories_in([each for each in statements if isinstance(each, Swap)])
        written = {each.memory for each in statements if isinstance(each, Write)}
        moving = written & set(memories_in(busy))
        moving.update(swapped if moving.intersection(swapped) else ())

        def follows(loop: Loop) -> bool:
            return loop in self.shared or _bytes_touched(loop, moving) >= _FOLLOWING_BYTES

        for loop in self._independent(block, follows):
            if _bytes_touched(loop, moving) >= _FOLLOWING_BYTES and not any(
                each in self.shared for each in walk(loop.body.statements)
            ):
                self.shared[loop] = max(self.cycles[loop] / TASK_CYCLES, 2.5 / loop.typical)

    def _independent(self, block: Block, suits: Callable[[Loop], bool]) -> Iterator[Loop]:
        """The outermost loops that threads could share, of those that suit."""
        for each in block.statements:
            if isinstance(each, Loop) and _can_share(each) and suits(each):
                yield each
            elif each not in self.vectors:
                for inner in blocks_of(each):
                    yield from self._independent(inner, suits)

    def _may_be_long(self, loop: Loop) -> bool:
        inner = [each for each in loop.body.statements if isinstance(each, Loop)]
        growth = max((each.most / max(each.typical, 1) for each in inner), default=1)
        return loop.most * self.cycles[loop] * growth >= 2 * TASK_CYCLES

    def _watch(self, block: Block) -> float:
        """The most cycles that it may take."""
        total = 0.0
        for each in block.statements:
            inner = _cycles(each) + sum(map(self._watch, blocks_of(each)))
            if isinstance(each, Loop) and (most := each.most * inner) > _UNWATCHED:
                unwatched = inner / 256 if inner <= _UNWATCHED else 0
                self.watched[each] = math.ceil(min(max(self.cycles[each], unwatched), 2**16))
            total += min(most, 2 * _UNWATCHED) if isinstance(each, Loop) else inner
        return total


def _can_share(loop: Loop) -> bool:
    in_any_order = loop.combiners is not None and IN_ORDER not in loop.combiners
    return in_any_order and loop.order == "any" and loop.most >= _FEW


def _bytes_touched(statement: Statement, memories: Set[Memory]) -> int:
    if isinstance(statement, Read | Write):
        return statement.memory.dtype.itemsize * (statement.memory in memories)
    inner = (each for block in blocks_of(statement) for each in block.statements)
    times = statement.typical if isinstance(statement, Loop) else 1
    return times * sum(_bytes_touched(each, memories) for each in inner)


def _cycles(statement: Statement) -> float:
    if not (isinstance(statement, Let) and is_slow(statement.op)):
        return _STEP
    assert isinstance(statement.op, Unary | Binary)
    if statement.op.fn in ("floor", "ceil", "trunc", "rint", "copysign"):
        return 1
    if kind_of(statement.result.dtype) != "f":
        return 8 if registers_in(statement.operands[1:]) else 2
    return 5 if statement.op.fn in ("div", "sqrt") else 20
