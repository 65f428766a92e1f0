"""Stages for matrix products, with their operands copied or packed as the back end asks."""

import math
from dataclasses import replace

from fusery.graph import Graph, Node, ops, origin
from fusery.graph.primitives import Binary, MatMul, Reshape, Transpose
from fusery.graph.spec import accumulator
from fusery_compiler.ir import formulas
from fusery_compiler.ir.estimates import (
    is_backward,
    typical,
    volume,
)
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import (
    IOTA,
    Access,
    Buffer,
    Stage,
    extent,
    load,
    runs,
    strides_in_order,
    structure_of,
)
from fusery_compiler.ir.layout import Layout
from fusery_compiler.ir.narrow import term
from fusery_compiler.ir.product import Arrangement, Product, into_panels
from fusery_compiler.planner import reductions
from fusery_compiler.planner.internal import ChainedProduct
from fusery_compiler.planner.program import Program

LARGE_SIDE = 128
STRIP = 64  # columns, whose sums stay in registers
STRIPPED_BYTES = 2**20  # of a matrix that is worth laying out so in each call
SHARED_BYTES = 384 * 1024  # of a matrix, at a time, for several products in one kernel
FEWEST_SHARED_ROWS = 16  # or their partial sums would be a large array too
_VIEWS = Reshape | Transpose


def product_of(program: Program, a: Formula, b: Formula, read_transposed: bool = False) -> Product:
    *batch, m, k = a.shape
    n = b.shape[-1]
    a = formulas.broadcast(a.reshaped((*batch, m, 1, k)), (*batch, m, n, k))
    b = formulas.transposed(b, (*range(len(batch)), len(batch) + 1, len(batch)))
    b = formulas.broadcast(b.reshaped((*batch, 1, n, k)), (*batch, m, n, k))
    a, b = formulas.aligned([a.by_dimension()[0], b.by_dimension()[0]])
    batches, rows, columns, depth = a.axes_within((math.prod(batch), m, n, k))
    product = Product(a, b, batches, rows, columns, depth, program.is_steady, read_transposed)
    return _with_batches_as_rows(product)


def shares_matrix(graph: Graph, product: Node) -> bool:
    """Whether it is one of several products of vectors with one large matrix."""

    def products_of(x: Node) -> set[Node]:
        found = {user for user in graph.users[x] if _has_vector(user)}
        return found.union(*(products_of(y) for y in graph.users[x] if isinstance(y.op, _VIEWS)))

    if not _has_vector(product):
        return False
    matrix = max(product.operands, key=lambda x: typical(x.spec.size))
    while isinstance(matrix.op, _VIEWS):
        matrix = matrix.operands[0]
    return typical(matrix.spec.nbytes) > 8 * SHARED_BYTES and len(products_of(matrix)) > 1


def _has_vector(node: Node) -> bool:
    return isinstance(node.op, MatMul) and 1 in node.shape[-2:]


