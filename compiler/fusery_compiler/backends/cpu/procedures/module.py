"""A procedure's module: its entry point, and a function of tasks for each loop that threads share.

The procedure runs on the calling thread, and hands such loops to the runtime's pool.
"""

import textwrap
from collections.abc import Callable, Sequence

from fusery.graph.spec import FLOAT64, INT64, accumulator
from fusery_compiler.backends.cpu.entry import POINTER
from fusery_compiler.backends.cpu.procedures.flow import Flow
from fusery_compiler.backends.cpu.procedures.room import SMALL_BYTES, Room, Scratch
from fusery_compiler.backends.cpu.procedures.signals import Signals
from fusery_compiler.backends.cpu.procedures.statements import Function, Share
from fusery_compiler.backends.cpu.procedures.strategy import Strategy
from fusery_compiler.backends.cpu.procedures.totals import totals_of
from fusery_compiler.backends.elementwise.number import Number, at_least, at_most
from fusery_compiler.ir.emitter import Value, declared, names, types
from fusery_compiler.ir.linear import TRUE, registers_in
from fusery_compiler.ir.procedures import Loop, Memory, Procedure, free_registers, memories_in

_MOST_TASKS = 256
_INTERNAL = "llvm.linkage = #llvm.linkage<internal>"
_KERNEL = (POINTER, POINTER, "i64", "i64")  # the parameters of native/program.h's kernel_function


