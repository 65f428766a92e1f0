"""Stages that sort: the indices of an axis, or its values alone."""

import math
from dataclasses import replace

import numpy as np

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.graph.spec import INT64, accumulator
from fusery.sizes import is_open, largest
from fusery_compiler.ir import formulas
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import LONG_SORT, VALUES, Access, Stage, load
from fusery_compiler.passes.constants import is_place
from fusery_compiler.planner import merging
from fusery_compiler.planner.internal import Sort
from fusery_compiler.planner.policy import Policy
from fusery_compiler.planner.program import Program
from fusery_compiler.planner.reductions import along

_FEW_ROWS = 4


def without_indices(node: Node, policy: Policy) -> Node:
    """An array that is read in its own order, as `np.sort` spells it, is sorted."""
    if not (isinstance(node.op, p.Gather) and policy.on(node.device).backend.traits.simd):
        return node
    x, *indices = node.operands
    for axis, order in enumerate(indices):
        if order.op == p.ArgSort(axis) and order.operands[0] is x and len(indices) == x.ndim:
            others = [is_place(index, i) for i, index in enumerate(indices) if i != axis]
            return Sort(axis)(x) if all(others) else node
    return node


def sort(program: Program, x: Formula, axis: int) -> Formula:
    """The back end gets adjacent elements of at least 32 bits."""
    if x.shape[axis] == 1:
        return x
    order = [*(i for i in range(len(x.shape)) if i != axis), axis]
    wide = accumulator(x.dtype) if x.body.spec.kind == "f" else np.dtype(np.int32)
    rows = formulas.transposed(x, order).cast(wide if x.dtype.itemsize < 4 else x.dtype)
    rows = _in_sorted_runs(program, program.stored(rows, row_major=True))
    result = along(program, "sort", VALUES, rows, len(order) - 1)
    return formulas.transposed(result, ops.inverse_permutation(order)).cast(x.dtype)


def _in_sorted_runs(program: Program, x: Formula) -> Formula:
    """Threads share a few long rows by sorting their parts, which leaves only the last merges."""
    *outer, length = x.shape
    rows = math.prod(outer)
    if is_open(x.size) or length < LONG_SORT or rows >= _FEW_ROWS or program.policy.plain:
        return x
    source = Access(x.reads[0].buffer, x.reads[0].offset, (length, 1))
    target = Access(program.buffer(x.size, x.dtype, x), 0, (length, 1))
    stage = Stage("sort", (rows, length), load(source), target, serial=1, fn=VALUES)
    run = 1 << length.bit_length() - 3
    program.add(replace(stage.split(1, run), serial=1))
    if (rest := length % run) > 1:
        program.add(stage.narrowed(1, length - rest, rest))
    elif rest:
        program.add(replace(stage.narrowed(1, length - 1, 1), kind="map", serial=0, fn=""))
    return Formula.stored(target.buffer, x.shape)


def argsort(program: Program, x: Formula, axis: int) -> Formula:
    if x.shape[axis] == 1:
        return replace(x, body=ops.constant(0, INT64))
    keys, run = replace(x, body=_key(x.body)), program.policy.backend.traits.longest_sort
    if run and largest(x.shape[axis]) > run:
        return merging.argsort(program, keys, axis, run)
    return along(program, "sort", "", program.stored(keys) if program.policy.simd else keys, axis)


def _key(x: Node) -> Node:
    """An int64 that sorts as x does, with NaNs last and the two zeros equal."""
    if x.spec.kind != "f":
        key = ops.cast(x, INT64)
        return key ^ np.iinfo(INT64).min if x.dtype == np.uint64 else key
    x = ops.widen(x)
    bits = np.dtype(f"i{x.dtype.itemsize}")
    magnitude = ops.cast(p.Bitcast(bits)(ops.unary("abs", x)), INT64)
    key = ops.select(ops.compare("lt", x, 0), -magnitude, magnitude)
    return ops.select(ops.compare("ne", x, x), np.iinfo(bits).max, key)