def matmul(
    program: Program, read_transposed: bool, a: Formula, b: Formula, shares: bool = False
) -> Formula:
    """`shares` is as `shares_matrix` says."""
    shape, dtype, wide = (*a.shape[:-1], b.shape[-1]), a.dtype, accumulator(a.dtype)
    product = product_of(program, a, b, read_transposed)
    has_tiles = product.rows and product.columns and product.depth
    if not (has_tiles or _is_one_row(program, product, shares)):
        return _as_reduction(program, product, len(shape), shares).reshaped(shape).cast(dtype)

    how = Arrangement(product)
    if not program.policy.plain:
        with origin(program.source.origin if program.source else ""):  # for its decisions
            how = program.policy.backend.arrange(product)
    product, layout = how.product, None
    a = view(program, product, product.a, how.copy_a)
    accesses = [*a.reads, *product.b.reads]  # a band of b is a range along one axis
    packs = how.packing == "within" and len(runs(product.sizes, accesses, product.depth)) == 1
    if how.packing and not packs:
        layout = Layout(how.panel, extent(product.sizes, product.depth), product.b.dtype)
        b = _packed(program, product, layout)
    else:
        b = view(program, product, product.b, how.copy_b)
    kept = sorted(product.batch + product.rows + product.columns)
    order = kept if program.policy.plain else product.batch + product.rows + product.columns
    buffer = program.buffer(extent(product.sizes, kept), wide, a, b)
    target = Access(buffer, 0, strides_in_order(product.sizes, order))
    body = ops.cast(a.body, wide) * ops.cast(b.body, wide)
    stage = Stage("matmul", product.sizes, body, target, len(product.depth), "add")
    if program.source and isinstance(program.source.op, ChainedProduct):
        chains = program.policy.backend.traits.chains_products and not program.policy.is_scripted
        stage = replace(stage, pieces=volume([program.source.op.pieces]) if chains else 0)
    reductions.add_reduction(program, replace(stage, panel=how.panel, packs=packs, layout=layout))
    result = Formula(shape, tuple(product.sizes[i] for i in kept), load(target.along(kept)))
    return result.coalesced().cast(dtype)


