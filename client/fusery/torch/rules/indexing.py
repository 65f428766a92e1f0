"""Reading and writing at indices."""

from collections.abc import Sequence

from fusery.errors import OutOfRangeError, UnsupportedError
from fusery.graph import Node, integers, ops, selections
from fusery.graph.axes import along, drop_axes, expand_axes, stack
from fusery.graph.primitives import Scan, StopGradient, identity
from fusery.graph.spec import BOOL, INT64
from fusery.torch.call import Call, Scalar, differentiated_as, pulled_back, rule, with_an_axis
from fusery.torch.rules.arithmetic import scaled

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_COMBINERS |= {"add": "add", "multiply": "mul"}


def from_the_start(index: Node) -> Node:
    """Only `x[index]` counts from the end. Elsewhere a negative index is an error."""
    if integers.range_of(index)[0] >= 0:
        return index
    return ops.ensure(index, ops.compare("ge", index, 0), OutOfRangeError, "an index is negative")


@rule("index_select")
def index_select(op: Call, x: Node, dim: int, index: Node) -> Node:
    return ops.take(with_an_axis(x), from_the_start(with_an_axis(index)), dim)


@rule("gather")
def gather(op: Call, x: Node, dim: int, index: Node, sparse_grad: bool) -> Node:
    return ops.take_along(with_an_axis(x), from_the_start(with_an_axis(index)), dim)


def _scattered(fn: str, x: Node, updates: Node, *indices: Node) -> Node:
    """Of several updates that are set in one place, each gets its gradient."""
    fn = ops.combiner(fn, x.dtype)
    result = ops.scatter(fn, x, updates, *indices)
    if fn != "set" or x.spec.kind != "f":
        return result
    cleared = ops.scatter("set", x, ops.constant(0, x.dtype), *indices)
    return differentiated_as(ops.scatter("add", cleared, updates, *indices), result)


def _reduced(name: str, x: Node, updates: Node, places: Sequence[Node], with_x: bool) -> Node:
    fn, start = _COMBINERS[name], x
    if not with_x:
        start = ops.scatter("set", x, ops.constant(identity(fn, x.dtype), x.dtype), *places)
    result = _scattered(fn, start, updates, *places)
    if fn in ("max", "min") and not with_x:  # in a tie PyTorch sets aside a share for x even so
        tied = ops.compare("eq", x, result) & ops.compare("ne", x, start)
        shared = _scattered(fn, ops.select(tied, StopGradient()(x), start), updates, *places)
        return differentiated_as(shared, result)
    if name != "mean":
        return result
    counts = ops.scatter("add", ops.full_like(x, with_x), ops.constant(1, x.dtype), *places)
    return ops.binary("div" if x.spec.kind in "fc" else "floordiv", result, _at_least_1(counts))


def _at_least_1(counts: Node) -> Node:
    return ops.select(ops.compare("eq", counts, 0), 1, counts)


