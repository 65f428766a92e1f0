"""Rewrites of a bufferized entry point, which may neither allocate nor call anything."""

import math

from mlir import ir

from fusery.graph.spec import as_dtype
from fusery_compiler.backends.cpu.plain.splicing import replace_op, splice
from fusery_compiler.backends.cpu.tasks import POINTER, advanced, memref_at
from fusery_compiler.ir.context import operations
from fusery_compiler.ir.emitter import Emitter, names, typed
from fusery_compiler.ir.kernel import Buffer, row_major
from fusery_compiler.ir.memory import aligned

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


def share_out(entry: ir.Operation) -> int:
    """If one `scf.forall` does all the work, make each iteration a task. Gives their number."""
    block = entry.regions[0].blocks[0]
    working = [op.operation for op in block if not op.operation.name.startswith(_HARMLESS)]
    if [op.name for op in working] != ["scf.forall"] or len(working[0].operands):
        return 1
    [forall] = working
    bounds = "staticLowerBound", "staticUpperBound", "staticStep"
    ranges = [range(*each) for each in zip(*(forall.attributes[name] for name in bounds))]
    counts = [len(each) for each in ranges]

    emit = Emitter()
    begin, end = emit.fresh("index"), emit.fresh("index")
    with emit.loop(begin, end) as task:
        for each, stride in zip(ranges, row_major(counts)):
            position = f"(t floordiv {stride} mod {len(each)}) * {each.step} + {each.start}"
            emit.value(f"affine.apply affine_map<(t) -> ({position})>({task})", "index")
    loop = splice(emit, dict(zip((begin, end), list(block.arguments)[-2:])), forall)[-1]
    *indices, terminator = loop.regions[0].blocks[0]
    body = forall.regions[0].blocks[0]
    for argument, index in zip(body.arguments, indices):
        argument.replace_all_uses_with(index.result)
    for op in list(body)[:-1]:
        op.move_before(terminator)
    forall.erase()
    return math.prod(counts)


def use_scratch(entry: ir.Operation, used: int) -> int:
    """Give each allocation a place in the scratch after its first `used` bytes. Gives its size."""
    scratch = entry.regions[0].blocks[0].arguments[1]
    ops = list(operations(entry))
    memrefs = [r.type for op in ops for r in op.results if isinstance(r.type, ir.MemRefType)]
    shapes = [type.shape for type in memrefs if type.has_static_shape]
    longest = max(size for shape in shapes for size in (*shape, 1))
    largest = max(map(math.prod, shapes))
    for op in [
        op for op in ops if op.name.startswith(("memref.alloc", "memref.dealloc", "memref.copy"))
    ]:
        if op.name == "memref.copy":
            _copy_by_loops(op)
        elif op.name in ("memref.alloc", "memref.alloca"):
            type = op.result.type
            # A size known only at run time is that of a tile, which is no larger than the whole.
            dynamic = iter(op.operands)
            sizes = [_most(next(dynamic), longest) if n < 0 else n for n in type.shape]
            count = math.prod(sizes) if type.has_static_shape else min(math.prod(sizes), largest)
            nbytes = aligned(count * _bytes(type.element_type))
            _place(op, scratch, used, nbytes)
            used += nbytes
        elif op.name == "memref.dealloc":
            op.erase()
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
    emit, type = Emitter(), alloc.result.type
    base, sizes = emit.fresh(POINTER), [emit.fresh("index") for _ in alloc.operands]
    raw = memref_at(emit, advanced(emit, base, offset), Buffer(nbytes, as_dtype("int8")))
    plain = str(ir.MemRefType.get(type.shape, type.element_type))
    text = f"memref.view {raw}[{emit.constant(0)}][{names(sizes)}] : {raw.type} to {plain}"
    view = emit.value(text, plain)
    if plain != str(type):  # a memory space, which means nothing on a CPU
        emit.convert("memref.memory_space_cast", view, str(type))
    replace_op(alloc, emit, dict(zip([base, *sizes], [scratch, *alloc.operands])))


def _copy_by_loops(copy: ir.Operation) -> None:
    """A strided `memref.copy` would become a call of MLIR's runtime library."""
    emit = Emitter()
    source, target = (emit.fresh(str(operand.type)) for operand in copy.operands)
    emit.line(f"linalg.copy ins({typed([source])}) outs({typed([target])})")
    replace_op(copy, emit, dict(zip((source, target), copy.operands)))
