"""Read vectors whose lanes are not next to each other, which upstream does a lane at a time."""

import math
from typing import Any

from mlir import ir
from mlir.dialects import arith, memref, vector

from fusery_compiler.backends.cpu.nests import NEAR
from fusery_compiler.backends.cpu.rewrites import find, moved


def lower_reads(module: Any) -> None:
    for read in find(module, "vector.transfer_read"):
        window, type = read.base.owner, read.result.type
        if not _is_window(window) or not _is_one_line(read):
            continue
        strides = list(window.static_strides)
        if (stride := strides[read.permutation_map.value.results[-1].position]) in (0, 1):
            continue
        with ir.InsertionPoint(read):
            load = _shuffled if abs(stride) <= NEAR else _lane_by_lane
            value = load(window.source, _first_address(read), stride, _flat(type))
            read.result.replace_all_uses_with(vector.shape_cast(type, value))
        read.erase()


def flatten_pairs(module: Any) -> None:
    """Move adjacent pairs, such as complex numbers, as one vector and not as one for each."""
    for read in find(module, "vector.transfer_read"):
        if _moves_adjacent_pairs(read, type := read.result.type):
            with ir.InsertionPoint(read):
                pairs = vector.load(_flat(type), read.base.owner.source, [_first_address(read)])
                read.result.replace_all_uses_with(vector.shape_cast(type, pairs))
            read.erase()
    for write in find(module, "vector.transfer_write"):
        if _moves_adjacent_pairs(write, type := write.valueToStore.type):
            with ir.InsertionPoint(write):
                pairs = vector.shape_cast(_flat(type), write.valueToStore)
                vector.store(pairs, write.base.owner.source, [_first_address(write)])
            write.erase()


def _moves_adjacent_pairs(transfer: Any, type: Any) -> bool:
    window = transfer.base.owner
    if type.shape[1:] != [2] or not _is_window(window) or not _is_whole(transfer):
        return False
    return list(window.static_strides) == [
        2,
        1,
    ] and transfer.permutation_map.value == ir.AffineMap.get_identity(2)


def _flat(type: Any) -> Any:
    return ir.VectorType.get([math.prod(type.shape)], type.element_type)


def _first_address(transfer: Any) -> Any:
    window = transfer.base.owner
    first = window.offsets[0]
    for index, stride in zip(transfer.indices, window.static_strides):
        first = arith.addi(first, arith.muli(index, arith.constant(index.type, stride)))
    return first


def _is_whole(transfer: Any) -> bool:
    return not transfer.mask and all(each.value for each in transfer.in_bounds)


def _is_window(op: Any) -> bool:
    """Whether it views a flat buffer at fixed strides, as a payload's operands do."""
    is_view = isinstance(op, memref.ReinterpretCastOp) and op.source.type.rank == 1
    return is_view and len(op.offsets) == 1 and not op.strides and op.source.type.is_dynamic_dim(0)


def _is_one_line(read: Any) -> bool:
    shape, axes = read.result.type.shape, read.permutation_map.value.results
    whole = _is_whole(read)
    return (
        whole and set(shape[:-1]) <= {1} and bool(shape) and isinstance(axes[-1], ir.AffineDimExpr)
    )


def _lane_by_lane(memory: Any, first: Any, stride: int, type: Any) -> Any:
    lanes = [memref.load(memory, [moved(first, i * stride)]) for i in range(type.shape[0])]
    return vector.from_elements(type, lanes)


def _shuffled(memory: Any, first: Any, stride: int, type: Any) -> Any:
    """Whole vectors from the lowest lane's address to the highest, and never beyond."""
    lanes = type.shape[0]
    wanted = [i * stride for i in range(lanes)]
    result = None
    for start in range(min(wanted), max(wanted) + 1, lanes):
        start = min(start, max(wanted) + 1 - lanes)
        piece = vector.load(type, memory, [moved(first, start)])
        mask = [lanes + at - start if 0 <= at - start < lanes else i for i, at in enumerate(wanted)]
        result = vector.shuffle(piece if result is None else result, piece, mask)
    return result
