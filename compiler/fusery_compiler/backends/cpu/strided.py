"""Read vectors whose lanes are not next to each other, which upstream does a lane at a time."""

from typing import Any

from mlir import ir
from mlir.dialects import arith, memref, vector

from fusery_compiler.backends.cpu.rewrites import find, moved

NEAR = 4  # up to this stride, it pays to load what lies between the lanes too


def lower_reads(module: Any) -> None:
    for read in find(module, "vector.transfer_read"):
        window, type = read.base.owner, read.result.type
        if not _is_window(window) or not _is_one_line(read):
            continue
        strides = list(window.static_strides)
        if (stride := strides[read.permutation_map.value.results[-1].position]) in (0, 1):
            continue
        with ir.InsertionPoint(read):
            first = window.offsets[0]
            for index, each in zip(read.indices, strides):
                first = arith.addi(first, arith.muli(index, arith.constant(index.type, each)))
            flat = ir.VectorType.get(type.shape[-1:], type.element_type)
            load = _shuffled if abs(stride) <= NEAR else _lane_by_lane
            value = load(window.source, first, stride, flat)
            read.result.replace_all_uses_with(vector.shape_cast(type, value))
        read.erase()


def _is_window(op: Any) -> bool:
    """Whether it views a flat buffer at fixed strides, as a payload's operands do."""
    is_view = isinstance(op, memref.ReinterpretCastOp) and op.source.type.rank == 1
    return is_view and len(op.offsets) == 1 and not op.strides and op.source.type.is_dynamic_dim(0)


def _is_one_line(read: Any) -> bool:
    shape, axes = read.result.type.shape, read.permutation_map.value.results
    whole = not read.mask and all(each.value for each in read.in_bounds)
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