class ProcedureModule:
    """Each function gets a table: pointers to memories, the host, and what else it needs."""

    def __init__(self, procedure: Procedure, strategy: Strategy, symbol: str) -> None:
        self.strategy, self.scratch = strategy, Scratch()
        self._functions: list[str] = []

        def body(function: Function, table: Value, begin: Number, end: Number) -> None:
            function.block(procedure.body)

        shared = {x for loop in strategy.shared for x in loop.private}
        used = memories_in(procedure.body.statements)
        own = [x for x in used if x not in procedure.operands and x not in shared]
        self._define(symbol, procedure.operands, own, body, self._share)

    @property
    def text(self) -> str:
        return "".join(self._functions)

    def _define(
        self,
        name: str,
        given: Sequence[Memory],
        own: Sequence[Memory],
        body: Callable[[Function, Value, Number, Number], None],
        share: Share | None = None,
    ) -> None:
        """An inner function takes the memories as parameters, to tell LLVM that they are apart."""
        entry, flow = Flow(), Flow()
        table, scratch, *ends = outer = [entry.emit.fresh(type) for type in _KERNEL]
        large = [memory for memory in own if memory.nbytes > SMALL_BYTES]
        pointers = [entry.load(entry.moved(table, i), POINTER) for i in range(len(given))]
        pointers += [self.scratch.place(entry, scratch, memory.nbytes) for memory in large]
        rest = scratch if share else entry.moved(table, len(given))
        arguments = [rest, scratch, *ends, *pointers]
        entry.emit.line(f"func.call @{name}.body({names(arguments)}) : ({types(arguments)}) -> ()")

        rest, scratch, begin, end, *parameters = (flow.emit.fresh(x.type) for x in arguments)
        if share:
            failures = flow.on_stack("i64")
            flow.store(failures, flow.integer(0).value)
        else:
            failures = flow.load(flow.moved(rest, 1), POINTER)
        signals, room = (
            Signals(flow, flow.load(rest, POINTER), failures),
            Room(flow, self.scratch, scratch),
        )
        function = Function(flow, self.strategy, signals, room, share)
        for memory, pointer in zip([*given, *large], parameters):
            function.values.locate(memory, pointer)
        for memory in (x for x in own if x not in large):
            function.values.locate(memory, room.take(memory.dtype, memory.size))
        body(function, flow.moved(rest, 2), *(Number(flow.scalars, x, INT64) for x in (begin, end)))

        listed = [
            declared([rest, scratch, begin, end]),
            *(f"{declared([x])} {{llvm.noalias}}" for x in parameters),
        ]
        self._add(f"private @{name}.body({', '.join(listed)}) attributes {{{_INTERNAL}}}", flow)
        linkage = "" if share else f" attributes {{{_INTERNAL}}}"
        self._add(f"@{name}({declared(outer)}){linkage}", entry)

    def _add(self, header: str, flow: Flow) -> None:
        body = textwrap.indent(f"{flow.emit}func.return\n", "  ")
        self._functions.append(f"func.func {header} {{\n{body}}}\n")

    def _share(self, caller: Function, loop: Loop, state: Sequence[Number]) -> list[Number]:
        """The tasks follow from the sizes alone, so sums do not depend on the threads."""
        flow, values, totals = caller.flow, caller.values, totals_of(loop)
        used = memories_in([loop])
        given, own = ([x for x in used if (x in loop.private) == each] for each in (False, True))
        registers = free_registers(loop)
        count, chunk = at_least(values.of(loop.count), 0), self._chunk(caller, loop)
        tasks = (count + chunk - 1) / chunk
        numbers = [count, chunk, *(total.start(x) for total, x in zip(totals, state))]
        numbers += [values.registers[x] for x in registers]
        signals, parts = caller.signals, caller.room.take(INT64, _MOST_TASKS * len(totals))
        entries = [*map(values.pointer, given), signals.host, signals.failures, parts]
        table = caller.room.take(INT64, len(entries) + len(numbers))
        for i, entry in enumerate([*entries, *(x.value for x in numbers)]):
            flow.store(flow.moved(table, i), entry)

        def body(function: Function, rest: Value, begin: Number, end: Number) -> None:
            inner = function.flow
            results = inner.load(rest, POINTER)
            count, chunk, *others = (
                Number(inner.scalars, inner.load(inner.moved(rest, i), x.value.type), x.dtype)
                for i, x in enumerate(numbers, 1)
            )
            function.values.registers.update(zip(registers, others[len(totals) :]))

            def step(task: Number) -> list[Number]:
                first = task * chunk
                found = function.span(
                    loop, first, at_most(first + chunk, count), others[: len(totals)]
                )
                for i, x in enumerate(found):
                    inner.store(inner.moved(results, task * len(totals) + i), x.value)
                return [task + 1]

            inner.repeat(lambda task: task < end, step, [begin])

        def gather(task: Number, *so_far: Number) -> list[Number]:
            new = []
            for i, (total, x) in enumerate(zip(totals, so_far)):
                part = flow.load(flow.moved(parts, task * len(totals) + i), x.value.type)
                new.append(total.combined(x, Number(flow.scalars, part, accumulator(total.dtype))))
            return [task + 1, *new]

        name = f"tasks{len(self._functions)}"
        self._define(name, given, own, body)
        signature = f"({', '.join(_KERNEL)}) -> ()"
        function = flow.emit.value(f"func.constant @{name} : {signature}", signature)
        pointer = flow.emit.convert("builtin.unrealized_conversion_cast", function, POINTER)
        share = flow.load(flow.moved(signals.host, 1), POINTER)
        flow.call(share, [signals.host, pointer, table, tasks.value])
        signals.look()
        return flow.repeat(lambda task, *_: task < tasks, gather, [flow.integer(0), *state])[1:]

    def _chunk(self, caller: Function, loop: Loop) -> Number:
        """The iterations of a task: whole groups of lanes, and enough to be worth a thread."""
        values, strategy = caller.values, self.strategy
        share = caller.flow.scalars.constant(strategy.shared[loop], FLOAT64)
        inner = [each for each in loop.body.statements if isinstance(each, Loop)]
        if inner:
            main = max(inner, key=lambda each: each.typical * strategy.cycles[each])
            if (
                set(registers_in([main.count])) <= set(free_registers(loop))
                and main.body.yields[0] == TRUE
            ):
                share *= at_least(values.of(main.count), 1).astype(FLOAT64) / main.typical
        count = at_least(values.of(loop.count), 1)
        tasks = at_most(at_least(count.astype(FLOAT64) * share, 1), _MOST_TASKS)
        # A power of two, so that a thread gets the same rows in one loop after another.
        tasks = (tasks.bits & -(2**52)).view(FLOAT64)
        grain = vectors.wide if (vectors := strategy.vectors.get(loop)) else 1
        return ((count - 1) / tasks.astype(INT64) + grain) & -grain
