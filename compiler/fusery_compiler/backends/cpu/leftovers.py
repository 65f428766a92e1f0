"""Finishes what a user's script leaves, and the built-in schedules never do.

That is packs and pads, parallel loops, long sums, and allocations, which a kernel may not make.
"""

import math
from functools import partial, reduce
from importlib import resources

from mlir import ir

from fusery.errors import ScheduleError
from fusery.graph.spec import as_dtype
from fusery_compiler.backends.cpu import sums
from fusery_compiler.backends.cpu.entry import KernelModule, Room, advanced, memref_at
from fusery_compiler.backends.cpu.rewrites import copy_by_loops, find
from fusery_compiler.backends.cpu.splicing import Patch, move_body
from fusery_compiler.ir.context import operations
from fusery_compiler.ir.emitter import names
from fusery_compiler.ir.kernel import Buffer, row_major
from fusery_compiler.ir.memory import aligned
from fusery_compiler.ir.pass_events import run_passes
from fusery_compiler.transform import apply, policy

# Ops that every task may repeat, because they only compute values and addresses.
_HARMLESS = (
    "affine.apply",
    "arith.",
    "builtin.",
    "func.return",
    "llvm.",
    "memref.alloc",
    "memref.cast",
    "memref.collapse_shape",
    "memref.dealloc",
    "memref.expand_shape",
    "memref.reinterpret_cast",
    "memref.subview",
    "ub.",
    "vector.broadcast",
    "vector.constant_mask",
    "vector.transfer_read",
)
_FINDING_SIZES = ("affine.m", "memref.dim", "memref.load")
_BOUNDS = "staticLowerBound", "staticUpperBound", "staticStep"
_OPEN_TASKS = 64  # that share a number of iterations which only a call knows


def on_tensors(module: ir.Module, written: KernelModule) -> None:
    for op in operations(module.operation) if written.room else ():
        if op.name in ("tensor.pad", "linalg.pack") and not op.results[0].type.has_static_shape:
            raise ScheduleError(
                f"{op.name} of an open size has no bound to make room for",
                hint="tile the open axis first, and pad or pack the tiles",
            )
    _apply("tensors", module)
    policy.check_vectors(module.operation)


def on_buffers(module: ir.Module, written: KernelModule) -> tuple[int, int]:
    """Gives the kernel's tasks, and the size of its scratch."""
    entry, symbols = module.body.operations[0].operation, ir.SymbolTable(module.operation)
    calls = {call.attributes["callee"].value: call for call in find(entry, "func.call")}
    for name in written.scripted:  # only the entry point knows the tasks and the scratch
        move_body(symbols[name], calls[name].operands, calls[name])
        calls[name].erase()
        symbols.erase(symbols[name])
    tasks = _share_out(entry, written.room is not None)
    run_passes("scf-forall-to-for, canonicalize, linalg-generalize-named-ops", module)
    sums.widen(entry, written.room is not None)
    sums.roll_up(entry)
    used = _use_scratch(entry, written.scratch_bytes, written.room)
    for copy in find(entry, "memref.copy"):
        copy_by_loops(copy)
    _apply("vectors", module)
    run_passes("canonicalize, cse", module)
    return tasks, used


def _apply(sequence: str, module: ir.Module) -> None:
    script = resources.files(__package__).joinpath("leftovers.mlir").read_text()
    apply(script, module, sequence=sequence, expensive_checks=False)


def _share_out(entry: ir.Operation, open_sizes: bool) -> int:
    """If one `scf.forall` does all the work, make each iteration a task. Gives their number."""
    block = entry.regions[0].blocks[0]
    harmless = _HARMLESS + _FINDING_SIZES * open_sizes
    working = [op.operation for op in block if not op.operation.name.startswith(harmless)]
    if [op.name for op in working] != ["scf.forall"]:
        return 1
    [forall] = working
    if len(forall.operands):
        return _share_open(forall, block) if open_sizes else 1
    ranges = [range(*each) for each in zip(*(forall.attributes[name] for name in _BOUNDS))]
    counts = [len(each) for each in ranges]

    emit = Patch()
    begin, end = map(emit.use, list(block.arguments)[-2:])
    with emit.loop(begin, end) as task:
        for each, stride in zip(ranges, row_major(counts)):
            position = f"(t floordiv {stride} mod {len(each)}) * {each.step} + {each.start}"
            emit.value(f"affine.apply affine_map<(t) -> ({position})>({task})", "index")
    _become(forall, emit, len(counts))
    return math.prod(counts)