@rule("scatter", "scatter_add", "scatter_reduce")
def scatter(
    op: Call,
    x: Node,
    dim: int,
    index: Node,
    source: Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if index.spec.size == 0:
        return x
    x, index, updates = with_an_axis(x), from_the_start(with_an_axis(index)), op.typed(source)
    if updates.ndim:
        updates = ops.sliced(updates, [slice(size) for size in index.shape])
    places, name = ops.indices_along(index, dim), "sum" if op.name == "scatter_add" else reduce
    if name is None:
        return _scattered("set", x, updates, *places)
    return _reduced(name, x, updates, places, include_self)


@rule("index_add", "index_copy", "index_reduce")
def update_slices(
    op: Call,
    x: Node,
    dim: int,
    index: Node,
    source: Node,
    reduce: str = "sum",
    alpha: Scalar = 1,
    include_self: bool = True,
) -> Node:
    rows, updates = (ops.move_axis(with_an_axis(y), dim, 0) for y in (x, scaled(source, alpha)))
    places = from_the_start(with_an_axis(index))
    if op.name == "index_copy":
        return ops.move_axis(_scattered("set", rows, updates, places), 0, dim)
    return ops.move_axis(_reduced(reduce, rows, updates, [places], include_self), 0, dim)


@rule("index_fill")
def index_fill(op: Call, x: Node, dim: int, index: Node, value: Scalar) -> Node:
    x = with_an_axis(x)
    chosen = ops.scatter("set", ops.full([x.shape[dim]], False, BOOL), ops.constant(True), index)
    return ops.select(along(chosen, dim, x.ndim), op.typed(value), x)


def _is_mask(index: Node) -> bool:
    return index.spec.kind in "bu"


def _indexed(x: Node, indices: Sequence[Node | None]) -> tuple[list[int], list[Node], int]:
    """The order that puts the indexed axes first, an index for each of those, and how many axes
    come before theirs in the result."""
    by_axis: list[Node | None] = []
    for index in indices:
        by_axis += selections.nonzero(index) if index and _is_mask(index) else [index]
    axes = [axis for axis, index in enumerate(by_axis) if index]
    order = axes + [axis for axis in range(x.ndim) if axis not in axes]
    together = axes[-1] - axes[0] + 1 == len(axes)
    return order, ops.as_indices(*filter(None, by_axis)), axes[0] if together else 0


@rule("index.Tensor", "_unsafe_index")
def index(op: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    order, places, lead = _indexed(x, indices)
    found, rank = ops.gather(ops.transpose(x, order), *places), places[0].ndim
    before = range(rank, rank + lead)
    return ops.transpose(found, [*before, *range(rank), *range(rank + lead, found.ndim)])


@rule("index_put", "_unsafe_index_put")
def index_put(
    op: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool
) -> Node:
    values, given = op.typed(values), [(i, index) for i, index in enumerate(indices) if index]
    if len(given) == 1 and _is_mask(given[0][1]) and values.spec.size == 1 and not accumulate:
        first, mask = given[0]
        spread = ops.reshape(mask, mask.shape + (1,) * (x.ndim - first - mask.ndim))
        return ops.select(ops.cast(spread, BOOL), ops.reshape(values, ()), x)
    order, places, lead = _indexed(x, indices)
    rank, total = places[0].ndim, places[0].ndim + x.ndim - len(places)
    values = drop_axes(values, range(values.ndim - total))
    values = expand_axes(values, range(total - values.ndim))
    values = ops.transpose(
        values, [*range(lead, lead + rank), *range(lead), *range(lead + rank, total)]
    )
    result = _scattered("add" if accumulate else "set", ops.transpose(x, order), values, *places)
    return ops.untranspose(result, order)


@rule("masked_scatter")
def masked_scatter(op: Call, x: Node, mask: Node, source: Node) -> Node:
    x, mask = ops.broadcast(x, mask)
    ranks = ops.reshape(Scan("add", 0)(ops.cast(ops.ravel(mask), INT64)), x.shape)
    padded = ops.pad(ops.ravel(source), [1], [0])  # for the places that take nothing
    return ops.select(mask, ops.gather(padded, ranks), x)


@rule("masked_scatter_backward")
def masked_scatter_backward(op: Call, grad: Node, mask: Node, shape: Sequence[int]) -> Node:
    zeros = ops.full(shape, 0, grad.dtype)
    return pulled_back(lambda source: masked_scatter(op, grad, mask, source), grad, zeros)[0]


@rule("put")
def put(op: Call, x: Node, places: Node, source: Node, accumulate: bool) -> Node:
    updated = _scattered("add" if accumulate else "set", *map(ops.ravel, (x, source, places)))
    return ops.reshape(updated, x.shape)


@rule("bincount")
def count_bins(op: Call, x: Node, weights: Node | None, least: int) -> Node:
    bins = from_the_start(ops.cast(x, INT64))
    count = integers.dim_of(ops.binary("max", ops.reduce("max", bins) + 1, least))
    return ops.scatter("add", ops.full([count], 0, op.dtype), op.typed(weights or 1), bins)


@rule("masked_select")
def masked_select(op: Call, x: Node, mask: Node) -> Node:
    x, mask = ops.broadcast(x, mask)
    return selections.compress(ops.ravel(x), ops.ravel(mask), 0)


@rule("nonzero")
def nonzero(op: Call, x: Node) -> Node:
    return ops.slice_axis(stack(selections.nonzero(x), 1), 1, 0, x.ndim)


@rule("repeat_interleave.Tensor")
def repeated_places(op: Call, counts: Node, output_size: int | None) -> Node:
    return selections.repeat(ops.iota(counts.shape, 0), counts, 0)


def _rows(weight: Node, ids: Node, padding: int, by_frequency: bool) -> Node:
    """The padding's row gets no gradient, and another may get the mean of its uses'."""
    rows = learning = ops.gather(weight, ids)
    if by_frequency:
        zeros = ops.full(weight.shape[:1], 0, weight.dtype)
        counts = ops.scatter("add", zeros, ops.constant(1, weight.dtype), ids)
        learning = learning / expand_axes(ops.gather(counts, ids), [-1])
    if padding >= 0:
        learning = ops.select(expand_axes(ops.compare("eq", ids, padding), [-1]), 0, learning)
    return rows if learning is rows else differentiated_as(learning, rows)


@rule("embedding")
def embedding(
    op: Call, weight: Node, ids: Node, padding: int, by_frequency: bool, sparse: bool
) -> Node:
    return _rows(weight, from_the_start(ids), padding, by_frequency)


@rule("embedding_dense_backward")
def embedding_backward(
    op: Call, grad: Node, ids: Node, count: int, padding: int, by_frequency: bool
) -> Node:
    table = ops.broadcast_to(op.wide(0), (count, grad.shape[-1]))
    return pulled_back(lambda weight: _rows(weight, ids, padding, by_frequency), grad, table)[0]


@rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    op: Call,
    weight: Node,
    ids: Node,
    offsets: Node,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Node | None,
    has_end: bool,
    padding: int,
) -> list[Node]:
    """The other results are the kernel's notes for its own backward pass."""
    if by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    ids, count = from_the_start(ops.ravel(ids)), offsets.shape[0] - has_end
    starts = ops.scatter("add", ops.full([ids.shape[0] + 1], 0, INT64), ops.constant(1), offsets)
    bags = Scan("add", 0)(ops.slice_axis(starts, 0, 0, -1)) - 1
    bags = ops.select(ops.compare("eq", ids, padding), count, bags)  # a spare one
    rows = op.wide(ops.gather(weight, ids))
    rows = rows if factors is None else rows * expand_axes(op.wide(factors), [-1])
    zeros = ops.full((count + 1, weight.shape[1]), 0, rows.dtype)
    result = _reduced(("sum", "mean", "amax")[mode], zeros, rows, [bags], with_x=False)
    if mode == 2:  # the first of equal maxima gets all the gradient
        order, none = ops.iota(rows.shape, 0), ids.shape[0]
        best = ops.select(ops.compare("eq", rows, ops.gather(result, bags)), order, none)
        first = ops.gather(ops.scatter("min", ops.full(zeros.shape, none, INT64), best, bags), bags)
        winners = ops.select(ops.compare("eq", order, first), rows, 0)
        result = differentiated_as(ops.scatter("add", zeros, winners, bags), result)
    return [ops.slice_axis(result, 0, 0, count)]