def _as_reduction(program: Program, product: Product, depth_axis: int, shares: bool) -> Formula:
    """Nothing is read twice, so there is nothing to tile for."""
    wide, a, b = accumulator(product.a.dtype), product.a, product.b
    a, b = (view(program, product, x) if _repeated(product, x) else x for x in (a, b))
    if program.steady and program.policy.simd:
        a, b = (_in_strips(program, product, x) for x in (a, b))
    terms = formulas.applied(Binary("mul"), a.cast(wide), b.cast(wide))
    if not (shares and program.policy.simd):
        return reductions.reduce(program, "add", terms, (depth_axis,))
    # So few rows at a time that they are still in the cache for the other product.
    row_bytes = product.span(product.rows + product.columns) * wide.itemsize
    rows = min(max(SHARED_BYTES // row_bytes, FEWEST_SHARED_ROWS), reductions.COLUMN_CHUNK)
    stages = program.blocks[-1].stages
    first = len(stages)
    total = reductions.reduce(program, "add", terms, (depth_axis,), rows)
    for stage in stages[first:]:
        if stage.target.buffer is not total.reads[0].buffer:
            program.finished[stage.target.buffer] = "its parts are summed in a pass that is shared"
    return total


def _is_one_row(program: Program, product: Product, shares: bool) -> bool:
    """Whether it is a vector and a large matrix in memory, which the back end has a product for."""
    matrix, side = (product.a, product.rows) if product.rows else (product.b, product.columns)
    is_large = min(product.span(side), product.span(product.depth)) >= LARGE_SIDE
    is_stored = (matrix.before_widening or matrix).access is not None
    policy = program.policy
    if policy.simd and not (shares or program.steady):
        return policy.backend.takes_vector(product)
    return policy.backend.traits.one_row_products and is_large and is_stored


def narrow(program: Program, bits: int, *operands: Formula) -> Formula:
    """The stage of a `NarrowProduct`."""
    *shape, blocks, words, group = operands[0].shape
    a, b, *scales = formulas.aligned([x.by_dimension()[0] for x in operands])
    rows, columns, depth = a.axes_within((math.prod(shape[:-1]), shape[-1], blocks * words * group))
    product = Product(a, b, [], rows, columns, depth, program.is_fixed, False)
    in_word = a.axes_within((a.size // group, group))[1]  # several, if a is cut up more finely
    together = len(in_word) == 1 and a.access and a.access.strides[-1] == 1  # a word's are one load
    apart = group > 1 and not together
    parts = [view(program, product, a, apart), *(view(program, product, x) for x in (b, *scales))]
    code = load(Access(IOTA, 0, strides_in_order(a.axes, in_word)))
    body, kept = term(bits, words * group, code, *(x.body for x in parts)), rows + columns
    buffer = Buffer(math.prod(shape), body.dtype)
    target = Access(buffer, 0, strides_in_order(a.axes, kept))
    program.add(
        Stage("matmul", a.axes, body, target, len(depth), "add", panel=shape[-1], bits=bits)
    )
    return Formula.stored(buffer, tuple(shape))


def _with_batches_as_rows(product: Product) -> Product:
    """A batch axis along which b is broadcast is only more rows."""
    varying = product.distinct(product.b)
    shared = [axis for axis in product.batch if axis not in varying]
    batch = [axis for axis in product.batch if axis in varying]
    return replace(product, batch=batch, rows=shared + product.rows)


def _in_strips(program: Program, product: Product, x: Formula) -> Formula:
    """A matrix that a loop multiplies vectors by stays in the cache, so its order matters. In
    strips of columns it is one stream, and no sum runs across the lanes."""
    kept = product.rows or product.columns
    if not (kept and product.depth and x.access) or _repeated(product, x) or x.is_open:
        return x
    axis, is_small = kept[-1], x.size * x.dtype.itemsize <= STRIPPED_BYTES
    if x.axes[axis] < STRIP // 4 or not (program.is_steady(x) if is_small else program.is_fixed(x)):
        return x
    width = next((n for n in (STRIP, STRIP // 2) if x.axes[axis] % n == 0), x.axes[axis])
    if width < x.axes[axis]:
        x = x.refined((*x.axes[:axis], x.axes[axis] // width, width, *x.axes[axis + 1 :]))
        axis += 1
    order = [*(i for i in range(len(x.axes)) if i != axis), axis]
    buffer = program.buffer(x.size, x.dtype, x)
    place = replace(x, body=load(Access(buffer, 0, strides_in_order(x.axes, order))))
    program.write(x, place)
    return place.coalesced()


def _repeated(product: Product, x: Formula) -> bool:
    return len(product.distinct(x)) < len(x.axes)


def view(program: Program, product: Product, x: Formula, copy: bool = False) -> Formula:
    """An operand as a view of a buffer, over the product's axes."""
    if x.access and not copy and not any(map(is_backward, x.access.strides)):
        return x
    used = product.distinct(x)
    sizes = tuple(product.sizes[axis] for axis in used)
    once = x.reindexed(sizes, sizes, lambda access: access.along(used))
    order = list(range(len(used)))
    if not (program.policy.plain or copy):
        order = once.storage_order(order)
    buffer = program.buffer(once.size, x.dtype, x)
    strides = strides_in_order(sizes, order)
    program.add(Stage("map", sizes, once.body, Access(buffer, 0, strides)))
    spread = dict(zip(used, strides))
    access = Access(buffer, 0, tuple(spread.get(axis, 0) for axis in range(len(x.axes))))
    return replace(x, body=load(access))


def _packed(program: Program, product: Product, layout: Layout) -> Formula:
    """b with each matrix of its batch in that layout."""
    b, sizes, column = product.b, product.sizes, product.columns[-1]
    outer = [axis for axis in product.distinct(b) if axis not in (column, *product.depth)]
    matrix = layout.size(sizes[column])
    buffer = program.buffer(extent(sizes, outer) * matrix, layout.dtype, b)
    steps = zip(strides_in_order(sizes, outer), strides_in_order(sizes, product.depth))
    strides = [matrix * across + layout.width * down for across, down in steps]
    strides[column] = 1
    used = [[axis] for axis in (column, *outer, *product.depth)]
    copy = Stage("map", sizes, b.body, Access(buffer, 0, tuple(strides))).regrouped(used, [])
    # The steps of a loop often multiply by the same b, which is then packed once.
    contents = (structure_of(copy.body), copy.sizes, layout)
    if contents not in program.packed:
        program.packed[contents] = buffer
        for stage in into_panels(copy, layout):
            program.add(stage)
    strides[column] = layout.depth
    return replace(b, body=load(Access(program.packed[contents], 0, tuple(strides))))
