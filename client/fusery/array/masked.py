"""`x[mask]` where only the program knows the mask, as in `x[mask] = f(x[mask], y[mask])`.

It is held as all the elements that the mask could select. Elementwise work is done on all of them,
and an assignment under the same mask keeps those that count, all in one kernel. Only other work
gathers the selected elements, as an array whose size depends on data.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from fusery.array import lazy, table
from fusery.array.convert import asarray
from fusery.array.layout import dense_strides
from fusery.array.memory import ArrayView
from fusery.array.tensor import Tensor
from fusery.graph import ops, selections
from fusery.graph.node import Node
from fusery.graph.primitives import Reshape
from fusery.graph.spec import DType

# Besides these and the ufuncs, a rule takes a masked axis if it is written with them alone.
_ELEMENTWISE = {
    *(np.where, np.select, np.clip, np.round, np.around, np.nan_to_num, np.astype),
    *(np.real, np.imag, np.angle, np.ndarray.conjugate),
    *(np.copy, np.array, np.asarray, np.zeros_like, np.ones_like, np.full_like),
}
# These look each element of one argument up in the others.
_LOOKUPS: dict[Any, int] = {np.interp: 0, np.digitize: 0, np.isin: 0, np.searchsorted: 1}

F = TypeVar("F", bound=Callable[..., Tensor])


class NeedsSize(Exception):
    """Operands do not line up place by place, so the selected elements must be gathered."""


@dataclass(frozen=True)
class MaskedAxis:
    """An axis of which only the places where a mask is true exist."""

    mask: Node  # its elements in row-major order, whatever its shape
    index: int  # counted from the end, so that broadcasting keeps it

    def suits(self, x: Any) -> bool:
        """Whether an operand has this same axis, or is the same all along it."""
        if isinstance(x, Masked):
            return x.axis.index == self.index and _same_elements(x.axis.mask, self.mask)
        is_array = isinstance(x, Sized) and not isinstance(x, str | np.dtype)
        shape = asarray(x).shape if is_array else ()
        return len(shape) < -self.index or shape[self.index] == 1

    def whole(self, x: Any) -> Any:
        """An operand of elementwise work, over all the places of this axis."""
        if not self.suits(x):
            raise NeedsSize
        return x.whole if isinstance(x, Masked) else x

    @property
    def kept(self) -> Node:
        """The mask, shaped to broadcast along this axis."""
        return ops.reshape(self.mask, (self.mask.spec.size,) + (1,) * (-self.index - 1))


class Masked(Tensor):
    """An array with a masked axis. Its storage is a view of the selected elements."""

    __slots__ = ("_selected", "axis", "whole")

    def __init__(self, whole: Tensor, axis: MaskedAxis) -> None:
        self.whole, self.axis, self.scalar, self.weak = whole, axis, False, False
        self._selected: ArrayView | None = None

    @property
    def storage(self) -> ArrayView:  # type: ignore[override]
        if self._selected is None:
            places, axis = selections.flat_nonzero(self.axis.mask), self.axis.index

            def write(whole: Node, part: Node) -> Node:
                rows, updates = (ops.move_axis(x, axis, 0) for x in (whole, part))
                return ops.move_axis(ops.scatter("set", rows, updates, places), 0, axis)

            view = ArrayView(self.whole.storage, lambda x: ops.take(x, places, axis), write, None)
            if self.whole.layout.is_contiguous("C") and self.ndim == -axis:
                view.strides = dense_strides(view.value.shape)
            self._selected = view
        return self._selected

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def ndim(self) -> int:
        return self.whole.ndim

    def __repr__(self) -> str:
        return f"{self.whole}[mask]"


def is_unknown(mask: Tensor) -> bool:
    """Outside a trace, a mask is computed when it is needed."""
    return not lazy.is_known(mask.node)


def axis_among(values: Iterable[Any]) -> MaskedAxis | None:
    for x in values:
        if isinstance(x, Masked):
            return x.axis
        if isinstance(x, list | tuple) and (axis := axis_among(x)):
            return axis
    return None


def elementwise(function: F) -> F:
    """Let a function of our own, which works on each element alone, take a masked array."""

    @functools.wraps(function)
    def apply(x: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(x, Masked):
            return Masked(function(x.whole, *args, **kwargs), x.axis)
        return function(x, *args, **kwargs)

    return cast(F, apply)


def axis_kept_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> MaskedAxis | None:
    """The masked axis among the operands, if this NumPy function is elementwise along it."""
    if function in _LOOKUPS:
        return axis_among(args[_LOOKUPS[function] :][:1])
    if function in (np.ufunc.__call__, operator.call):
        keeps = args[0].signature is None
    else:
        keeps = function in _ELEMENTWISE and (function is not np.where or len(args) > 1)
    return axis_among([*args, *kwargs.values()]) if keeps else None


def mapped(axis: MaskedAxis, function: Any, *args: Any, **kwargs: Any) -> Any:
    """An elementwise function of operands among which some have a masked axis."""

    def whole(x: Any) -> Any:
        is_nest = isinstance(x, list | tuple) and (function is np.select or axis_among(x))
        return type(x)(map(whole, x)) if is_nest else axis.whole(x)

    def masked(result: Tensor) -> Masked:
        if result.shape[axis.index :][:1] != (axis.mask.spec.size,):
            raise NeedsSize
        return Masked(result, axis)

    if (at := _LOOKUPS.get(function)) is not None:
        result = table.call(function, *args[:at], whole(args[at]), *args[at + 1 :], **kwargs)
    else:
        result = table.call(function, *map(whole, args), **{k: whole(x) for k, x in kwargs.items()})
    return tuple(map(masked, result)) if isinstance(result, tuple) else masked(result)


def _same_elements(a: Node, b: Node) -> bool:
    """Whether two masks are computed alike, as those of `x[x > 1] = x[x > 1] * 2` are."""
    a, b = (x.operands[0] if isinstance(x.op, Reshape) else x for x in (a, b))
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is not b and pair not in seen:
            if a.op != b.op or a.op.distinct or len(a.operands) != len(b.operands):
                return False
            seen.add(pair)
            pending += zip(a.operands, b.operands)
    return True
