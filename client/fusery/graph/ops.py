"""Shorthand for making nodes. These broadcast as NumPy does, but never promote dtypes.

A Python number takes the dtype of the node beside it, and a step that would change nothing
makes no node. Open sizes that must be equal, and may be, are checked when the program runs.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fusery import sizes
from fusery.errors import FuseryError, ShapeError
from fusery.graph import primitives as p
from fusery.graph.node import Node, Operand, current_origin, origin
from fusery.graph.primitives.windows import padded_shape
from fusery.graph.spec import INT64, DType, Shape, Spec, accumulator, as_dtype
from fusery.sizes import Dim, as_size, is_open, largest, maximum, minimum

_serials = itertools.count(1)


def constant(value: Any, dtype: Any = None) -> Node:
    if is_open(value):
        return cast(p.SizeValue(value)(), INT64 if dtype is None else dtype)
    with np.errstate(over="ignore"):
        return p.Constant.of(value, dtype)()


def new_input(name: str, spec: Spec, weight: bool = False) -> Node:
    """One of an imported model, which no line of the user's has made."""
    with origin(""):
        return p.Input(name, spec, weight)()


def next_serial() -> int:
    """Every dim that is defined from now on has a larger one."""
    return next(_serials)


def define_size(value: Node, max: int, min: int = 0, name: str = "") -> Dim:
    """An integer as a size. A call in which it lies outside the bounds fails."""
    serial = next(_serials)
    dim = Dim(name or f"size{serial}", max, min)
    dim.source, dim.serial = p.DefineSize(dim)(reshape(as_indices(value)[0], ())), serial
    return dim


def require(x: Node, left: int, right: int) -> Node:
    """x, in a program that checks `left <= right` of its sizes."""
    return x if sizes.always(right - left) else p.Require(left, right)(x)


def ensure(x: Node, holds: Node, error: type[FuseryError], message: str) -> Node:
    """x, in a program that raises unless all of `holds`, which broadcasts against it, is true."""
    return select(p.Assert(error.code, message)(holds), x, 0)


def full(shape: Sequence[int], value: Any, dtype: Any) -> Node:
    return broadcast_to(constant(value, as_dtype(dtype)), shape)


def full_like(x: Node, value: Any) -> Node:
    return full(x.shape, value, x.dtype)


def blank(shape: Sequence[int], dtype: Any) -> Node:
    """An array of which only what has been written will be read."""
    return broadcast_to(p.Blank(as_dtype(dtype))(), shape)


def is_blank(x: Node) -> bool:
    while isinstance(x.op, p.Broadcast | p.Reshape):
        x = x.operands[0]
    return isinstance(x.op, p.Blank)


def iota(shape: Sequence[int], axis: int) -> Node:
    """Each element's index along one axis."""
    line = [size if i == axis else 1 for i, size in enumerate(shape)]
    return broadcast_to(reshape(p.Iota(shape[axis])(), line), shape)


def in_box(shape: Sequence[int], starts: Sequence[int], box: Sequence[int]) -> Node:
    """Whether each element lies in a box with this first corner and this shape."""
    inside = full(shape, True, "bool")
    for axis, (size, start, length) in enumerate(zip(shape, starts, box)):
        if length != size:
            places = iota([size if i == axis else 1 for i in range(len(shape))], axis)
            inside &= compare("ge", places, start) & compare("lt", places, start + length)
    return inside


def normalize_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis} is out of range for {ndim} axes", where=current_origin())
    return int(axis) % ndim


def _ints(values: Iterable[int]) -> Shape:
    return tuple(size if is_open(size) else int(size) for size in values)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if tuple(shape) == x.shape else p.Reshape(_ints(shape))(x)


def ravel(x: Node) -> Node:
    return reshape(x, [x.spec.size])


def conform(x: Node, shape: Sequence[int]) -> Node:
    """x with these sizes in place of those of its own that may equal them, spelled otherwise."""
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if old != new and (is_open(old) or is_open(new)) and sizes.common([old, new]) is not None:
            if x.spec.size == 0:  # which any reshape suits
                x = require(require(x, old, new), new, old)
            x = p.Reshape((*x.shape[:axis], new, *x.shape[axis + 1 :]))(x)
    return x


def transpose(x: Node, perm: Sequence[int]) -> Node:
    return x if list(perm) == list(range(x.ndim)) else p.Transpose(_ints(perm))(x)


