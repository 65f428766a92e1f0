"""Write a large result straight to memory, where the cache could not keep it anyway.

A plain store first reads its line, and pushes out another that the kernel may want.
"""

import math
from typing import Any

from mlir import ir
from mlir.dialects import vector

from fusery_compiler.backends import bodies
from fusery_compiler.backends.cpu.blocks import Blocking
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.cpu.narrow import LINE_BYTES
from fusery_compiler.backends.cpu.nests import nest_of
from fusery_compiler.backends.cpu.rewrites import find
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import Buffer, Kernel, Stage
from fusery_compiler.machines import LAST_CACHE_BYTES, Machine

SHORTEST_BYTES = 512  # of a line that is worth it
SHARED_CACHE_BYTES = 4 * 1024 * 1024  # what other work may leave of the last cache


def may_pay(kernel: Kernel, machine: Machine) -> bool:
    has_wide_stores = "avx2" in machine.features
    if kernel.dims or kernel.takes_over or not has_wide_stores:
        return False
    return _bytes(kernel) >= SHARED_CACHE_BYTES and any(x.kind == "map" for x in kernel.stages)


def pays(kernel: Kernel) -> bool:
    return _bytes(kernel) >= LAST_CACHE_BYTES


def _bytes(kernel: Kernel) -> int:
    return sum(buffer.nbytes for buffer in kernel.operands)


def stages(blocking: Blocking) -> list[Stage]:
    """The maps that stream: those that write much, in whole lines which the kernel never reads."""
    if not blocking.streams:
        return []
    kernel = blocking.kernel
    much = min(_bytes(kernel), LAST_CACHE_BYTES) // 4
    read = {access.buffer for stage in kernel.stages for access in stage.reads}

    def suits(stage: Stage) -> bool:
        target, itemsize = stage.target, stage.target.buffer.dtype.itemsize
        if stage.kind != "map" or target.buffer in read:
            return False
        nest = nest_of(stage, blocking.block + stage.sizes[len(blocking.block) :])
        steps = [loop.stride(target) for loop in nest.outer]
        cuts = zip(blocking.block, kernel.grid, target.strides)
        steps += [block * stride for block, size, stride in cuts if block < size]
        return (
            (nest.form, nest.along.stride(target)) == ("line", 1)
            and nest.along.size * itemsize >= SHORTEST_BYTES
            and math.prod(stage.sizes) * itemsize >= much
            and all(step * itemsize % LINE_BYTES == 0 for step in steps)
        )

    return list(filter(suits, blocking.stages))


def is_possible(module: KernelModule, target: Buffer, start: Value) -> Value:
    """In this call: whether it starts on a cache line, and is not written over an operand."""
    emit = module.emit

    def address(buffer: Buffer) -> Value:
        integer = emit.convert("llvm.ptrtoint", module.pointers[buffer], "i64")
        return emit.convert("arith.index_cast", integer, "index")

    first = bodies.affine(emit, address(target), [(start, target.dtype.itemsize)])
    within = emit.op("arith.remui", first, emit.constant(LINE_BYTES))
    result = emit.value(f"arith.cmpi eq, {within}, {emit.constant(0)} : index", "i1")
    for other in (buffer for buffer in module.kernel.operands if buffer is not target):
        apart = emit.value(f"arith.cmpi ne, {address(target)}, {address(other)} : index", "i1")
        result = emit.op("arith.andi", result, apart)
    return result


def emit_fence(emit: Emitter) -> None:
    """Such stores are in no order with others until this."""
    emit.line('llvm.call_intrinsic "llvm.x86.sse.sfence"() : () -> ()')


def insert(module: Any) -> None:
    """Mark the stores in the loop of each function that `streams`, if they fill whole lines."""
    for function in module.body:
        for write in (
            find(function, "vector.transfer_write") if "streams" in function.attributes else ()
        ):
            type = write.valueToStore.type
            bits = math.prod(type.shape) * type.element_type.width
            if write.operation.parent.name == "scf.for" and bits % (8 * LINE_BYTES) == 0:
                with ir.InsertionPoint(write):
                    operands = write.valueToStore, write.base, write.indices
                    vector.store(*operands, nontemporal=True, alignment=LINE_BYTES)
                write.erase()
