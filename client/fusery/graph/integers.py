"""Integer nodes as sizes: the range that one lies in, and the size that it stands for."""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from fusery import sizes
from fusery.graph import ops
from fusery.graph import primitives as p
from fusery.graph.node import Node, topological
from fusery.graph.spec import Array
from fusery.sizes import Dim

Range: TypeAlias = tuple[float, float]  # infinite where nothing is known

DEFAULT_BOUND = 2**20  # of a size whose nodes give none
_LARGEST_BOUND = 2**40
_SMALL = 16  # elements of an array that may hold a shape
_NEARBY = 64  # nodes that arithmetic on sizes may take
_MOVES = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.Concat)
_POLYNOMIAL = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_EXTREMES = {"min": sizes.minimum, "max": sizes.maximum}
_DIVISIONS = {"floordiv": operator.floordiv, "mod": operator.mod}


@dataclass(frozen=True)
class _Facts:
    """What holds in the body of a loop or a branch, or else everywhere."""

    defined: ChainMap[Hashable, Dim]
    ranges: dict[Node, Range] = field(default_factory=dict)  # of the indices of loops
    sizes: dict[Node, int] = field(default_factory=dict)  # that those stand for


_EVERYWHERE = _Facts(ChainMap(WeakValueDictionary()))
_facts: ContextVar[_Facts] = ContextVar("facts", default=_EVERYWHERE)


@contextmanager
def in_body() -> Iterator[None]:
    """The dims that this block defines have no value outside it, so nothing there shares them."""
    outer = _facts.get()
    token = _facts.set(_Facts(outer.defined.new_child(), dict(outer.ranges), dict(outer.sizes)))
    try:
        yield
    finally:
        _facts.reset(token)


def is_index(node: Node) -> bool:
    return node in _facts.get().ranges


def declare_index(node: Node, low: float, high: float) -> None:
    """In the present body, an int64 lies in a range. If that is finite, it is a size."""
    facts, high = _facts.get(), max(low, high)
    facts.ranges[node] = low, high
    if max(high, 0) - min(low, 0) <= _LARGEST_BOUND:
        shift = int(min(low, 0))
        dim = ops.define_size(node - shift if shift else node, int(high) - shift, int(low) - shift)
        facts.sizes[node] = dim + shift


def range_of(node: Node, known: Mapping[Node, Range] | None = None) -> Range:
    """Between which numbers its elements lie, unless an integer of 32 bits or more wraps around."""
    ranges = _facts.get().ranges | dict(known or {})
    walk = topological([node], lambda x: x.spec.kind in "iu" and x not in ranges)
    for x in (x for x in walk if x not in ranges):
        ranges[x] = -math.inf, math.inf
        if x.spec.kind == "b":
            ranges[x] = 0, 1
        elif x.spec.kind in "iu":
            low, high = _range(x, [ranges[operand] for operand in x.operands])
            limits = np.iinfo(x.dtype)
            wraps = low < limits.min or high > limits.max
            if wraps and x.dtype.itemsize < 4:
                low, high = limits.min, limits.max
            ranges[x] = (0, math.inf) if x.spec.kind == "u" and low < 0 else (low, high)
    return ranges[node]


def _range(node: Node, operands: list[Range]) -> Range:
    match node.op:
        case p.Constant() if node.spec.size:
            return int(node.op.evaluate().min()), int(node.op.evaluate().max())
        case p.SizeValue(size):
            return sizes.bounds(size)
        case p.Iota() | p.ArgSort():
            return 0, max(map(sizes.largest, node.shape)) - 1
        case p.Binary(fn):
            return _binary_range(fn, *operands)
        case p.Unary("neg"):
            return -operands[0][1], -operands[0][0]
        case p.Unary("abs"):
            return 0, max(map(abs, operands[0]))
        case p.Reduce("add") | p.Scan("add"):
            axes = node.op.axes if isinstance(node.op, p.Reduce) else [node.op.axis]
            count = sizes.largest(math.prod(node.operands[0].shape[axis] for axis in axes))
            return _binary_range("mul", operands[0], (0, count))
        case p.Reduce("max" | "min") | p.Scan("max" | "min") | p.Gather() | p.Cast() | p.Require():
            return operands[0]
        case p.Select():
            return _hull(operands[1:])
    return _hull(operands) if isinstance(node.op, _MOVES) else (-math.inf, math.inf)


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges)
    return min(lows), max(highs)