def inverse_permutation(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def untranspose(x: Node, perm: Sequence[int]) -> Node:
    """The array of which x is that transpose."""
    return transpose(x, inverse_permutation(perm))


def move_axis(x: Node, source: int, destination: int) -> Node:
    perm = list(range(x.ndim))
    perm.insert(normalize_axis(destination, x.ndim), perm.pop(normalize_axis(source, x.ndim)))
    return transpose(x, perm)


def stretches(size: int, to: int) -> bool:
    """Whether a size broadcasts to another. An open one does if it is at most 1, as `x[3:4]` is."""
    return size == 1 or (is_open(size) and largest(size) == 1 and largest(to) > 1)


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if old != 1 and stretches(old, new):  # a gather, which may take nothing from nothing
            x = take(x, full([new], 0, INT64), axis)
    x = conform(x, [1 if old == 1 else new for old, new in zip(x.shape, shape)])
    return x if tuple(shape) == x.shape else p.Broadcast(_ints(shape))(x)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = [
        {size for size in axis if size != 1 and not any(stretches(size, other) for other in axis)}
        for axis in zip(*[(1,) * (rank - len(s)) + s for s in shapes])
    ]
    shape = [sizes.common(axis) if len(axis) > 1 else next(iter(axis), 1) for axis in axes]
    if None in shape:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"shapes {listed} do not broadcast together", where=current_origin())
    return tuple(size for size in shape if size is not None)


def broadcast(*operands: Operand) -> list[Node]:
    """The operands in one shape. At least one must be a node."""
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    if all(x.shape == nodes[0].shape for x in nodes):
        return nodes
    shape = broadcast_shapes(*[x.shape for x in nodes])
    return [broadcast_to(x, shape) for x in nodes]


def cast(x: Node, dtype: Any) -> Node:
    dtype = as_dtype(dtype)
    return x if dtype == x.dtype else p.Cast(dtype)(x)


def widen(x: Node) -> Node:
    """Half-precision floats as float32, and all else as it is."""
    return cast(x, accumulator(x.dtype))


def unary(fn: str, x: Node) -> Node:
    return p.Unary(fn)(x)


def binary(fn: str, a: Operand, b: Operand) -> Node:
    return p.Binary(fn)(*broadcast(a, b))


Node.unary, Node.binary = unary, binary


def compare(fn: str, a: Operand, b: Operand) -> Node:
    """Any of eq, ne, lt, le, gt and ge."""
    if fn in ("gt", "ge"):
        return compare({"gt": "lt", "ge": "le"}[fn], b, a)
    return p.Compare(fn)(*broadcast(a, b))


def select(condition: Node, a: Operand, b: Operand) -> Node:
    return p.Select()(*broadcast(condition, *broadcast(a, b)))


def reduce(fn: str, x: Node, axes: Iterable[int] | None = None, keepdims: bool = False) -> Node:
    chosen = range(x.ndim) if axes is None else sorted(normalize_axis(a, x.ndim) for a in axes)
    result = p.Reduce(fn, tuple(chosen))(x) if chosen else x
    kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
    return result if keepdims else reshape(result, kept)


def arg_reduce(fn: str, x: Node, axis: int, keepdims: bool = False) -> Node:
    """The index of the first NaN, or else of the first maximum or minimum."""
    axis = normalize_axis(axis, x.ndim)
    found = compare("eq", x, reduce(fn, x, [axis], keepdims=True))
    if x.spec.kind == "f":
        found |= compare("ne", x, x)
    size = x.shape[axis]
    places = cast(
        iota(x.shape, axis), "int32" if largest(size) < 2**31 else INT64
    )  # twice the lanes
    return cast(reduce("min", select(found, places, size), [axis], keepdims), INT64)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's `a @ b`, vectors and broadcast stacks included."""
    if not (a.ndim and b.ndim):
        raise ShapeError("matmul takes no scalars", hint="use *", where=current_origin())
    left = a if a.ndim > 1 else reshape(a, (1, *a.shape))
    right = b if b.ndim > 1 else reshape(b, (*b.shape, 1))
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if (depth := sizes.common([left.shape[-1], right.shape[-2]])) is not None:
        left = conform(left, (*left.shape[:-1], depth))
        right = conform(right, (*right.shape[:-2], depth))
    product = p.MatMul()(*[broadcast_to(x, batch + x.shape[-2:]) for x in (left, right)])
    return reshape(product, batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()))


def sliced(x: Node, slices: Sequence[slice]) -> Node:
    """`x[slices]`, with Python's rules for bounds. Axes beyond the slices stay whole."""
    every = [*slices, *[slice(None)] * (x.ndim - len(slices))]
    regions = list(map(region, x.shape, every))
    if regions == [(0, size, 1) for size in x.shape]:
        return x
    return p.Slice(*zip(*regions))(x)


