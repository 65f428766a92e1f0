"""Products of bytes in Intel's matrix registers, which take the same panels as VNNI does.

A register holds up to 16 rows of 64 bytes. Four hold sums, two hold rows of a, and two words of b.
The rows of a block are cut into bands of one height, of which the last may overlap the one before.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusery.graph.spec import INT32
from fusery.sizes import largest
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu.entry import POINTER, KernelModule
from fusery_compiler.backends.cpu.narrow import AMX_SIDE, LINE_BYTES, amx_step
from fusery_compiler.backends.cpu.nests import Loop, Nest
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.ir.emitter import Value, names, types
from fusery_compiler.ir.kernel import Access, Buffer

_A, _B = 4, 6  # the first register of each


class MatrixUnit:
    """Writes such products into a kernel's entry point, which must end with `release`."""

    def __init__(self, module: KernelModule) -> None:
        self.module, self.emit = module, module.emit
        self.shapes = module.memory[module.on_stack(Buffer(AMX_SIDE, INT32))]
        self._set_shapes([0] * AMX_SIDE)

    def release(self) -> None:
        self._call("tilerelease")

    def multiply(self, nest: Nest, starts: Starts) -> None:
        emit, rows, b = self.emit, nest.inner[0], nest.stage.factors[1]
        lines = [loop for loop in nest.outer if not loop.stride(b)]  # such as those of an image
        in_line, size = -(-rows.size // AMX_SIDE), emit.constant(rows.size)
        bands = in_line * math.prod(loop.size for loop in lines)
        height = emit.op("arith.ceildivui", size, emit.constant(in_line))
        self._configure(height, amx_step(nest.inner[-2]))

        def band(number: Value, at: Starts) -> Starts:
            for loop in reversed(lines):
                at = self.module.moved(
                    at, loop, emit.op("arith.remui", number, emit.constant(loop.size))
                )
                number = emit.op("arith.divui", number, emit.constant(loop.size))
            first = emit.op("arith.muli", number, height), emit.op("arith.subi", size, height)
            return self.module.moved(at, rows, emit.op("arith.minui", *first))

        turns = (bands + 1) // 2
        with self.module.over([loop for loop in nest.outer if loop.stride(b)], starts) as at:
            for count, first, end in (2, 0, bands // 2), (1, bands // 2, turns):
                if largest(end - first) > 0:
                    with emit.loop(first, end) as turn:
                        numbers = [
                            bodies.affine(emit, emit.constant(i), [(turn, 2)]) for i in range(count)
                        ]
                        self._bands(nest, [band(number, at) for number in numbers], turn, turns)

    def _bands(self, nest: Nest, bands: Sequence[Starts], turn: Value, turns: int) -> None:
        stage, (rows, _, *outer, words, _) = nest.stage, nest.inner
        (a, b), step, vectors = stage.factors, amx_step(words), stage.panel // AMX_SIDE
        across = min(vectors, 4 // len(bands))
        sums = {(i, j): i * across + j for i in range(len(bands)) for j in range(across)}
        depth = [*outer, Loop(words.size // step, words.axis, words.step * step)]

        def place(access: Access, band: int, vector: int = 0, down: Starts | None = None) -> Value:
            at = self.emit.op(
                "arith.addi", bands[band][access], self.emit.constant(vector * AMX_SIDE)
            )
            return self.emit.op("arith.addi", at, down[access]) if down else at

        for part in range(0, vectors, across):
            for register in sums.values():
                self._call("tilezero", register)
            with self.module.over(depth, dict.fromkeys((a, b), self.emit.constant(0))) as down:
                if not part:
                    self._prefetch(nest, place(b, 0, 0, down), turn, turns)
                for (i, j), register in sums.items():
                    if not j:
                        self._move("tileloadd64", _A + i, a, place(a, i, 0, down), rows)
                    if not i:
                        self._move("tileloadd64", _B + j % 2, b, place(b, 0, part + j, down), words)
                    self._call("tdpbusd", register, _A + i, _B + j % 2)
            for (i, j), register in sums.items():
                self._move(
                    "tilestored64", register, stage.target, place(stage.target, i, part + j), rows
                )

    def _prefetch(self, nest: Nest, at: Value, turn: Value, turns: int) -> None:
        """This turn's share of the same words in the next panel."""
        emit, stage, line = self.emit, nest.stage, LINE_BYTES // 4
        memory, index = self.module.memory[stage.factors[1].buffer], emit.fresh("index")
        ahead = emit.constant(stage.panel * math.prod(loop.size for loop in nest.inner[2:-1]))
        lines = emit.constant(amx_step(nest.inner[-2]) * stage.panel // line)
        with emit.region(f"scf.for {index} = {turn} to {lines} step {emit.constant(turns)}"):
            word = bodies.affine(emit, emit.op("arith.addi", at, ahead), [(index, line)])
            emit.line(f"memref.prefetch {memory}[{word}], read, locality<2>, data : {memory.type}")

    def _configure(self, height: Value, step: int) -> None:
        """That takes as long as a small product, so it is done only when the shapes change."""
        emit = self.emit
        rows = emit.convert("arith.index_cast", height, "i32")

        def bytes_of(pattern: int, added: int = 0) -> Value:
            spread = emit.op("arith.muli", rows, emit.constant(pattern, "i32"))
            return emit.op("arith.addi", spread, emit.constant(added, "i32"))

        # The palette, then each register's bytes in a row as 16 bits, and its rows as 8.
        widths = [n * 0x10001 for n in (64, 64, 4 * step, 64)]
        heights = [bytes_of(0x01010101), bytes_of(0x0101, step * 0x01010000)]
        with self._unless_held(13, heights[1]):
            self._set_shapes([1, 0, 0, 0, *widths, 0, 0, 0, 0, *heights])
            text = f"memref.extract_aligned_pointer_as_index {self.shapes} : {self.shapes.type}"
            address = emit.convert(
                "arith.index_cast", emit.value(f"{text} -> index", "index"), "i64"
            )
            self._call("ldtilecfg", emit.convert("llvm.inttoptr", address, POINTER))

    @contextmanager
    def _unless_held(self, index: int, word: Value) -> Iterator[None]:
        emit, shapes = self.emit, self.shapes
        held = emit.value(f"memref.load {shapes}[{emit.constant(index)}] : {shapes.type}", "i32")
        with emit.region(f"scf.if {emit.value(f'arith.cmpi ne, {held}, {word} : i32', 'i1')}"):
            yield

    def _set_shapes(self, words: Sequence[int | Value]) -> None:
        emit, shapes = self.emit, self.shapes
        for index, word in enumerate(words):
            value = word if isinstance(word, Value) else emit.constant(word, "i32")
            emit.line(f"memref.store {value}, {shapes}[{emit.constant(index)}] : {shapes.type}")

    def _move(self, name: str, register: int, access: Access, at: Value, rows: Loop) -> None:
        emit, dtype = self.emit, access.buffer.dtype
        first = (
            f"{self.module.pointers[access.buffer]}[{emit.convert('arith.index_cast', at, 'i64')}]"
        )
        kinds = f"({POINTER}, i64) -> {POINTER}, {elementwise.storage_type(dtype)}"
        pointer = emit.value(f"llvm.getelementptr {first} : {kinds}", POINTER)
        self._call(
            name, register, pointer, emit.constant(rows.stride(access) * dtype.itemsize, "i64")
        )

    def _call(self, name: str, *operands: int | Value) -> None:
        """A number names a register."""
        values = [x if isinstance(x, Value) else self.emit.constant(x, "i8") for x in operands]
        self.emit.line(
            f'llvm.call_intrinsic "llvm.x86.{name}"({names(values)}) : ({types(values)}) -> ()'
        )