def _share_open(forall: ir.Operation, block: ir.Block) -> int:
    """Give each task an equal run of the iterations."""
    emit = Patch()
    dynamic = map(emit.use, forall.operands)
    lows, highs, steps = (
        [next(dynamic) if n == -(2**63) else emit.constant(n) for n in forall.attributes[name]]
        for name in _BOUNDS
    )
    rounding = "affine.apply affine_map<()[low, high, step] -> ((high - low) ceildiv step)>()"
    counts = [emit.value(f"{rounding}[{names(each)}]", "index") for each in zip(lows, highs, steps)]
    total, tasks = reduce(partial(emit.op, "arith.muli"), counts), emit.constant(_OPEN_TASKS)
    begin, end = (
        emit.op("arith.divsi", emit.op("arith.muli", emit.use(task), total), tasks)
        for task in list(block.arguments)[-2:]
    )
    with emit.loop(begin, end) as rest:
        digits = []
        for count in reversed(counts):
            digits.append(emit.op("arith.remui", rest, count))
            rest = emit.op("arith.divui", rest, count)
        offsets = [emit.op("arith.muli", *each) for each in zip(reversed(digits), steps)]
        for low, offset in zip(lows, offsets):
            emit.op("arith.addi", low, offset)
    _become(forall, emit, len(counts))
    return _OPEN_TASKS


def _become(forall: ir.Operation, emit: Patch, rank: int) -> None:
    """Move its body into the patch's last op, a loop that ends by computing the indices."""
    *ops, terminator = emit.insert(forall).regions[0].blocks[0]
    move_body(forall, [index.result for index in ops[-rank:]], terminator)
    forall.erase()


def _use_scratch(entry: ir.Operation, used: int, room: Room | None) -> int:
    """Give each allocation a place in the scratch after its first `used` bytes. Gives its size."""
    scratch = entry.regions[0].blocks[0].arguments[1]
    types = [result.type for op in operations(entry) for result in op.results]
    shapes = [t.shape for t in types if isinstance(t, ir.MemRefType) and t.has_static_shape]
    longest = max((size for shape in shapes for size in shape), default=1)
    largest = max(map(math.prod, shapes), default=1)
    for op in find(entry, "memref.dealloc"):
        op.erase()
    for op in find(entry, "memref.alloc") + find(entry, "memref.alloca"):
        type, dynamic = op.result.type, iter(op.operands)
        # A size known only at run time is that of a tile, which is no larger than the whole.
        sizes = [_most(next(dynamic), 0 if room else longest) if n < 0 else n for n in type.shape]
        count = math.prod(sizes)
        if room and not count:  # or an open one
            count = max(room.buffer, room.open_axes * math.prod(filter(None, sizes)))
        elif not (room or type.has_static_shape):
            count = min(count, largest)
        nbytes = aligned(count * _bytes(type.element_type))
        _place(op, scratch, used, nbytes)
        used += nbytes
    return used


def _most(size: ir.Value, otherwise: int) -> int:
    if isinstance(size, ir.OpResult) and size.owner.name == "affine.min":
        terms = size.owner.attributes["map"].value.results
        return min((int(str(t)) for t in terms if str(t).isdecimal()), default=otherwise)
    return otherwise


def _bytes(element: ir.Type) -> int:
    if isinstance(element, ir.VectorType):
        return aligned(2 * math.prod(element.shape) * _bytes(element.element_type))
    return 8 if isinstance(element, ir.IndexType) else -(-int(element.width) // 8)


def _place(alloc: ir.Operation, scratch: ir.Value, offset: int, nbytes: int) -> None:
    emit, type = Patch(), alloc.result.type
    base, *sizes = map(emit.use, (scratch, *alloc.operands))
    raw = memref_at(emit, advanced(emit, base, offset), Buffer(nbytes, as_dtype("int8")))
    plain = str(ir.MemRefType.get(type.shape, type.element_type))
    text = f"memref.view {raw}[{emit.constant(0)}][{names(sizes)}] : {raw.type} to {plain}"
    view = emit.value(text, plain)
    if plain != str(type):  # a memory space, which means nothing on a CPU
        emit.convert("memref.memory_space_cast", view, str(type))
    emit.replace(alloc)
