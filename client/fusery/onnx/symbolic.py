"""The shape arithmetic that exporters write, carried out on open sizes.

A small tensor is an array of objects here. Each is a number, an open size (0 or 1 for a bool), a
`Ratio`, or else is `Unknown`, and left to the program.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import ml_dtypes
import numpy as np

from fusery.graph import Node, ops
from fusery.graph import primitives as p
from fusery.graph.spec import Array, DType, kind_of
from fusery.sizes import always, bounds, is_open, maximum, minimum

LONGEST = 64  # elements of a tensor that may hold sizes
_MOVES = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.SetSlice, p.Concat)


@dataclass(frozen=True)
class Unknown:
    source: Node
    index: int  # in its flattened value

    @cached_property
    def node(self) -> Node:
        flat = ops.reshape(self.source, [self.source.spec.size])
        return ops.reshape(ops.slice_axis(flat, 0, self.index, self.index + 1), ())


@dataclass(frozen=True)
class Ratio:
    """A float. One that is not `exact` was rounded once, which moves it past no integer."""

    above: int
    below: int = 1

    @property
    def exact(self) -> bool:
        return not is_open(self.below) and self.below.bit_count() == 1


def is_small(node: Node) -> bool:
    return not node.spec.is_open and node.spec.size <= LONGEST


def is_number(element: object) -> bool:
    return isinstance(element, int | float)


def objects(elements: Iterable[Any], node: Node) -> Array:
    return np.fromiter(elements, object).reshape(node.shape)


def unknown(node: Node) -> Array:
    return objects((Unknown(node, index) for index in range(node.spec.size)), node)


class Arithmetic:
    def __init__(self, extents: Iterable[int] = ()) -> None:
        self._extents = set(extents)  # the sizes of tensors, which no valid call makes negative

    def copy(self) -> "Arithmetic":
        return Arithmetic(self._extents)

    def at_least_0(self, size: int) -> bool:
        return always(size) or any(always(size - extent) for extent in self._extents)

    def step(self, node: Node, operands: list[Array]) -> Array:
        """The elements of a small node, from those of its operands."""
        match node.op:
            case p.SizeValue(size):
                return objects([size], node)
            case p.Gather() if all(is_number(i) for index in operands[1:] for i in index.flat):
                places = np.arange(operands[0].size).reshape(operands[0].shape)
                taken = node.op.evaluate(places, *(index.astype(int) for index in operands[1:]))
                return objects(operands[0].flat[taken.ravel()], node)
            case p.Reduce(fn, axes) if node.spec.kind != "f" and operands[0].size:
                rows = np.moveaxis(operands[0], axes, range(-len(axes), 0))
                found = [self._total(fn, row) for row in rows.reshape(node.spec.size, -1)]
            case p.Elementwise():
                found = [self._element(node, each) for each in zip(*(x.flat for x in operands))]
            case op if isinstance(op, _MOVES) and not op.open_sizes():
                return op.evaluate(*operands)
            case _:
                return unknown(node)
        fitting = (x if _fits(x, node.dtype) else Unknown(node, i) for i, x in enumerate(found))
        return objects(fitting, node)

    def note_extents(self, shape: Iterable[int]) -> None:
        self._extents.update(size for size in shape if not always(size))

    def _total(self, fn: str, row: Array) -> Any:
        if any(isinstance(x, Unknown) for x in row):
            return None
        return reduce(_ON_SIZES[fn], row)

    def _element(self, node: Node, operands: tuple[Any, ...]) -> Any:
        if isinstance(node.op, p.Select) and is_number(operands[0]):
            return operands[1 if operands[0] else 2]
        if all(map(is_number, operands)):
            arrays = [np.array(x, source.dtype) for x, source in zip(operands, node.operands)]
            with np.errstate(all="ignore"):
                return node.op.evaluate(*arrays).item()
        if any(isinstance(x, Unknown) for x in operands):
            return None
        if node.operands[-1].spec.kind == "f":
            return _on_floats(node, operands)
        return self._on_integers(node, *(int(x) if is_number(x) else x for x in operands))

    def _on_integers(self, node: Node, a: int, b: int = 0, c: int = 0) -> int | Ratio | None:
        is_bool = node.spec.kind == "b"
        match node.op:
            case p.Cast():
                return Ratio(a) if node.spec.kind == "f" else self._differ(a, 0) if is_bool else a
            case p.Select():
                return c + a * (b - c)
            case p.Unary("neg"):
                return -a
            case p.Unary("abs"):
                return a if self.at_least_0(a) else abs(a)
            case p.Unary("not") if is_bool:
                return 1 - a
            case p.Compare("lt" | "le" as fn):
                return self._positive(b - a + (fn == "le"))
            case p.Compare(fn):
                return self._differ(a, b) if fn == "ne" else 1 - self._differ(a, b)
            case p.Binary("and" | "or" as fn) if is_bool:
                return minimum(a, b) if fn == "and" else maximum(a, b)
            case p.Binary(fn) if fn in _ON_SIZES:
                return _ON_SIZES[fn](a, b)
            case p.Binary("floordiv" | "mod" as fn) if always(b - 1):
                return a // b if fn == "floordiv" else a % b
            case p.Binary("div" | "fmod" as fn) if always(b - 1):  # which round towards 0
                quotient = a // b if self.at_least_0(a) else _truncated(a, b)
                return quotient if fn == "div" else a - quotient * b
        return None

    def _positive(self, size: int) -> int:
        if self.at_least_0(size - 1) or self.at_least_0(-size):
            return int(self.at_least_0(size - 1))
        return minimum(maximum(size, 0), 1)

    def _differ(self, a: int, b: int) -> int:
        return self._positive(a - b) + self._positive(b - a)


_ON_SIZES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
}


def _truncated(a: int, b: int) -> int:
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _on_floats(node: Node, operands: tuple[Any, ...]) -> int | Ratio | None:
    if not all(isinstance(x, Ratio) or (is_number(x) and np.isfinite(x)) for x in operands):
        return None
    a, *rest = (x if isinstance(x, Ratio) else Ratio(*x.as_integer_ratio()) for x in operands)
    match node.op:
        case p.Unary("floor"):
            return Ratio(a.above // a.below)
        case p.Unary("ceil"):
            return Ratio(-(-a.above // a.below))
        case p.Unary("neg"):
            return Ratio(-a.above, a.below)
        case p.Cast() if node.spec.kind in "iu":
            return _truncated(a.above, a.below)
        case p.Cast() if node.spec.kind == "f" and a.exact:
            return a
        case p.Binary(fn) if a.exact and rest[0].exact:
            return _combined(fn, a, rest[0])
    return None


def _combined(fn: str, a: Ratio, b: Ratio) -> Ratio | None:
    if fn == "mul":
        return Ratio(a.above * b.above, a.below * b.below)
    if fn == "div":
        return Ratio(a.above * b.below, a.below * b.above) if always(b.above - 1) else None
    if fn not in _ON_SIZES:
        return None
    below = max(a.below, b.below)
    return Ratio(_ON_SIZES[fn](a.above * (below // a.below), b.above * (below // b.below)), below)


def _fits(element: Any, dtype: DType) -> bool:
    """Whether the program's own arithmetic, in this dtype, comes to the same."""
    if isinstance(element, Ratio):
        whole = 2 ** ml_dtypes.finfo(dtype).nmant  # type: ignore[no-untyped-call]
        return all(abs(end) <= whole for x in (element.above, element.below) for end in bounds(x))
    if is_open(element) and kind_of(dtype) != "b":
        low, high = bounds(element)
        return bool(np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
    return element is not None
