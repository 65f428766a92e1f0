"""Writes statements, for one iteration at a time or for a group of them side by side.

In a group, a branch whose lanes disagree runs both ways under masks, and a loop goes on until its
last lane has left.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from fusery.graph.primitives import Cast
from fusery.graph.spec import INT64, DType, accumulator, kind_of
from fusery_compiler.backends.cpu.procedures.flow import Flow
from fusery_compiler.backends.cpu.procedures.room import Room
from fusery_compiler.backends.cpu.procedures.rows import interleaved
from fusery_compiler.backends.cpu.procedures.signals import Signals
from fusery_compiler.backends.cpu.procedures.strategy import Strategy, Vectors
from fusery_compiler.backends.cpu.procedures.totals import totals_of
from fusery_compiler.backends.cpu.procedures.values import Group, Values, applied
from fusery_compiler.backends.cpu.procedures.vectors import (
    any_of,
    first_of,
    masked,
)
from fusery_compiler.backends.elementwise.control import counting, lane, spread
from fusery_compiler.backends.elementwise.number import (
    Number,
    Scope,
    at_most,
    unsigned,
    where,
)
from fusery_compiler.ir.linear import TRUE, Register, Scalar
from fusery_compiler.ir.procedures import (
    IN_ORDER,
    Block,
    Branch,
    Check,
    Let,
    Loop,
    Read,
    Statement,
    Swap,
    Wrap,
    Write,
    is_tight,
)

Share = Callable[["Function", Loop, Sequence[Number]], list[Number]]

_RUN = 2**14  # iterations, which are whole groups of any width


class Function:
    """`share` writes a loop that is for threads. Within a task there is none."""

    def __init__(
        self, flow: Flow, strategy: Strategy, signals: Signals, room: Room, share: Share | None
    ) -> None:
        self.flow, self.strategy, self.signals, self._share = flow, strategy, signals, share
        self.values, self.room = Values(flow), room

    def block(self, block: Block, like: Sequence[Register | None] = ()) -> list[Number]:
        """What it yields, each as a vector if the register that will hold it is one."""
        for statement in block.statements:
            self._statement(statement)
        values = self.values
        return [
            values.of(x, values.lanes_of(to) if to else None) for x, to in zip(block.yields, like)
        ]

    def span(self, loop: Loop, begin: Number, end: Number, state: Sequence[Number]) -> list[Number]:
        """Some of a loop's iterations. A tight loop looks for an interrupt between runs of them."""
        if loop not in self.strategy.watched or not is_tight(loop) or self.values.group:
            return self._run(loop, begin, end, state)

        def step(first: Number, *carried: Number) -> list[Number]:
            last = first + at_most(end - first, _RUN)
            self.signals.spend((last - first) * self.strategy.watched[loop])
            return [last, *self._run(loop, first, last, carried)]

        return self.flow.repeat(lambda first, *_: first < end, step, [begin, *state])[1:]

    def _run(self, loop: Loop, begin: Number, end: Number, state: Sequence[Number]) -> list[Number]:
        if vectors := self.strategy.vectors.get(loop):
            return self._in_vectors(loop, vectors, begin, end, state)
        if self.values.group and self.values.group.lanes.diverges(loop):
            return self._diverging(loop, state)
        if (rows := self.strategy.interleaved.get(loop)) and not self.values.group:
            cycles = rows * self.strategy.watched.get(loop, 0)
            spend = partial(self.signals.spend, cycles)
            begin, *state = interleaved(
                self.values, self.block, spend, loop, rows, [begin, *state], end
            )

        def step(index: Number, _: Number, *carried: Number) -> list[Number]:
            return [index + 1, *self._iteration(loop, index, carried)]

        start = [begin, self.values.of(loop.go), *state]
        return self.flow.repeat(lambda index, go, *_: go & (index < end), step, start)[2:]

    def _statement(self, statement: Statement) -> None:
        values, registers = self.values, self.values.registers
        match statement:
            case Let(result, Cast(dtype), (x,)) if self._is_conversion(x, dtype):
                registers[result] = self._converted(values.of(x), dtype)
            case Let(result, op, operands):
                given = [values.of(x, values.lanes_of(result)) for x in operands]
                registers[result] = applied(op, given, [x.dtype for x in operands])
            case Read(result, memory, address):
                registers[result] = values.read(memory, address)
            case Write(memory, address, value):
                values.write(memory, address, value)
            case Swap(first, second):
                pointers = values.pointer(second), values.pointer(first)
                for memory, pointer in zip((first, second), pointers):
                    self.flow.store(values.places[memory], pointer)
            case Check():
                self._check(statement, *self._sides(statement))
            case Wrap():
                registers[statement.result] = self._wrapped(statement)
            case Branch(results):
                registers.update(zip(results, self._branch(statement)))
            case Loop(results):
                registers.update(zip(results, self._loop(statement)))

    def _is_conversion(self, x: Scalar, dtype: DType) -> bool:
        return kind_of(x.dtype) == "f" and kind_of(dtype) == "i" and not self.values.lanes_of(x)

    def _converted(self, x: Number, dtype: DType) -> Number:
        """One test stands for all those that make a float saturate."""
        is_wild = ~(abs(x) < 2.0 ** (8 * dtype.itemsize - 1))
        careful = partial(applied, Cast(dtype), [x], [x.dtype])
        return self.flow.either(
            is_wild, lambda: [careful()], lambda: [x.astype(dtype)], is_rare=True
        )[0]

    def _sides(self, check: Check | Wrap) -> list[Number]:
        lanes = self.values.lanes_of(check.value, check.limit)
        return [self.values.of(x, lanes) for x in (check.value, check.limit)]

    def _outside(self, value: Number, limit: Number) -> Number:
        outside = value.view(unsigned(INT64)) >= limit.view(unsigned(INT64))
        return masked(outside, self.values.mask) if value.scope.lanes else outside

    def _check(self, check: Check | Wrap, value: Number, limit: Number) -> None:
        outside, values = self._outside(value, limit), self.values
        fails = any_of(outside)
        if check.limit.known == 1:  # LLVM would split `a or b`, and branch on an erratic `a`
            fails = replace(fails, value=self.flow.emit.op("llvm.freeze", fails.value))
        with self.flow.when(fails, is_rare=True):
            which = first_of(outside) if outside.scope.lanes else self.flow.integer(0)
            index = self.flow.emit.convert("arith.index_cast", which.value, "index")
            with self.signals.failing():
                for each in check.report:
                    x = values.of(each.value)
                    found = lane(x, index) if x.scope.lanes else x
                    self.flow.store(values.pointer(each.memory), found.value)

    def _wrapped(self, wrap: Wrap) -> Number:
        value, limit = self._sides(wrap)

        def from_the_end() -> list[Number]:
            position = where(value < 0, value + limit, value)
            self._check(wrap, position, limit)
            return [position]

        is_outside = any_of(self._outside(value, limit))
        return self.flow.either(is_outside, from_the_end, lambda: [value], is_rare=True)[0]

    def _branch(self, branch: Branch) -> list[Number]:
        condition, results = self.values.of(branch.condition), branch.results
        if not condition.scope.lanes:
            yes, no = branch.yes, branch.no
            return self.flow.either(
                condition, lambda: self.block(yes, results), lambda: self.block(no, results)
            )
        ways = (
            self._under(condition, branch.yes, results),
            self._under(~condition, branch.no, results),
        )
        return [where(condition, a, b) for a, b in zip(*ways)]

    def _under(self, condition: Number, block: Block, results: Sequence[Register]) -> list[Number]:
        mask = masked(condition, self.values.mask)

        def taken() -> list[Number]:
            with self._masked(mask):
                return self.block(block, results)

        def skipped() -> list[Number]:
            return [mask.scope.constant(0, accumulator(x.dtype)) for x in results]

        return self.flow.either(any_of(mask), taken, skipped) if block.statements else taken()

    @contextmanager
    def _masked(self, mask: Number) -> Iterator[None]:
        group = self.values.group
        assert group
        self.values.group = replace(group, mask=mask)
        yield
        self.values.group = group

    def _loop(self, loop: Loop) -> list[Number]:
        values = self.values
        state = [values.of(x, values.lanes_of(to)) for x, to in zip(loop.initial, loop.carried)]
        alone = partial(self.span, loop, self.flow.integer(0), values.of(loop.count), state)
        if not self._share or loop not in self.strategy.shared:
            return alone()
        shared, enough = partial(self._share, self, loop, state), 2 / self.strategy.shared[loop]
        if loop.private or not is_tight(loop) or loop.typical > enough / 4:
            return shared()
        # Mostly it is so short that even the call of one task would show.
        return self.flow.either(values.of(loop.count) >= int(enough), shared, alone, is_rare=True)

    def _iteration(self, loop: Loop, index: Number, carried: Sequence[Number]) -> list[Number]:
        self.values.registers.update(zip((loop.index, *loop.carried), (index, *carried)))
        group = self.values.group
        is_inner = group is not None and loop.index is not group.lanes.index
        if loop in self.strategy.watched and (is_inner or not is_tight(loop)):
            self.signals.spend(self.strategy.watched[loop] * (group.count if group else 1))
        return self.block(loop.body, (None, *loop.carried))

    def _diverging(self, loop: Loop, state: Sequence[Number]) -> list[Number]:
        """A lane that has left goes on computing, and only its results stand still."""
        assert self.values.group
        lanes, count = self.values.group.count, self.values.of(loop.count)

        def staying(index: Number, go: Number, mask: Number | None) -> Number:
            within = spread(index, count.scope.lanes) < count
            return masked(spread(go, lanes) & spread(within, lanes), mask)

        def step(index: Number, mask: Number, *rest: Number) -> list[Number]:
            with self._masked(mask):
                go, *new = self._iteration(loop, index, rest[: len(state)])
            results = [where(mask, spread(x, lanes), y) for x, y in zip(new, rest[len(state) :])]
            return [index + 1, staying(index + 1, go, mask), *new, *results]

        zero = self.flow.integer(0)
        start = [zero, staying(zero, self.values.of(loop.go), self.values.mask), *state]
        start += [spread(x, lanes) for x in state]
        return self.flow.repeat(lambda _, mask, *rest: any_of(mask), step, start)[2 + len(state) :]

    def _in_vectors(
        self, loop: Loop, vectors: Vectors, begin: Number, end: Number, state: Sequence[Number]
    ) -> list[Number]:
        assert loop.go == TRUE
        known, wide = loop.count.known, vectors.wide
        middle = begin + (where(end > begin, end - begin, 0) & -wide)
        if known is None or known >= wide:
            state = self._groups(loop, vectors, wide, begin, middle, state, is_whole=True)
        if known is None or known % wide:
            state = self._groups(loop, vectors, vectors.narrow, middle, end, state, is_whole=False)
        return list(state)

    def _groups(
        self,
        loop: Loop,
        vectors: Vectors,
        lanes: int,
        begin: Number,
        end: Number,
        state: Sequence[Number],
        is_whole: bool,
    ) -> list[Number]:
        flow, totals = self.flow, totals_of(loop)
        private = {x: self.room.take(x.dtype, x.size, lanes) for x in loop.private}

        def step(index: Number, *carried: Number) -> list[Number]:
            mask = (
                None if is_whole else counting(Scope(flow.emit, lanes)) < spread(end - index, lanes)
            )
            old = [
                x if x.scope.lanes else spread(t.start(x), lanes) for t, x in zip(totals, carried)
            ]
            self.values.group = Group(vectors.lanes, lanes, mask, private)
            _, *new = self._iteration(loop, index, old)
            self.values.group = None
            parts = new if mask is None else [where(mask, *pair) for pair in zip(new, old)]
            ordered = zip(totals, carried, parts)
            return [
                index + lanes,
                *(y if x.scope.lanes else t.with_lanes(x, y) for t, x, y in ordered),
            ]

        def run() -> list[Number]:
            """A sum in order stays a scalar, and takes in the lanes of every group."""
            start = [
                x if t.fn == IN_ORDER else spread(t.start(x), lanes) for t, x in zip(totals, state)
            ]
            _, *parts = flow.repeat(lambda index, *_: index < end, step, [begin, *start])
            return [
                t.with_lanes(x, y) if y.scope.lanes else y for t, x, y in zip(totals, state, parts)
            ]

        return flow.either(begin < end, run, lambda: state)
