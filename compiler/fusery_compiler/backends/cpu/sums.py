"""Rewrites the sums and products that a user's script leaves too long."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from mlir import ir
from mlir.dialects import arith, memref

from fusery_compiler.backends import linalg
from fusery_compiler.backends.cpu.rewrites import find
from fusery_compiler.backends.cpu.splicing import Patch
from fusery_compiler.ir.emitter import Emitter, Value, names, types

_MOST_TERMS = 256  # that are added one after another in float32
_MOST_UNROLLED = 4096  # multiplications
_READING = ("vector.transfer_read", "memref.subview", "arith.", "affine.apply", "ub.")
_TILE = (4, 16)  # at most, along the last dimensions of the result


def widen(entry: ir.Operation, open_sizes: bool) -> None:
    """Add up in float64 what would be one long chain, since the planner has not split it."""
    for op in find(entry, "linalg.generic"):
        body = op.regions[0].blocks[0]
        total, add = body.arguments[-1], list(body)[-1].operands[-1].owner
        if str(total.type) != "f32" or not isinstance(add, arith.AddFOp):
            continue
        maps, sizes = _loops(op)
        dynamic_size = _MOST_TERMS + 1 if open_sizes else 1  # or it is that of a last tile
        summed = (size for loop, size in sizes.items() if loop not in maps[-1])
        terms = math.prod(size if size > 0 else dynamic_size for size in summed)
        users = [use.owner for value in (total, add.result) for use in value.uses]
        if terms <= _MOST_TERMS or users != [add, list(body)[-1]]:
            continue
        f64, out = ir.F64Type.get(), op.operands[-1]
        with ir.InsertionPoint(op):
            axes = [axis for axis, size in enumerate(out.type.shape) if size < 0]
            dynamic = [memref.dim(out, arith.constant(ir.IndexType.get(), i)) for i in axes]
            wide = memref.alloc(ir.MemRefType.get(out.type.shape, f64), dynamic, [])
        emit = Patch()
        linalg.copy(emit, linalg.copy(emit, emit.use(out), emit.use(wide)), emit.use(out))
        op.move_before(emit.insert(op))  # between the two copies, which also convert
        op.operands[len(op.operands) - 1] = wide
        term = 1 if add.lhs == total else 0
        add.operands[term] = arith.extf(f64, add.operands[term], ip=ir.InsertionPoint(add))
        total.set_type(f64)
        add.result.set_type(f64)


def roll_up(entry: ir.Operation) -> None:
    """Turn large `vector.contract`s back into loops. Unrolled, they would take LLVM minutes."""
    for op in [view.operation for view in find(entry, "vector.contract")]:
        if op.parent.name != "vector.mask":
            maps, sizes = _loops(op)
            if maps[-1] and math.prod(sizes.values()) > _MOST_UNROLLED:
                _roll(op, maps, sizes)


def _loops(op: ir.Operation) -> tuple[list[list[int]], dict[int, int]]:
    """The loops along each operand, and their sizes."""
    results = [attribute.value.results for attribute in op.attributes["indexing_maps"]]
    maps = [[getattr(result, "position", -1) for result in each] for each in results]
    shapes = [getattr(operand.type, "shape", ()) for operand in op.operands]
    return maps, {loop: size for pair in zip(maps, shapes) for loop, size in zip(*pair)}


def _roll(op: ir.Operation, maps: Sequence[list[int]], sizes: dict[int, int]) -> None:
    """Tiles of the operands come from memory into a small contraction."""
    emit = Patch()
    steps = dict.fromkeys(sizes, 1)
    for axis, most in zip(reversed(maps[-1]), reversed(_TILE)):
        steps[axis] = next(n for n in range(most, 0, -1) if sizes[axis] % n == 0)
    places = []  # of each operand: a memref, and the indices at which it starts
    for which, operand in enumerate(op.operands):
        rank = len(maps[which])
        if which < 2 and _is_still_in_memory(operand, op):
            memory, *corner = map(emit.use, operand.owner.operands[: rank + 1])
        else:
            memory, corner = _stored(emit, emit.use(operand), rank), [emit.constant(0)] * rank
        places.append((memory, corner))
    at: dict[int, Value] = {}

    def tile(which: int) -> Value:
        shape = "".join(f"{steps[axis]}x" for axis in maps[which])
        type = f"vector<{shape}{op.operands[which].type.element_type}>"
        memory, corner = places[which]
        indices = [emit.op("arith.addi", x, at[axis]) for x, axis in zip(corner, maps[which])]
        return _read(emit, memory, indices, type)

    *outer, innermost = maps[-1] + [axis for axis in sizes if axis not in maps[-1]]
    with ExitStack() as loops:
        at |= {axis: loops.enter_context(emit.loop(0, sizes[axis], steps[axis])) for axis in outer}
        at[innermost], start = emit.fresh("index"), tile(2)
        total, result = emit.fresh(start.type), emit.fresh(start.type)
        first, end, one = (emit.constant(n) for n in (0, sizes[innermost], 1))
        header = f"scf.for {at[innermost]} = {first} to {end} step {one}"
        with emit.region(f"{header} iter_args({total} = {start}) -> {start.type}", [result]):
            operands = [tile(0), tile(1), total]
            kept = ", ".join(f"{name} = {op.attributes[name]}" for name in op.attributes)
            text = f'"vector.contract"({names(operands)}) {{{kept}}} : ({types(operands)})'
            added = emit.value(f"{text} -> {total.type}", total.type)
            emit.line(f"scf.yield {added} : {added.type}")
        _write(emit, result, places[2][0], [at[axis] for axis in maps[2]])
    _read(emit, *places[2], str(op.result.type))
    emit.replace(op)


def _is_still_in_memory(vector: ir.Value, user: ir.Operation) -> bool:
    """Whether it is a plain read of memory that nothing writes before `user` runs."""
    if not isinstance(vector, ir.OpResult) or vector.owner.name != "vector.transfer_read":
        return False
    read, rank = vector.owner.operation, vector.type.rank
    ops = [view.operation for view in user.block]
    return (
        read in ops
        and all(op.name.startswith(_READING) for op in ops[ops.index(read) : ops.index(user)])
        and len(read.operands) == rank + 2  # no mask
        and read.attributes["permutation_map"].value == ir.AffineMap.get_identity(rank)
        and all(flag.value for flag in read.attributes["in_bounds"])
    )


def _stored(emit: Emitter, vector: Value, rank: int) -> Value:
    type = vector.type.replace("vector", "memref")
    memory = emit.value(f"memref.alloc() : {type}", type)
    _write(emit, vector, memory, [emit.constant(0)] * rank)
    return memory


def _in_bounds(at: Sequence[Value]) -> str:
    return f"{{in_bounds = [{', '.join('true' for _ in at)}]}}"


def _read(emit: Emitter, memory: Value, at: Sequence[Value], type: str) -> Value:
    element = type[:-1].rpartition("x")[2]
    padding = emit.value(f"ub.poison : {element}", element)
    text = f"vector.transfer_read {memory}[{names(at)}], {padding} {_in_bounds(at)}"
    return emit.value(f"{text} : {memory.type}, {type}", type)


def _write(emit: Emitter, vector: Value, memory: Value, at: Sequence[Value]) -> None:
    text = f"vector.transfer_write {vector}, {memory}[{names(at)}] {_in_bounds(at)}"
    emit.line(f"{text} : {vector.type}, {memory.type}")
