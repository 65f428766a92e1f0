"""Fetch what will be needed next, a little at each step of a loop that keeps the core busy.

Otherwise memory and arithmetic take turns: a softmax waits for its row and then leaves memory idle
while it computes. Linalg cannot say this, so a nest's function only sets up a *cursor*, and
`insert` moves it along once the schedule has made the loops.
"""

import math
from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from fusery.sizes import (
    is_open,
)
from fusery_compiler.backends import bodies
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.narrow import LINE_BYTES, Ahead
from fusery_compiler.backends.cpu.nests import Nest
from fusery_compiler.backends.cpu.payload import Operands
from fusery_compiler.backends.cpu.rewrites import find
from fusery_compiler.backends.cpu.tiles import FEW_ROWS, SQUARE_SIDE
from fusery_compiler.ir.emitter import Emitter, typed
from fusery_compiler.ir.estimates import (
    typical,
)
from fusery_compiler.ir.kernel import Access, Buffer, Stage, row_major
from fusery_compiler.ir.narrow import group
from fusery_compiler.machines import LAST_CACHE_BYTES

CACHED_BYTES = 256 * 1024  # a smaller buffer is likely to be in the cache already
MOST_STREAMS = 4
ROW_AHEAD = 2048  # bytes
OPEN_ROWS = 24  # of a product with open rows, this many fetch a whole panel between them


def streams(blocking: Blocking, nest: Nest, streamed: Sequence[Stage]) -> dict[Access, float]:
    """What a nest should fetch, each with the bytes to move on by for a row or lane of a step."""
    stage = nest.stage
    if any(is_open(loop.size) for loop in nest.inner):
        return {}

    if nest.form == "transpose":
        return _next_squares(blocking, nest)

    if nest.form not in ("row", "line"):
        return {}
    found = _for_other_stages(blocking, stage, streamed)
    if not found and nest.form == "row" and _is_heavy(blocking, [stage]):
        # One stream keeps too few lines of the last cache in flight. From memory, this is a loss.
        found = [
            access.moved(ROW_AHEAD // access.buffer.dtype.itemsize)
            for access in stage.reads
            if access.strides == row_major(stage.sizes) and is_far(blocking, access.buffer)
            if access.buffer.nbytes < LAST_CACHE_BYTES
        ]
    return {access: access.buffer.dtype.itemsize for access in found[:MOST_STREAMS]}


def _for_other_stages(blocking: Blocking, stage: Stage, streamed: Sequence[Stage]) -> list[Access]:
    """Each buffer is fetched by the busiest of the passes that do not wait for it."""
    passes = [each for each in blocking.stages if each.sizes == stage.sizes]
    if not blocking.order or len(passes) < 2 or not _is_heavy(blocking, passes):
        return []
    axis, here, found = blocking.order[-1], passes.index(stage), []
    seen = {each.target.buffer for each in streamed}
    for position, first in enumerate(passes):
        host = max((each for each in passes if each is not first), key=lambda each: each.work)
        for access in (*first.reads, first.target):
            is_dense = access.strides == row_major(stage.sizes) and access.buffer not in seen
            seen.add(access.buffer)
            if host is stage and is_dense and is_far(blocking, access.buffer):
                block = blocking.block[axis] * access.strides[axis]
                found.append(access.moved(block if position < here else 0))
    return found


def _is_heavy(blocking: Blocking, stages: Sequence[Stage]) -> bool:
    return 2 * sum(stage.work for stage in stages) > blocking.kernel.work


def next_narrow_panel(blocking: Blocking, nest: Nest) -> Ahead | None:
    """Such a tile is written by hand, and needs no cursor: only where each row's share starts."""
    stage, words = nest.stage, nest.stage.factors[1]
    loops = [*(loop for loop in nest.outer if not loop.stride(words)), nest.inner[0]]
    counts = [OPEN_ROWS if is_open(loop.size) else loop.size for loop in loops]
    rows, size = math.prod(counts), stage.panel * stage.depth // group(stage.bits)
    if rows <= FEW_ROWS or not is_far(blocking, words.buffer):
        return None
    strides = list(words.strides)
    for loop, inner_rows in zip(loops, row_major(tuple(counts))):
        if loop.axis is not None:
            strides[loop.axis] = size // rows * inner_rows
    return Ahead(Access(words.buffer, words.offset + size, tuple(strides)), rows)


def is_far(blocking: Blocking, buffer: Buffer, cached: int = CACHED_BYTES) -> bool:
    is_large = typical(buffer.size) * buffer.dtype.itemsize > cached
    return blocking.prefetches and is_large and buffer not in blocking.kernel.locals


def _next_squares(blocking: Blocking, nest: Nest) -> dict[Access, float]:
    """A transpose jumps about in its pieces, so hardware misses that they follow each other."""
    first, second = nest.inner
    found: dict[Access, float] = {}
    for access in (*nest.stage.reads, nest.stage.target):
        buffer, strides = access.buffer, (first.stride(access), second.stride(access))
        dense = strides in ((1, first.size), (second.size, 1))
        if dense and is_far(blocking, buffer):
            found[access.moved(first.size * second.size)] = buffer.dtype.itemsize * SQUARE_SIDE
    return found


def emit_cursors(emit: Emitter, paces: dict[Access, float], operands: Operands) -> None:
    for access, pace in paces.items():
        memory = operands.memory[access.buffer]
        text = f"memref.extract_aligned_pointer_as_index {memory} : {memory.type} -> index"
        terms = [(operands.starts[access], access.buffer.dtype.itemsize)]
        address = bodies.affine(emit, emit.value(text, "index"), terms)
        integer = emit.convert("arith.index_cast", address, "i64")
        pointer = emit.convert("llvm.inttoptr", integer, "!llvm.ptr")
        one = emit.constant(1, "i64")
        text = f"llvm.alloca {one} x !llvm.ptr {{pace = {pace:e}}} : (i64) -> !llvm.ptr"
        emit.line(f"llvm.store {typed([pointer, emit.value(text, '!llvm.ptr')])}")


def insert(module: Any) -> None:
    """Prefetch at each cursor, and move it on, in every step of its function."""
    for cursor in find(module, "llvm.alloca"):
        if "pace" not in cursor.attributes:
            continue
        steps, level = _steps(cursor.operation.parent)
        pointer, byte = cursor.result.type, ir.IntegerType.get_signless(8)
        for step, count in steps:
            distance = math.ceil(count * cursor.attributes["pace"].value)
            with ir.InsertionPoint(step):
                address = llvm.load(pointer, cursor)
                for done in range(0, distance, LINE_BYTES):
                    llvm.intr_prefetch(address, rw=0, hint=level, cache=1)
                    by = min(distance - done, LINE_BYTES)
                    address = llvm.getelementptr(pointer, address, [], [by], byte, None)
                llvm.store(address, cursor)


def _steps(function: Any) -> tuple[list[tuple[Any, int]], int]:
    """An op in each step, with the rows or lanes that it takes, and how near to fetch to."""

    def shape(value: Any) -> list[int]:
        return list(value.type.shape) or [1] if isinstance(value.type, ir.VectorType) else [1]

    if function.attributes["form"].value == "row":
        reads = find(function, "vector.transfer_read")
        looping = [op for op in reads if op.operation.parent.name == "scf.for"]
        return [(op, shape(op.result)[-1]) for op in looping[:1]], 2
    return [(op, shape(op.valueToStore)[0]) for op in find(function, "vector.transfer_write")], 3
