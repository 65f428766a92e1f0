"""Small rewrites of scheduled code, where upstream MLIR and LLVM would make it slow."""

from typing import Any

from mlir import ir
from mlir.dialects import arith, vector


def find(module: Any, name: str) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        if op.name == name:
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def split_accumulators(module: Any) -> None:
    """Let loops carry vectors in pieces whose length is a power of two.

    LLVM keeps any other length as scalars between basic blocks, which makes a tile 24 columns
    wide twenty times slower.
    """
    for loop in find(module, "scf.for"):
        body = loop.regions[0].blocks[0]
        end = body.operations[len(body.operations) - 1]
        for index, result in enumerate(loop.results):
            whole = result.type
            if not isinstance(whole, ir.VectorType) or not whole.rank:
                continue
            *rows, length = whole.shape
            piece = length & -length
            if piece in (1, length):
                continue
            pieces = ir.VectorType.get([*rows, length // piece, piece], whole.element_type)
            for op, position in ((loop, 3 + index), (end, index)):
                with ir.InsertionPoint(op):
                    op.operands[position] = vector.shape_cast(pieces, op.operands[position])
            with ir.InsertionPoint.at_block_begin(body):
                _retype(body.arguments[1 + index], pieces)
            with ir.InsertionPoint.after(loop):
                restored = _retype(result, pieces)
            for use in list(restored.uses):
                if use.owner.name == "vector.transfer_write":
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
            at = [*outer, arith.addi(column, arith.constant(column.type, index * length))]
            value = vector.shape_cast(flat, piece)
            vector.transfer_write(
                None, value, write.base, at, write.permutation_map, write.in_bounds
            )
    write.erase()


def _minor_identity(write: Any) -> Any:
    return ir.AffineMap.get_minor_identity(write.base.type.rank, write.valueToStore.type.rank)


def _retype(value: Any, new: Any) -> Any:
    """Change a vector's shape, and give its users the old one."""
    old = value.type
    value.set_type(new)
    restored = vector.shape_cast(old, value)
    value.replace_all_uses_except(restored, restored.owner.operation)
    return restored
