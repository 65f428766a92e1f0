"""Stages for attention.

Its scores are a formula like any other, in which a `Dot` stands for a whole dot product. So scales,
masks and regrouped heads need no cases here: they are written into it, and it into one stage.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from fusery.graph import Graph, Node, Primitive, Spec, ops, topological
from fusery.graph import primitives as p
from fusery.graph.spec import DType, accumulator
from fusery.sizes import largest
from fusery_compiler.ir import attention, formulas
from fusery_compiler.ir.estimates import typical, volume
from fusery_compiler.ir.formulas import Formula, NotStridedError
from fusery_compiler.ir.kernel import (
    IOTA,
    Access,
    Stage,
    extent,
    gathered,
    load,
    loads,
    readdress,
    strides_in_order,
)
from fusery_compiler.ir.product import Product
from fusery_compiler.ir.scales import can_move
from fusery_compiler.planner import key_parts, products, reductions
from fusery_compiler.planner.internal import Attention, Scores
from fusery_compiler.planner.program import Program
from fusery_compiler.planner.sharing import VIEWS

CHEAP = 6  # the cost of a mask or an operand that is better computed again than stored
MANY_QUERIES = 8
FAR_BYTES = 1024  # between a head's keys, at which hardware no longer prefetches the next


@dataclass(frozen=True)
class Dot(Primitive):
    """The sum of `depth` products. Its operands are the first factors, and the rest follow them."""

    depth: int
    strides: tuple[int, int]
    source: Node | None

    tag = "dot"

    def infer(self, query: Spec, key: Spec) -> Spec:
        return query


def sources(bodies: Iterable[Node]) -> set[Node | None]:
    """The `Scores` that are written into these."""
    return {node.op.source for node in topological(bodies) if isinstance(node.op, Dot)}


def paths(graph: Graph) -> list[list[Node]]:
    """For each `Scores`, the nodes from it to its `Attention`."""
    found = [[node] for node in graph.nodes if isinstance(node.op, Scores)]
    for path in found:
        while not isinstance(path[-1].op, Attention):
            path += graph.users[path[-1]]
    return found


def feeders(graph: Graph, paths: set[Node]) -> set[Node]:
    """The views and the elementwise work that only these nodes need."""
    found: set[Node] = set()
    for node in reversed(graph.nodes) if paths else ():
        only = all(user in paths or user in found for user in graph.users[node])
        if only and isinstance(node.op, (p.Elementwise, *VIEWS)):
            found.add(node)
    return found


def scores(program: Program, a: Formula, b: Formula) -> Formula:
    shape, wide = (*a.shape[:-1], b.shape[-1]), accumulator(a.dtype)
    if len(a.by_dimension()[1][-1]) > 1:  # as rotated in pairs; the keys need not be copied too
        a = program.stored(a, row_major=True)
    product = products.product_of(program, a, b)
    if len(product.depth) != 1:
        raise NotStridedError
    operands = [product.a, product.b]
    # A scale goes to the smaller operand, so that a cache is read as it is.
    small, large = sorted((0, 1), key=lambda side: product.size_of(operands[side]))
    if scaled := _without_scale(operands[large]):
        operands[large], factor = scaled
        operands[small] = replace(operands[small], body=operands[small].body * factor)
    accesses = [_in_memory(program, product, x) for x in operands]
    kept, (depth,) = range(len(product.sizes) - 1), product.depth
    dot = Dot(
        product.sizes[depth],
        (accesses[0].strides[depth], accesses[1].strides[depth]),
        program.source,
    )
    body = dot(*(ops.cast(load(access.along(kept)), wide) for access in accesses))
    return Formula(shape, product.sizes[:-1], body).coalesced().cast(a.dtype)


def _without_scale(x: Formula) -> tuple[Formula, Node] | None:
    """A view and the constant by which it is multiplied, if that shrinks it moderately."""
    if x.body.op != p.Binary("mul") or accumulator(x.dtype) != x.dtype:
        return None
    for rest, factor in (x.body.operands, x.body.operands[::-1]):
        shrinks = isinstance(factor.op, p.Constant) and can_move("mul", factor.op.evaluate())
        if shrinks and _narrowest(replace(x, body=rest)).access:
            return replace(x, body=rest), factor
    return None


def _narrowest(x: Formula) -> Formula:
    """x before any casts that keep its values, since the kernel widens what it loads."""
    match x.body:
        case Node(p.Cast(), [y]) if y.spec.kind == "f" and y.dtype.itemsize < x.dtype.itemsize:
            return _narrowest(replace(x, body=y))
    return x


def _in_memory(program: Program, product: Product, x: Formula) -> Access:
    return products.view(program, product, _narrowest(x)).reads[0]


def rounding(graph: Graph, node: Node) -> DType:
    """The type in which an `Attention` is needed."""
    user = node
    while len(graph.users[user]) == 1 and user not in graph.roots:
        (user,) = graph.users[user]
        if isinstance(user.op, p.Cast) and accumulator(user.dtype) == node.dtype:
            return user.dtype
        if not isinstance(user.op, p.Transpose | p.Reshape):
            break
    return node.dtype


def already_rounded(program: Program, x: Formula, dtype: DType) -> Formula | None:
    """The half floats that x was widened from, as `fused` gives them, if they have that type."""
    narrow = x.before_widening if program.policy.backend.traits.widening_loads else None
    return narrow if narrow and narrow.dtype == dtype else None


def fused(program: Program, needed: DType, scores: Formula, values: Formula) -> Formula | None:
    """One stage, unless the operands do not lie as it needs."""
    if not sources([scores.body]):
        return None
    try:
        product = products.product_of(program, scores, values)
    except NotStridedError:
        return None
    if len(product.depth) != 1 or len(product.columns) != 1 or gathered([scores.body]):
        return None
    (dot,) = (node for node in topological([product.a.body]) if isinstance(node.op, Dot))
    assert isinstance(dot.op, Dot)
    # Whichever operand of the first product varies along the softmax holds the keys.
    factors = sorted(zip(dot.operands, dot.op.strides), key=lambda x: _varies(x[0], -1))
    rows = product.batch + product.rows
    if (
        [_varies(x, -1) for x, _ in factors] != [False, True]
        or not all(dot.op.strides)
        or not all(_varies(product.a.body, axis) for axis in rows)
        or not _varies(product.b.body, product.columns[0])
    ):
        return None
    queries, keys = (_deepened(x, stride) for x, stride in factors)
    score = _replaced(product.a.body, dot, queries * keys)
    value = _deepened(ops.cast(load(_in_memory(program, product, product.b)), scores.dtype))
    order = replace(product.a, body=factors[0][0]).storage_order(rows) + product.columns
    traits, sizes = program.policy.backend.traits, (*product.sizes, dot.op.depth)
    dtype = needed if traits.widening_loads else scores.dtype
    buffer = program.buffer(extent(product.sizes, order), dtype, scores, values)
    target = Access(buffer, 0, strides_in_order(sizes, order))
    stage = Stage("attention", sizes, ops.cast(score * value, dtype), target, 2, "add")
    if traits.key_parts and (count := key_parts.count(stage)) != 1:
        result = key_parts.add_in_parts(program, stage, order, count).cast(dtype)
    else:
        program.add(_for_vectors(program, stage.coalesced()) if traits.simd else stage)
        result = Formula(sizes[:-2], sizes[:-2], load(target.along(range(len(sizes) - 2))))
    return result.reshaped((*scores.shape[:-1], values.shape[-1])).coalesced().cast(scores.dtype)


def _varies(body: Node, axis: int) -> bool:
    return any(access.strides[axis] for access in loads([body]))


def _deepened(body: Node, stride: int = 0) -> Node:
    return readdress(body, lambda access: replace(access, strides=(*access.strides, stride)))


def _replaced(body: Node, dot: Node, product: Node) -> Node:
    """The score, with the depth as one more axis."""
    new = {dot: product}
    for node in topological([body]):
        if node not in new:
            operands = [new[x] for x in node.operands]
            new[node] = node.with_operands(operands) if operands else _deepened(node)
    return new[body]


def _for_vectors(program: Program, stage: Stage) -> Stage:
    """With copies of the operands that many queries, running along the vectors, read badly."""
    parts = attention.Attention(stage)
    if parts.query_axis is None or largest(parts.query_count) < MANY_QUERIES:
        return stage
    copies = {x: _copied(program, stage, x, parts.query_axis) for x in _crossed_masks(parts)}
    for access, axis in (parts.keys, parts.depth_axis), (parts.values, parts.column_axis):
        if _is_worth_gathering(parts, access, axis):
            copies[access] = _copied(program, stage, access, parts.key_axis, axis)
    return stage.reindexed(stage.sizes, lambda access: copies.get(access, access))


def _is_worth_gathering(parts: attention.Attention, access: Access, axis: int) -> bool:
    """Whether a head's keys or values lie far apart, between those of other heads, and enough
    queries read them. Rows half a page apart also share the cache's sets."""
    stride = access.strides[parts.key_axis]
    pitch = typical(stride) * access.buffer.dtype.itemsize
    is_spread = pitch >= FAR_BYTES and stride != parts.stage.sizes[axis]
    enough = 384 if pitch % attention.CROWDED_PITCH else 48
    return is_spread and typical(parts.query_count) >= enough