def _binary_range(fn: str, a: Range, b: Range) -> Range:
    match fn:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            corners = [x and y and x * y for x in a for y in b]
            return min(corners), max(corners)
        case "min" | "max":
            pick = min if fn == "min" else max
            return pick(a[0], b[0]), pick(a[1], b[1])
        case "mod" if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case "and" if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "floordiv" | "div" | "shr" if b[0] >= 0:
            return min(a[0], 0), max(a[1], 0)
    return -math.inf, math.inf


def dim_of(node: Node, bound: int = DEFAULT_BOUND, key: Hashable = None) -> Dim:
    """One integer as a dim, within `bound` if its nodes give no other. A call checks that.

    Integers that are computed alike share a dim, since each definition parts two kernels. So do
    those with one `key`.
    """
    key, defined = key or spelling(node, depth=8), _facts.get().defined
    if (dim := defined.get(key)) is None:
        low, high = range_of(node)
        is_guessed = high > _LARGEST_BOUND
        high = bound if is_guessed else int(max(high, 0))
        dim = defined[key] = ops.define_size(node, high, int(min(max(low, 0), high)))
        dim.is_guessed = is_guessed
    return dim


def spelling(node: Node, depth: int) -> Hashable:
    if node.op.distinct or not depth:
        return node
    sources = [dim.source for dim in sizes.dims_in(node.op.open_sizes())]  # names may recur
    return node.op, *sources, *(spelling(x, depth - 1) for x in node.operands)


def known_size(node: Node) -> int | None:
    """The size that one integer is, if it is arithmetic on sizes and literals alone."""
    found = _elements(node, _no_term, iter(range(_NEARBY)))
    return None if found is None else sizes.as_size(found.item())


def _no_term(node: Node) -> None:
    return None


def size_of(node: Node, bound: int = DEFAULT_BOUND) -> int:
    """One integer as a size. Sums and products stay such, over a dim for each of their terms.

    A call fails if a term is negative, unless its nodes say how far below 0 it can be.
    """

    def term(x: Node) -> int | None:
        if x.spec.size != 1:
            return None
        low = range_of(x)[0]
        if -bound <= low < 0:
            above: int = dim_of(ops.as_indices(x)[0] - int(low), bound)
            return above + int(low)
        return dim_of(x, bound)

    found = _elements(node, term, iter(range(_NEARBY)))
    return dim_of(node, bound) if found is None else sizes.as_size(found.item())


def _elements(node: Node, term: Callable[[Node], int | None], steps: Iterator[int]) -> Array | None:
    """A small array of integers as one of sizes. `term` is asked about all but arithmetic."""
    if node.spec.kind not in "iu" or node.spec.is_open or node.spec.size > _SMALL:
        return None
    found = _computed(node, term, steps) if next(steps, None) is not None else None
    if found is None:
        found = term(node)
    if found is None:
        return None
    elements, limits = np.array(found, object).reshape(node.shape), np.iinfo(node.dtype)
    ends = [end for size in elements.flat for end in sizes.bounds(size)]
    if all(limits.min <= end <= limits.max for end in ends):
        return elements
    whole = term(node)  # it may wrap around
    return None if whole is None else np.array(whole, object).reshape(node.shape)


def _computed(node: Node, term: Callable[[Node], int | None], steps: Iterator[int]) -> Any:
    op = node.op
    if (size := _facts.get().sizes.get(node)) is not None:
        return size
    if isinstance(op, p.SizeValue | p.Constant | p.Iota):
        return op.size if isinstance(op, p.SizeValue) else op.evaluate().tolist()
    fn = getattr(op, "fn", "")
    if isinstance(op, p.Reduce) or fn in (*_EXTREMES, *_DIVISIONS):
        term = _no_term  # the result is one term, which may have a bound that its operands lack
    elif not (isinstance(op, (*_MOVES, p.Cast)) or fn in (*_POLYNOMIAL, "neg")):
        return None
    operands = [_elements(x, term, steps) for x in node.operands]
    if op.open_sizes() or any(x is None for x in operands):
        return None
    return _applied(op, *operands)


def _applied(op: Any, *operands: Any) -> Any:
    match op:
        case p.Cast():
            return operands[0]
        case p.Unary():
            return -operands[0]
        case p.Binary(fn):
            if fn in _DIVISIONS and not all(sizes.always(x - 1) for x in operands[1].flat):
                return None
            return np.frompyfunc((_POLYNOMIAL | _EXTREMES | _DIVISIONS)[fn], 2, 1)(*operands)
        case p.Reduce(fn, (axis,)) if operands[0].size:
            return np.frompyfunc((_POLYNOMIAL | _EXTREMES)[fn], 2, 1).reduce(operands[0], axis)
    return op.evaluate(*operands) if isinstance(op, _MOVES) else None
