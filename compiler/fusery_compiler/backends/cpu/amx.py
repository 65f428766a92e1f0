"""Products of bytes in Intel's matrix registers, which take the same panels as VNNI does.

A register holds up to 16 rows of 64 bytes. Four hold sums, two hold rows of a, and two words of b.
The rows of a block are cut into bands of one height, of which the last may overlap the one before.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusery.sizes import largest
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu.entry import POINTER, KernelModule
from fusery_compiler.backends.cpu.narrow import LINE_BYTES
from fusery_compiler.backends.cpu.nests import Loop, Nest, nest_of
from fusery_compiler.backends.cpu.payload import Starts
from fusery_compiler.ir.emitter import Value, names, types
from fusery_compiler.ir.kernel import Access, Buffer, Stage
from fusery_compiler.ir.narrow import INT32
from fusery_compiler.machines import Machine

SIDE = 16
FEWEST = 4  # rows, and words of a step: with fewer, vectors are as fast
_A, _B = 4, 6  # the first register of each


def takes(machine: Machine, stage: Stage) -> bool:
    """Scales along the depth would send the sums through memory after every step."""
    if "amx-int8" not in machine.features or stage.bits != 8 or stage.body.dtype != INT32:
        return False
    rows, *_, words, _ = nest_of(stage, stage.sizes).inner
    contiguous = words.stride(stage.factors[0]) == 4
    return contiguous and min(largest(rows.size), _step(words)) >= FEWEST


def _step(words: Loop) -> int:
    return next(n for n in range(SIDE, 0, -1) if words.size % n == 0)


class MatrixUnit:
    """Writes such products into a kernel's entry point, which must end with `release`."""

    def __init__(self, module: KernelModule) -> None:
        self.module, self.emit = module, module.emit
        self.shapes = module.memory[module.on_stack(Buffer(SIDE, INT32))]
        self._set_shapes([0] * SIDE)

    def release(self) -> None:
        self._call("tilerelease")

    def multiply(self, nest: Nest, starts: Starts) -> None:
        emit, rows = self.emit, nest.inner[0]
        bands = -(-rows.size // SIDE)
        count, size = emit.constant(bands), emit.constant(rows.size)
        height = emit.op("arith.ceildivui", size, count)
        self._configure(height, _step(nest.inner[-2]))
        last = emit.op("arith.subi", size, height)

        def band(number: Value) -> Value:
            return emit.op("arith.minui", emit.op("arith.muli", number, height), last)

        with self.module.over(nest.outer, starts) as starts:
            if largest(bands) > 1:
                with emit.loop(0, bands // 2) as turn:
                    first = emit.op("arith.addi", turn, turn)
                    second = emit.op("arith.addi", first, emit.constant(1))
                    self._bands(nest, starts, [band(first), band(second)], turn)
            if largest(bands % 2):
                with emit.loop(bands // 2, (bands + 1) // 2) as turn:
                    self._bands(nest, starts, [last], turn)

    def _bands(self, nest: Nest, starts: Starts, firsts: Sequence[Value], turn: Value) -> None:
        stage, (rows, _, *outer, words, _) = nest.stage, nest.inner
        (a, b), step, vectors = stage.factors, _step(words), stage.panel // SIDE
        across = min(vectors, 4 // len(firsts))
        sums = {(i, j): i * across + j for i in range(len(firsts)) for j in range(across)}
        steps = Loop(words.size // step, words.axis, words.step * step)
        multiply = "tdpbsud" if a.buffer.dtype.kind == "i" else "tdpbusd"

        def place(access: Access, at: Starts, band: int, vector: int) -> Value:
            start = self.emit.op("arith.addi", at[access], self.emit.constant(vector * SIDE))
            return bodies.affine(self.emit, start, [(firsts[band], rows.stride(access))])

        for part in range(0, vectors, across):
            for register in sums.values():
                self._call("tilezero", register)
            with self.module.over([*outer, steps], starts) as at:
                if not part:
                    self._prefetch(nest, at[b], step, turn)
                for (i, j), register in sums.items():
                    if not j:
                        self._move("tileloadd64", _A + i, a, place(a, at, i, 0), rows)
                    if not i:
                        self._move("tileloadd64", _B + j % 2, b, place(b, at, 0, part + j), words)
                    self._call(multiply, register, _A + i, _B + j % 2)
            for (i, j), register in sums.items():
                target = place(stage.target, starts, i, part + j)
                self._move("tilestored64", register, stage.target, target, rows)

    def _prefetch(self, nest: Nest, at: Value, step: int, turn: Value) -> None:
        """These words of the next panel. The turns through this one take their lines in turn."""
        emit, stage, line = self.emit, nest.stage, LINE_BYTES // 4
        memory, turns = self.module.memory[stage.factors[1].buffer], -(-nest.inner[0].size // 32)
        ahead = stage.panel * math.prod(loop.size for loop in nest.inner[2:-1])
        bounds = turn, emit.constant(step * stage.panel // line), emit.constant(turns)
        index = emit.fresh("index")
        with emit.region("scf.for {} = {} to {} step {}".format(index, *bounds)):
            word = bodies.affine(
                emit, emit.op("arith.addi", at, emit.constant(ahead)), [(index, line)]
            )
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
