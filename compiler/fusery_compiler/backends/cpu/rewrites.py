"""Small rewrites of scheduled code, where upstream MLIR and LLVM would make it slow."""

from typing import Any

from mlir import ir
from mlir.dialects import arith, llvm, ub, vector

from fusery_compiler.backends import linalg
from fusery_compiler.backends.cpu.splicing import Patch
from fusery_compiler.machines import Machine


def find(module: Any, name: str) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        if op.name == name:
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def moved(index: Any, by: int) -> Any:
    return arith.addi(index, arith.constant(index.type, by))


def copy_by_loops(copy: Any) -> None:
    """A `memref.copy` calls a library that we do not link, unless it is short and contiguous."""
    patch = Patch()
    linalg.copy(patch, *map(patch.use, copy.operands))
    patch.replace(copy)


def loop_over_strided_copies(module: Any) -> None:
    for copy in find(module, "memref.copy"):
        if any(x.type.get_strides_and_offset()[0] not in ([], [1]) for x in copy.operands):
            copy_by_loops(copy)


def mark_totals(module: Any) -> None:
    """The lanes of a row's running extreme are combined in the end, so any may hold its NaN."""
    for function in module.body:
        if "form" in function.attributes and function.attributes["form"].value == "row":
            for op in find(function, "arith.maximumf") + find(function, "arith.minimumf"):
                if any(use.owner.name == "scf.yield" for use in op.result.uses):
                    op.attributes["total"] = ir.UnitAttr.get()


def keep_loads_masked(module: Any) -> None:
    """Give each masked load a second use, so that it stays an instruction of its own.

    LLVM 22 folds one into an AVX-512 instruction with the same mask, and may then take it out
    again without the mask. That reads past the end of an array.
    """
    for load in find(module, "llvm.intr.masked.load"):
        with ir.InsertionPoint.after(load):
            llvm.call_intrinsic(None, "llvm.fake.use", [load.result], [], [])


def split_accumulators(module: Any, machine: Machine) -> None:
    """Let loops carry a vector whose length is no power of two in whole registers.

    LLVM would keep it as scalars between basic blocks, which makes a tile 24 columns wide twenty
    times slower. Smaller pieces would be joined and parted again in every step.
    """
    for loop in find(module, "scf.for"):
        body = loop.regions[0].blocks[0]
        end = body.operations[len(body.operations) - 1]
        for index, result in enumerate(loop.results):
            whole = result.type
            if not isinstance(whole, ir.VectorType) or not whole.rank:
                continue
            *rows, length = whole.shape
            if length.bit_count() == 1:
                continue
            bits = max(getattr(whole.element_type, "width", 64), 32)  # an index has no width
            piece = min(machine.vector_bytes * 8 // bits, 1 << length.bit_length())
            pieces = ir.VectorType.get([*rows, -(-length // piece), piece], whole.element_type)
            for op, position in ((loop, 3 + index), (end, index)):
                with ir.InsertionPoint(op):
                    op.operands[position] = _in_pieces(op.operands[position], pieces)
            with ir.InsertionPoint.at_block_begin(body):
                _retype(body.arguments[1 + index], pieces)
            with ir.InsertionPoint.after(loop):
                restored = _retype(result, pieces)
            for use in list(restored.uses):
                if use.owner.name == "vector.transfer_write" and length % piece == 0:
                    _write_in_pieces(use.owner.opview, result)


def _write_in_pieces(write: Any, pieces: Any) -> None:
    if write.mask or write.permutation_map.value != _minor_identity(write):
        return
    *rows, count, length = pieces.type.shape
    *outer, column = write.indices
    element = pieces.type.element_type
    one, flat = (ir.VectorType.get([*rows, *tail], element) for tail in ([1, length], [length]))
    with ir.InsertionPoint(write):
        for index in range(count):
            corner, steps = [0] * len(rows) + [index, 0], [1] * one.rank
            piece = vector.extract_strided_slice(one, pieces, corner, one.shape, steps)
            at = [*outer, moved(column, index * length)]
            value = vector.shape_cast(flat, piece)
            vector.transfer_write(
                None, value, write.base, at, write.permutation_map, write.in_bounds
            )
    write.erase()


def _minor_identity(write: Any) -> Any:
    return ir.AffineMap.get_minor_identity(write.base.type.rank, write.valueToStore.type.rank)


def _flattened(pieces: Any) -> Any:
    *rows, count, length = pieces.shape
    return ir.VectorType.get([*rows, count * length], pieces.element_type)


def _in_pieces(value: Any, pieces: Any) -> Any:
    padded = _flattened(pieces)
    if padded != value.type:
        corner, steps = [0] * padded.rank, [1] * padded.rank
        value = vector.insert_strided_slice(value, ub.poison(padded), corner, steps)
    return vector.shape_cast(pieces, value)


def _retype(value: Any, pieces: Any) -> Any:
    """Make a vector one in pieces, and give its users the whole one."""
    whole = value.type
    value.set_type(pieces)
    restored = joined = vector.shape_cast(_flattened(pieces), value)
    if joined.type != whole:
        corner, steps = [0] * whole.rank, [1] * whole.rank
        restored = vector.extract_strided_slice(whole, joined, corner, whole.shape, steps)
    value.replace_all_uses_except(restored, joined.owner.operation)
    return restored
