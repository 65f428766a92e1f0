"""A kernel's module: its entry point, a function for each nest, and the routines that they call."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import resources
from typing import NamedTuple

from fusery.sizes import (
    Dim,
    is_open,
    largest,
    maximum,
)
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu import payload, prefetching, sequences
from fusery_compiler.backends.cpu.nests import Loop, Nest
from fusery_compiler.backends.cpu.payload import Operands, Starts
from fusery_compiler.ir.emitter import Emitter, Value, declared, names, shaped, types
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Kernel
from fusery_compiler.ir.memory import aligned
from fusery_compiler.machines import Machine

POINTER = "!llvm.ptr"
LADDER = (4, 2, 1)  # the heights of the tiles that take what whole ones leave of open rows
_DESCRIPTOR = "!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"


def memref_at(emit: Emitter, pointer: Value, buffer: Buffer) -> Value:
    """A raw pointer as a flat memref."""
    descriptor = emit.value(f"llvm.mlir.poison : {_DESCRIPTOR}", _DESCRIPTOR)
    fields = [pointer, pointer, *(emit.constant(n, "i64") for n in (0, largest(buffer.size), 1))]
    for place, field in zip(("0", "1", "2", "3, 0", "4, 0"), fields):
        text = f"llvm.insertvalue {field}, {descriptor}[{place}] : {_DESCRIPTOR}"
        descriptor = emit.value(text, _DESCRIPTOR)
    type = f"memref<?x{elementwise.storage_type(buffer.dtype)}>"
    return emit.convert("builtin.unrealized_conversion_cast", descriptor, type)


def advanced(emit: Emitter, pointer: Value, count: int, element: str = "i8") -> Value:
    by = emit.constant(count, "i64")  # written in place, it could have only 32 bits
    text = f"llvm.getelementptr {pointer}[{by}] : ({POINTER}, i64) -> {POINTER}, {element}"
    return emit.value(text, POINTER)


def opaque(emit: Emitter, index: Value) -> Value:
    """The same index, with no trace of the loop that it counts.

    Where LLVM sees a loop's index divided, it cannot tell that the addresses made from it are a
    constant apart. It then finds that out by a search, which takes longer than all else it does.
    """
    number = emit.convert("arith.index_cast", index, "i64")
    same = emit.value(f'llvm.inline_asm "", "=r,0" {number} : (i64) -> i64', "i64")
    return emit.convert("arith.index_cast", same, "index")


class Room(NamedTuple):
    """The most elements that a kernel's open sizes allow."""

    buffer: int
    open_axes: int  # of a stage, together


