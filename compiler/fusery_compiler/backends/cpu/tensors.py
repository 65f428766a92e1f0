"""How a payload gets tensors from memory, and puts them back."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fusery.graph.primitives import identity
from fusery.graph.spec import BOOL, DType, Shape
from fusery.sizes import (
    is_open,
)
from fusery_compiler.backends import bodies, elementwise, linalg
from fusery_compiler.ir.emitter import Emitter, Value, names, shaped, static
from fusery_compiler.ir.kernel import Stage, row_major


def window_type(sizes: Shape, strides: Shape, element: str, moves: bool = False) -> str:
    """`moves` says that its start is known only at run time."""
    if moves or strides != row_major(sizes):
        element += f", strided<[{', '.join(map(static, strides))}]{', offset: ?' * moves}>"
    return shaped("memref", sizes, element)


def window(emit: Emitter, flat: Value, start: Value | None, sizes: Shape, strides: Shape) -> Value:
    """Some elements of a flat memref."""
    type = window_type(sizes, strides, linalg.element_of(flat), moves=start is not None)
    lengths, steps = _listed(emit, sizes), _listed(emit, strides)
    where = f"offset: [{start or 0}], sizes: [{lengths}], strides: [{steps}]"
    return emit.value(f"memref.reinterpret_cast {flat} to {where} : {flat.type} to {type}", type)


def _listed(emit: Emitter, sizes: Sequence[int]) -> str:
    return ", ".join(str(emit.constant(n) if is_open(n) else n) for n in sizes)


def of(emit: Emitter, memref: Value, writable: bool = False) -> Value:
    type = re.sub(r"memref<([^,>]+).*", r"tensor<\1>", memref.type)
    flags = "restrict writable" if writable else "restrict"
    return emit.value(f"bufferization.to_tensor {memref} {flags} : {memref.type} to {type}", type)


def store(emit: Emitter, tensor: Value, memref: Value) -> None:
    emit.line(
        f"bufferization.materialize_in_destination {tensor} in writable {memref}"
        f" : ({tensor.type}, {memref.type}) -> ()"
    )


def empty(emit: Emitter, sizes: Sequence[int], dtype: DType) -> Value:
    type = shaped("tensor", sizes, elementwise.storage_type(dtype))
    dynamic = names([emit.constant(size) for size in sizes if is_open(size)])
    return emit.value(f"tensor.empty({dynamic}) : {type}", type)


def load(emit: Emitter, flat: Value, address: Value) -> Value:
    return emit.value(f"memref.load {flat}[{address}] : {flat.type}", linalg.element_of(flat))


def extract(emit: Emitter, flat: Value, address: Value) -> Value:
    return emit.value(f"tensor.extract {flat}[{address}] : {flat.type}", linalg.element_of(flat))


def reshaped(emit: Emitter, tensor: Value, sizes: Sequence[int]) -> Value:
    element, rank = linalg.element_of(tensor), tensor.type.count("x")
    flat, type = (shaped("tensor", each, element) for each in ([math.prod(sizes)], sizes))
    if type == tensor.type:
        return tensor
    if rank > 1:
        text = f"tensor.collapse_shape {tensor} [{list(range(rank))}]"
        tensor = emit.value(f"{text} : {tensor.type} into {flat}", flat)
    if len(sizes) > 1:
        text = f"tensor.expand_shape {tensor} [{list(range(len(sizes)))}]"
        text += f" output_shape [{_listed(emit, sizes)}]"
        tensor = emit.value(f"{text} : {flat} into {type}", type)
    return tensor


def cleared(emit: Emitter, totals: Value, stage: Stage) -> Value:
    """`totals`, filled with what a reduction or a product starts from."""
    dtype = stage.target.buffer.dtype
    start = elementwise.literal(emit, identity(stage.fn, dtype), dtype)
    return linalg.fill(emit, elementwise.to_storage(emit, start, dtype), totals)


def combined(emit: Emitter, total: Value, term: Value, stage: Stage) -> Value:
    """One step of a reduction. A bool is combined as the byte that holds it."""
    dtype = np.dtype(np.uint8) if stage.body.dtype == BOOL else stage.body.dtype
    return bodies.combine(emit, stage.fn, total, term, dtype)