def region(extent: int, part: slice) -> tuple[int, int, int]:
    """The start, size and step of a slice of an axis."""
    if not any(map(is_open, (extent, part.start, part.stop))):
        places = range(extent)[part]
        return places.start if places else 0, len(places), places.step if len(places) > 1 else 1
    step = slice(0, 0, part.step).indices(0)[2]
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def place(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        bound = as_size(bound)
        from_the_end = minimum(maximum(-bound, 0), 1)
        return minimum(maximum(bound + from_the_end * extent, first), last)

    start = place(part.start, first if step > 0 else last)
    distance = (place(part.stop, last if step > 0 else first) - start) * (1 if step > 0 else -1)
    size = (maximum(distance, 0) + abs(step) - 1) // abs(step)
    if part.start is not None and part.stop == part.start + 1:
        size = minimum(size, 1)  # which its bounds might not show, and lets it broadcast
    return start if size != 0 else 0, size, step if size not in (0, 1) else 1


def slice_axis(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    return sliced(x, [slice(None)] * normalize_axis(axis, x.ndim) + [slice(start, stop, step)])


def flip(x: Node, axes: Iterable[int]) -> Node:
    chosen = {normalize_axis(axis, x.ndim) for axis in axes}
    return sliced(x, [slice(None, None, -1 if i in chosen else 1) for i in range(x.ndim)])


def concat(parts: Sequence[Node], axis: int) -> Node:
    axis = normalize_axis(axis, parts[0].ndim)
    if any(part.spec.is_open for part in parts):
        shape = [sizes.common(each) or each[0] for each in zip(*[part.shape for part in parts])]
        parts = [
            conform(x, (*shape[:axis], *x.shape[axis : axis + 1], *shape[axis + 1 :]))
            for x in parts
        ]
    return parts[0] if len(parts) == 1 else p.Concat(axis)(*parts)


def pad(
    x: Node,
    before: Sequence[int],
    after: Sequence[int],
    value: Operand = 0,
    spacing: Sequence[int] | None = None,
) -> Node:
    """Spread the trailing axes' elements `spacing` apart and pad them. Negative padding crops."""
    lead = x.ndim - len(before)
    before, after = (0,) * lead + _ints(before), (0,) * lead + _ints(after)
    steps = (1,) * x.ndim if spacing is None else (1,) * lead + _ints(spacing)
    starts = tuple(maximum(a, 0) for a in before)
    shape = padded_shape(x.shape, starts, tuple(maximum(b, 0) for b in after), steps)
    if shape != x.shape:
        fill = value if isinstance(value, Node) else constant(value, x.dtype)
        x = p.SetSlice(starts, steps)(broadcast_to(fill, shape), x)
    kept = zip(shape, before, after)
    return sliced(x, [slice(maximum(-a, 0), maximum(n + minimum(b, 0), 0)) for n, a, b in kept])


def as_indices(*indices: Node) -> list[Node]:
    """Integer arrays as int64 in one shape. A huge uint64 stays out of range."""
    limit = np.iinfo(INT64).max
    bounded = [binary("min", i, limit) if i.dtype == np.uint64 else i for i in indices]
    return broadcast(*[cast(index, INT64) for index in bounded])


def gather(x: Node, *indices: Node) -> Node:
    return p.Gather()(x, *as_indices(*indices))


def scatter(fn: str, x: Node, updates: Node, *indices: Node) -> Node:
    where = as_indices(*indices)
    return p.Scatter(fn)(x, broadcast_to(updates, where[0].shape + x.shape[len(where) :]), *where)


def take(x: Node, index: Node, axis: int) -> Node:
    axis = normalize_axis(axis, x.ndim)
    taken, count = gather(move_axis(x, axis, 0), index), index.ndim
    leading = range(count, count + axis)
    return transpose(taken, [*leading, *range(count), *range(count + axis, taken.ndim)])


def indices_along(index: Node, axis: int) -> list[Node]:
    """For gather and scatter: `index` along one axis, and each element's own place on the rest."""
    axis = normalize_axis(axis, index.ndim)
    return [index if i == axis else iota(index.shape, i) for i in range(index.ndim)]


def take_along(x: Node, index: Node, axis: int) -> Node:
    return gather(x, *indices_along(index, axis))


def argsort(x: Node, axis: int, descending: bool = False) -> Node:
    """Ties keep their order, and a NaN is the largest."""
    axis = normalize_axis(axis, x.ndim)
    if not descending:
        return p.ArgSort(axis)(x)
    return x.shape[axis] - 1 - flip(p.ArgSort(axis)(flip(x, [axis])), [axis])


def combiner(fn: str, dtype: DType) -> str:
    """What a reduction or a scatter takes for `fn`: a sum of bools is their maximum."""
    return {"add": "max", "mul": "min"}.get(fn, fn) if dtype.kind == "b" else fn


def mean(x: Node, axes: Iterable[int] | None = None, keepdims: bool = False) -> Node:
    """The mean of float32 or float64 values; cast narrower ones first."""
    chosen = list(range(x.ndim) if axes is None else axes)
    return reduce("add", x, chosen, keepdims) / math.prod(x.shape[axis] for axis in chosen)
