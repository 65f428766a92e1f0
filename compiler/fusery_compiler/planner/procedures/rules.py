"""The array that each primitive gives, for those that change no memory of their operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fusery.formats.artifact import Assertion
from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.graph.spec import FLOAT32, FLOAT64, INT64, DType, accumulator, kind_of
from fusery_compiler.ir.kernel import cost_of
from fusery_compiler.ir.linear import TRUE, ZERO, Linear, Scalar, as_linear, literal, scalar_of
from fusery_compiler.ir.procedures import Memory, MultiplyAdd
from fusery_compiler.planner.internal import RowMajor
from fusery_compiler.planner.procedures import arrays, checks, copies
from fusery_compiler.planner.procedures.arrays import Array, at, derived, longer, viewed
from fusery_compiler.planner.procedures.code import Code, Index, TooHeavyError
from fusery_compiler.planner.procedures.control import for_each, is_tiny, loop
from fusery_compiler.planner.procedures.scalars import apply

Sizes = Callable[[Sequence[int]], Index]

REDUCTION_COST = 16
_LONGEST_SUM = 8192  # of float32, beyond which it is kept in float64


def array_of(code: Code, node: Node, sizes: Sizes, *operands: Array) -> Array:
    shape, op = sizes(node.shape), node.op
    match op:
        case p.Constant():
            return _constant(code, op, shape)
        case p.Blank(dtype):
            return arrays.splat(literal(0, dtype))
        case p.Iota():
            return Array(shape, INT64, lambda index: index[0])
        case p.SizeValue(size):
            return arrays.splat(sizes([size])[0])
        case p.Require() | RowMajor():
            return operands[0]
        case p.Assert(error, message):
            return _asserted(code, Assertion(error, message, node.origin), *operands)
        case p.Elementwise():
            return mapped(code, op, node.dtype, *operands)
        case p.Reshape():
            return _reshaped(code, operands[0], node, shape)
        case p.Transpose(perm):
            undo = ops.inverse_permutation(perm)
            return viewed(code, operands[0], shape, lambda index: tuple(index[i] for i in undo))
        case p.Broadcast():
            real = [int(size != 1) for size in node.operands[0].shape]
            return sliced(code, operands[0], (ZERO,) * len(shape), shape, real).read_only()
        case p.Slice(starts, _, steps):
            return sliced(code, operands[0], sizes(starts), shape, steps)
        case p.Windows():
            return _windows(code, op, operands[0], shape)
        case p.Gather():
            return _gathered(code, node, *operands)
        case p.Concat(axis):
            return _joined(code, axis, shape, operands)
        case p.Reduce(fn, axes):
            return _reduced(code, fn, axes, shape, *operands)
        case p.MatMul():
            return _product(code, shape, *operands)
        case p.Scan(fn, axis):
            return _scanned(code, fn, axis, *operands)
    raise TooHeavyError


def mapped(code: Code, op: p.Elementwise, dtype: DType, *operands: Array) -> Array:
    def element(index: Index) -> Scalar:
        return apply(code, op, *(at(code, x, index) for x in operands))

    return derived(operands[0].shape, dtype, element, operands, cost_of(op))


def sliced(code: Code, x: Array, starts: Index, shape: Index, steps: Sequence[int] = ()) -> Array:
    def change(index: Index) -> Index:
        return tuple(a + i * step for a, i, step in zip(starts, index, steps or [1] * len(index)))

    return viewed(code, x, shape, change)


def _windows(code: Code, op: p.Windows, x: Array, shape: Index) -> Array:
    count = len(op.window)

    def change(index: Index) -> Index:
        parts = zip(index[-2 * count : -count], op.strides, index[-count:], op.dilations)
        return *index[: -2 * count], *(i * stride + j * step for i, stride, j, step in parts)

    return viewed(code, x, shape, change).read_only()


def subscripts(code: Code, node: Node, x: Array, indices: Sequence[Array], where: Index) -> Index:
    """Where in x a gather or a scatter goes, for one element of its indices."""
    values = [as_linear(at(code, index, where)) for index in indices]
    return tuple(
        map(partial(checks.subscript, code, node.origin), values, x.shape, node.operands[0].shape)
    )


def picked(code: Code, x: Array, first: Index, ones: Index = ()) -> Array:
    """`x[first]`, after some axes of size 1."""
    return viewed(code, x, ones + x.shape[len(first) :], lambda index: first + index[len(ones) :])


def _gathered(code: Code, node: Node, x: Array, *indices: Array) -> Array:
    listed = indices[0].shape
    if indices[0].is_single:
        return picked(code, x, subscripts(code, node, x, indices, (ZERO,) * len(listed)), listed)

    def element(index: Index) -> Scalar:
        first = subscripts(code, node, x, indices, index[: len(listed)])
        return at(code, x, first + index[len(listed) :])

    result = derived(listed + x.shape[len(indices) :], x.dtype, element, [x, *indices], 4)
    return replace(result, has_checks=True)


def _asserted(code: Code, assertion: Assertion, holds: Array) -> Array:
    every = _total(code, "min", holds.dtype, holds.shape, partial(at, code, holds))
    checks.ensure(code, assertion, as_linear(_cast(code, every, INT64)))
    return arrays.splat(TRUE, holds.shape)


def _constant(code: Code, op: p.Constant, shape: Index) -> Array:
    values, dtype = op.evaluate(), op.spec.dtype
    memory = code.constants.setdefault((dtype, op.data), Memory(dtype, values.size))
    table = arrays.whole(code, memory, shape, is_writable=False)

    def element(index: Index) -> Scalar:
        if all(i.known is not None and 0 <= i.known < n for i, n in zip(index, values.shape)):
            return literal(values[tuple(i.constant for i in index)], dtype)
        return at(code, table, index)

    return replace(table, element=element)


def _reshaped(code: Code, x: Array, node: Node, shape: Index) -> Array:
    given = node.operands[0].shape
    if len(given) == node.ndim and sum(a != b for a, b in zip(given, node.shape)) <= 1:
        return viewed(code, x, shape, lambda index: index)  # it only renames a size
    old, new = longer(x.shape), longer(shape)
    if [x.shape[i] for i in old] == [shape[i] for i in new]:
        source = dict(zip(old, new))

        def change(index: Index) -> Index:
            return tuple(index[source[i]] if i in source else ZERO for i in range(len(given)))

        return viewed(code, x, shape, change)
    x = x if x.is_whole else copies.stored(code, x)
    assert x.place
    return arrays.whole(code, x.place.memory, shape, x.is_writable)


def _joined(code: Code, axis: int, shape: Index, parts: Sequence[Array]) -> Array:
    result, starts = arrays.blank(code, parts[0].dtype, shape), [ZERO] * len(shape)
    for part in parts:
        copies.fill(code, sliced(code, result, tuple(starts), part.shape), part)
        starts[axis] += part.shape[axis]
    return result


def _reduced(code: Code, fn: str, axes: Sequence[int], shape: Index, x: Array) -> Array:
    order = [axis for axis in arrays.memory_order(x) if axis in axes]

    def element(index: Index) -> Scalar:
        def term(inner: Index) -> Scalar:
            own = dict(zip(order, inner))
            return at(code, x, tuple(own.get(axis, i) for axis, i in enumerate(index)))

        return _total(code, fn, x.dtype, tuple(x.shape[axis] for axis in order), term)

    return derived(shape, x.dtype, element, [x], REDUCTION_COST)


def _product(code: Code, shape: Index, a: Array, b: Array) -> Array:
    wide = accumulator(a.dtype)

    def element(index: Index) -> Scalar:
        *stack, i, j = index

        def term(k: Index) -> Scalar:
            factors = at(code, a, (*stack, i, *k)), at(code, b, (*stack, *k, j))
            return apply(code, p.Binary("mul"), *(_cast(code, x, wide) for x in factors))

        return _total(code, "add", a.dtype, a.shape[-1:], term)

    return derived(shape, a.dtype, element, [a, b], REDUCTION_COST)


def _total(
    code: Code, fn: str, dtype: DType, shape: Index, term: Callable[[Index], Scalar]
) -> Scalar:
    """The terms at every index, combined in any order."""
    wide = accumulator(dtype)
    if wide == FLOAT32 and fn == "add" and arrays.capacity(code, shape) > _LONGEST_SUM:
        wide = FLOAT64

    def combined(total: Scalar, index: Index) -> Scalar:
        if len(index) == len(shape):
            return _combined(code, fn, total, _cast(code, term(index), wide))
        size = shape[len(index)]
        if is_tiny(shape[len(index) :]):
            for i in range(size.constant):
                total = combined(total, (*index, Linear.of(i)))
            return total

        def step(i: Linear, so_far: Scalar) -> list[Scalar]:
            return [TRUE, combined(so_far, (*index, i))]

        return loop(code, size, step, [total], combiners=(fn,))[0]

    return _cast(code, combined(literal(p.identity(fn, wide), wide), ()), dtype)


def _combined(code: Code, fn: str, total: Scalar, term: Scalar) -> Scalar:
    let = code.definition(term)
    if fn == "add" and kind_of(term.dtype) == "f" and let and let.op == p.Binary("mul"):
        return scalar_of(code.let(MultiplyAdd(), [*let.operands, total], term.dtype, hoist=False))
    return apply(code, p.Binary(fn), total, term)


def _scanned(code: Code, fn: str, axis: int, x: Array) -> Array:
    result = arrays.blank(code, x.dtype, x.shape)
    wide = FLOAT64 if kind_of(x.dtype) == "f" else x.dtype

    def line(others: Index) -> None:
        def step(i: Linear, total: Scalar) -> list[Scalar]:
            index = (*others[:axis], i, *others[axis:])
            total = apply(code, p.Binary(fn), total, _cast(code, at(code, x, index), wide))
            arrays.put(code, result, index, _cast(code, total, x.dtype))
            return [TRUE, total]

        start = -0.0 if (fn, wide) == ("add", FLOAT64) else p.identity(fn, wide)
        loop(code, x.shape[axis], step, [literal(start, wide)])

    for_each(code, x.shape[:axis] + x.shape[axis + 1 :], line)
    return result


def _cast(code: Code, x: Scalar, dtype: DType) -> Scalar:
    return x if x.dtype == dtype else apply(code, p.Cast(dtype), x)