def _crossed_masks(parts: attention.Attention) -> list[Access]:
    """Those that the heads share, and that do not lie along the queries."""
    stage = parts.stage
    count = volume(stage.sizes[:-1]) // stage.columns
    return [
        access
        for access in parts.masks
        if access.buffer is not IOTA and access.strides[parts.query_axis or 0] not in (0, 1)
        if access.footprint(stage.sizes) < count
    ]


def _copied(program: Program, stage: Stage, access: Access, *innermost: int) -> Access:
    used = [i for i, stride in enumerate(access.strides) if stride and i not in innermost]
    used += innermost
    sizes = tuple(stage.sizes[axis] for axis in used)
    if (contents := (access.along(used), sizes)) not in program.packed:
        copy = program.copied(Formula(sizes, sizes, load(contents[0])), row_major=True)
        program.packed[contents] = copy.reads[0].buffer
    return Access(program.packed[contents], 0, strides_in_order(stage.sizes, used))


def expanded(program: Program, scores: Formula, values: Formula) -> Formula:
    """As reductions, maps and a product."""

    def combined(fn: str, x: Formula, per_row: Formula) -> Formula:
        both = partial(formulas.applied, p.Binary(fn))
        return program.with_strided(both, x, formulas.broadcast(per_row, x.shape))

    scores, last = program.stored(scores, row_major=True), (len(scores.shape) - 1,)
    shifted = combined("sub", scores, reductions.reduce(program, "max", scores, last))
    terms = program.stored(formulas.applied(p.Unary("exp"), shifted), row_major=True)
    weights = combined("div", terms, reductions.reduce(program, "add", terms, last))
    return program.with_strided(partial(products.matmul, program, False), weights, values)
