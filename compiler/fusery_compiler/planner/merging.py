"""A sort of any length for a back end that sorts only short runs: passes that merge them in pairs.

Each pass is a map, in which an element of the result searches for the one that belongs there. So
all its elements are independent. A key and its index travel side by side.
"""

import math
from functools import partial

from fusery.graph import Node, ops
from fusery.graph.spec import INT32, INT64
from fusery.sizes import largest
from fusery_compiler.ir import formulas
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import IOTA, Access, Buffer, Stage, load
from fusery_compiler.planner.program import Program

_least, _most = partial(ops.binary, "min"), partial(ops.binary, "max")


def argsort(program: Program, keys: Formula, axis: int, run: int) -> Formula:
    """`keys` are int64, and the `run` that the back end sorts is a power of two."""
    order = [*(i for i in range(len(keys.shape)) if i != axis), axis]
    keys = formulas.transposed(keys, order)
    *outer, length = keys.shape
    rows = math.prod(outer)
    pairs = _sorted_runs(program, keys.reshaped((rows, length)), run)
    while 2 * run < largest(length):
        merged = Access(program.buffer(rows * length * 2, INT64, keys), 0, (2 * length, 2, 1))
        source = Access(pairs, 0, (2 * length, 0, 1))
        program.add(Stage("map", (rows, length, 2), _merged(source, length, run), merged))
        pairs, run = merged.buffer, 2 * run
    result = Access(program.buffer(rows * length, INT64, keys), 0, (length, 1))
    indices = Access(pairs, 1, (2 * length, 0))
    program.add(Stage("map", (rows, length), _merged(indices, length, run), result))
    back = ops.inverse_permutation(order)
    return formulas.transposed(Formula.stored(result.buffer, keys.shape), back)


def _sorted_runs(program: Program, keys: Formula, run: int) -> Buffer:
    """The last run is filled up with the highest key, which a stable sort leaves at its end."""
    rows, length = keys.shape
    count = (length + run - 1) // run
    pitch = count * run
    padded, order = (program.buffer(rows * pitch, INT64, keys) for _ in range(2))
    if pitch != length:
        highest = ops.constant(2**63 - 1, INT64)
        program.add(
            Stage("map", (rows, pitch - length), highest, Access(padded, length, (pitch, 1)))
        )
    place = Formula(keys.shape, keys.shape, load(Access(padded, 0, (pitch, 1))))
    program.write(keys, place.coalesced())
    runs = [Access(buffer, 0, (run, 1)) for buffer in (padded, order)]
    program.add(Stage("sort", (rows * count, run), load(runs[0]), runs[1], serial=1))
    position, is_index = (load(Access(IOTA, 0, strides)) for strides in ((0, 1, 0), (0, 0, 1)))
    # The mask keeps it in range for any operands, such as those that the tuner makes up.
    index = (load(Access(order, 0, (pitch, 1, 0))) & run - 1) + (position & -run)
    key = load(Access(padded, 0, (pitch, 0, 0)), index)
    pairs = Access(program.buffer(rows * length * 2, INT64, keys), 0, (2 * length, 2, 1))
    body = ops.select(ops.compare("eq", is_index, 1), index, key)
    program.add(Stage("map", (rows, length, 2), body, pairs))
    return pairs.buffer


def _merged(source: Access, length: int, run: int) -> Node:
    """What `source` has for the pair that belongs at each position, which is the second axis."""
    zeros, dtype = (0,) * len(source.strides), INT32 if largest(length) < 2**29 else INT64
    position = ops.cast(load(Access(IOTA, 0, (0, 1, *zeros[2:]))), dtype)
    end = ops.cast(load(Access(IOTA, length, zeros)), dtype)
    keys = Access(source.buffer, 0, (source.strides[0], *zeros[1:]))

    def at(access: Access, place: Node) -> Node:
        return load(access, _least(_most(place, 0), end - 1) * 2)

    def in_order(left: Node, right: Node) -> Node:
        return ops.compare("le", at(keys, left), at(keys, right))

    first = position & -2 * run
    middle = _least(first + run, end)
    last = _least(middle + run, end)
    # A binary search for how far the left run has got when the merge reaches this position. The
    # right one has then given all the others.
    left, limit = _most(first, position - (last - middle)), _least(position, middle)
    both = middle + position
    for bit in reversed(range(run.bit_length())):
        further = left + 2**bit
        has_gone = ops.compare("le", further, limit) & in_order(further - 1, both - further)
        left = ops.select(has_gone, further, left)
    right = both - left
    goes_first = ops.compare("lt", left, middle) & in_order(left, right)
    return at(source, ops.select(goes_first | ops.compare("ge", right, last), left, right))