class KernelModule:
    """Finds the operands. A subclass writes the rest of the entry point on construction."""

    def __init__(self, kernel: Kernel, machine: Machine, symbol: str) -> None:
        self.machine = machine
        self.kernel, self.symbol, self.tasks, self.counts_tasks = kernel, symbol, 1, False
        self.scripted: dict[str, str] = {}  # the functions that a user's script saw, by name
        self.room: Room | None = None  # for their temporaries, if sizes are open
        self.scratch_bytes = self.reserved = 0
        self.pointers: dict[Buffer, Value] = {}
        self.memory: dict[Buffer, Value] = {}  # the same, as flat memrefs
        self.stack: set[Buffer] = set()
        self.paces: dict[Access, float] = {}  # what the nest being written prefetches
        self.streams = False  # whether it writes past the cache
        self._nests: dict[str, str] = {}  # the name of each function, by the rest of its text
        self.emit = emit = Emitter()
        self._parameters = [emit.fresh(type) for type in (POINTER, POINTER, "index", "index")]
        operands, self.scratch, self.begin, self.end = self._parameters
        for index, buffer in enumerate(kernel.operands):
            slot = advanced(emit, operands, index, POINTER)
            self.locate(buffer, emit.value(f"llvm.load {slot} : {POINTER} -> {POINTER}", POINTER))
        for dim, place in kernel.dims.items():
            memory, at = self.memory[place.buffer], emit.constant(place.offset)
            value = emit.value(f"memref.load {memory}[{at}] : {memory.type}", "i64")
            emit.dims[dim] = emit.convert("arith.index_cast", value, "index")

    @property
    def text(self) -> str:
        text = f"func.func @{self.symbol}({declared(self._parameters)}) {_braced(self.emit)}"
        text += "".join(f"func.func private @{name}{rest}" for rest, name in self._nests.items())
        return "".join([text, *self.scripted.values(), *_routines_called_in(text)])

    @property
    def has_tensors(self) -> bool:
        """If not, it is all written in vectors and loops, and a schedule has nothing to do."""
        return bool(self.scripted) or any("tensor<" in nest for nest in self._nests)

    def counted_share(self, tasks: int, blocks: int) -> tuple[Value, Value]:
        """Tell the runtime how many tasks a call has. Gives the range of blocks that these are."""
        emit, count = self.emit, self.emit.constant(tasks, "i64")
        self.counts_tasks, self.scratch_bytes = True, max(self.scratch_bytes, 8)
        if self.kernel.takes_over:
            source, target = (self.pointers[b] for b in self.kernel.operands[:2])
            same = emit.value(f'llvm.icmp "eq" {source}, {target} : {POINTER}', "i1")
            count = emit.op("arith.select", same, emit.constant(0, "i64"), count)
        emit.line(f"llvm.store {count}, {self.scratch} : i64, {POINTER}")
        total, divisor = map(emit.constant, (blocks, maximum(tasks, 1)))
        first, last = (emit.op("arith.muli", task, total) for task in (self.begin, self.end))
        return emit.op("arith.divui", first, divisor), emit.op("arith.divui", last, divisor)

    def locate(self, buffer: Buffer, pointer: Value) -> None:
        self.pointers[buffer], self.memory[buffer] = pointer, memref_at(self.emit, pointer, buffer)

    def reserve(self, buffer: Buffer) -> Buffer:
        """Place a buffer in the scratch, after what is `reserved` so far."""
        self.locate(buffer, advanced(self.emit, self.scratch, self.reserved))
        self.reserved += aligned(buffer.nbytes)
        self.scratch_bytes = max(self.scratch_bytes, self.reserved)
        return buffer

    def on_stack(self, buffer: Buffer) -> Buffer:
        element = elementwise.storage_type(buffer.dtype)
        with self.emit.at_start():
            type = shaped("memref", [buffer.size], element)
            memory = self.emit.value(f"memref.alloca() {{alignment = 64}} : {type}", type)
            self.memory[buffer] = self.emit.convert("memref.cast", memory, f"memref<?x{element}>")
        self.stack.add(buffer)
        return buffer

    def run(self, nest: Nest, starts: Starts, inline: bool = False) -> None:
        """Any nest but a product, or a vectorised one along an open loop."""
        with self.over(nest.outer, starts) as starts:
            if nest.form == "sequence":
                space = sequences.workspace(nest)
                extra = [self.reserve(space)] if space else []
                self.call_nest(
                    nest.form,
                    starts,
                    lambda e, o: sequences.emit_sequence(e, self.machine, nest, o, space),
                    extra,
                )
            else:
                contiguous = nest.form != "line" or nest.inner[0].stride(nest.stage.target) in (
                    0,
                    1,
                )
                form = nest.form if contiguous else "sequence"
                self.call_nest(
                    form, starts, lambda e, o: payload.emit_generic(e, nest, o), inline=inline
                )

    @contextmanager
    def over(self, loops: Sequence[Loop], starts: Starts) -> Iterator[Starts]:
        """Open these loops, and give where each access starts within them."""
        with ExitStack() as stack:
            for loop in loops:
                starts = self.moved(starts, loop, stack.enter_context(self.emit.loop(0, loop.size)))
            yield starts

    def up_to(self, most: int, size: int, start: Value) -> AbstractContextManager[Dim]:
        """As much of an axis as is left from `start`, but no more than `most`."""
        left = self.emit.op("arith.subi", self.emit.constant(size), start)
        return self.emit.extent(self.emit.op("arith.minsi", left, self.emit.constant(most)), most)

    def in_tiles(self, rows: int, tile: int) -> Iterator[tuple[int, Value]]:
        """The height of each tile and its first row, from within the loops that this opens."""
        emit, lower = self.emit, LADDER if is_open(rows) else [rows % tile]
        done, count = emit.constant(0), emit.constant(rows)
        for height in (tile, *(n for n in lower if 0 < n < tile)):
            if height <= largest(rows):
                left = emit.op("arith.subi", count, done)
                rest = emit.op("arith.remui", left, emit.constant(height))
                end = emit.op("arith.subi", count, rest)
                with emit.loop(done, end, height) as row:
                    yield height, row
                done = end

    def moved(self, starts: Starts, loop: Loop, by: Value) -> Starts:
        return {a: bodies.affine(self.emit, x, [(by, loop.stride(a))]) for a, x in starts.items()}

    def call(self, name: str, arguments: Sequence[Value]) -> None:
        self.emit.line(f"func.call @{name}({names(arguments)}) : ({types(arguments)}) -> ()")

    def call_nest(
        self,
        form: str,
        starts: Starts,
        body: Callable[[Emitter, Operands], None],
        extra: Sequence[Buffer] = (),
        inline: bool = False,
    ) -> None:
        """Call a function with this body, written now unless an equal one exists."""
        buffers = [*dict.fromkeys(a.buffer for a in starts if a.buffer is not IOTA), *extra]
        arguments = [
            *(self.memory[buffer] for buffer in buffers),
            *starts.values(),
            *self.emit.dims.values(),
        ]
        inner = Emitter()
        parameters = [inner.fresh(argument.type) for argument in arguments]
        inner.dims = dict(zip(self.emit.dims, parameters[len(buffers) + len(starts) :]))
        operands = Operands(
            dict(zip(buffers, parameters)), dict(zip(starts, parameters[len(buffers) :]))
        )
        paces = {access: pace for access, pace in self.paces.items() if access in starts}
        prefetching.emit_cursors(inner, paces, operands)
        body(inner, operands)
        self.call_function(inner, parameters, arguments, form, "alwaysinline" if inline else "")

    def call_function(
        self,
        body: Emitter,
        parameters: Sequence[Value],
        arguments: Sequence[Value],
        form: str,
        inlining: str = "",
    ) -> None:
        attributes = f'form = "{form}", llvm.linkage = #llvm.linkage<internal>'
        attributes += f', passthrough = ["{inlining}"]' if inlining else ""
        attributes += ", streams" if self.streams else ""
        text = f"({declared(parameters)}) attributes {{{attributes}}} {_braced(body)}"
        self.call(self._nests.setdefault(text, f"nest{len(self._nests)}"), arguments)


def _braced(body: Emitter) -> str:
    return "{\n" + textwrap.indent(f"{body}return\n", "  ") + "}\n"


def _routines_called_in(text: str) -> list[str]:
    called = dict.fromkeys(re.findall(r"func\.call @(\w+)", text))
    files = [resources.files(__package__).joinpath("routines", f"{name}.mlir") for name in called]
    return [file.read_text() for file in files if file.is_file()]
