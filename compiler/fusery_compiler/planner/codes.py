"""Sees through the ways in which a graph widens narrow numbers.

No primitive says "quantised". ONNX's operators, `fy.quantize` and plain NumPy all spell it as
integers, less a zero point, times a scale, and then views of that.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fusery.graph import Node, Primitive, ops
from fusery.graph import primitives as p
from fusery.graph.spec import BFLOAT16, FLOAT16, FLOAT32, INT32, DType, Shape
from fusery_compiler.ir import formulas
from fusery_compiler.ir.formulas import Formula, NotStridedError
from fusery_compiler.ir.kernel import Buffer, extent, loads
from fusery_compiler.passes.constants import is_splat, splat_value
from fusery_compiler.planner.internal import RowMajor

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_VIEWS = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.Windows)
_DEEPEST = 24  # steps from a product's operand back to its codes


@dataclass(frozen=True)
class Coded:
    """A value as `(codes - offset - zero) * scale`. Each node has the value's shape."""

    codes: Node  # bytes from `low` to `high`, or half floats
    low: int = 0
    high: int = 0
    offset: int = 0
    zero: Node | None = None  # int32
    scale: Node | None = None  # float32

    @property
    def is_float(self) -> bool:
        return self.codes.spec.kind == "f"

    def shifted(self, low: int, high: int) -> "Coded":
        """The same value with codes in that range, moved as little as they can be."""
        by = max(low - self.low, 0) + min(high - self.high, 0)
        dtype = INT8 if low < 0 else UINT8
        codes = self.codes if self.codes.dtype == dtype else p.Bitcast(dtype)(self.codes)
        codes = codes + ops.constant(np.array(by).astype(dtype)) if by else codes
        return replace(
            self, codes=codes, low=self.low + by, high=self.high + by, offset=self.offset + by
        )


class Decoder:
    """Remembers its answers, so that the products of one operand share the nodes of its codes."""

    def __init__(self) -> None:
        self.decode = cache(self._decode)
        self.pattern = cache(self._pattern)

    def _decode(
        self, node: Node, dtype: DType | None = None, steps: int = _DEEPEST
    ) -> Coded | None:
        """With a dtype, integer codes are made that where they arise, before any view of them."""
        if not steps or node.spec.size == 0:
            return None

        def operand(x: Node) -> Coded | None:
            return self.decode(x, dtype, steps - 1)

        is_float = node.spec.kind == "f"
        is_wide = node.dtype.itemsize > 1 and node.spec.kind != "u"  # so nothing here wraps around
        match node:
            case Node(op, [x]) if isinstance(op, (*_VIEWS, RowMajor)):
                return (inner := operand(x)) and _viewed(op, inner)
            case Node(p.SetSlice() as op, [background, x]) if is_splat(background, 0):
                return (inner := operand(x)) and self._padded(op, node.shape, inner)
            case Node(p.Binary("mul"), [x, y]) if is_float and node.dtype.itemsize <= 4:
                for codes, scale in ((x, y), (y, x)):
                    if (inner := operand(codes)) and not inner.is_float:
                        scale = ops.cast(scale, FLOAT32)
                        return replace(inner, scale=inner.scale * scale if inner.scale else scale)
            case Node(p.Binary("sub"), [x, zero]) if is_wide:
                if (inner := operand(x)) and (centred := _less(inner, zero)):
                    return centred
            case Node(p.Cast(), [x]) if is_wide:
                if x.spec.kind in "iu" or (node.dtype == FLOAT32 and x.dtype.itemsize == 2):
                    return operand(x)
        return _plain(node, dtype)

    def _padded(self, op: p.SetSlice, shape: Shape, x: Coded) -> Coded | None:
        """Zeros are the zero point's code, so that and the scale must not vary where they go."""
        padded = {axis for axis, size in enumerate(shape) if size != x.codes.shape[axis]}
        parts = [self.once(part) for part in (x.zero, x.scale) if part]
        if any(part.shape[axis] != 1 for part in parts for axis in padded):
            return None
        zero, scale = (
            part and ops.broadcast_to(self.once(part), shape) for part in (x.zero, x.scale)
        )
        if x.is_float:
            return Coded(op(ops.full(shape, 0, x.codes.dtype), x.codes))
        low, high = (x.offset + end for end in (limits(x.zero) if x.zero else (0, 0)))
        if not x.low <= low <= high <= x.high:
            return None
        fill = ops.full(shape, x.offset, INT32)
        fill = ops.cast(fill + zero if zero else fill, x.codes.dtype)
        return replace(x, codes=op(fill, x.codes), zero=zero, scale=scale)

    def once(self, x: Node) -> Node:
        """x with one element along each axis on which it only repeats."""
        shape = [1 if self.run(x, axis) == size else size for axis, size in enumerate(x.shape)]
        return (
            x if tuple(shape) == x.shape else p.Slice((0,) * x.ndim, tuple(shape), (1,) * x.ndim)(x)
        )

    def run(self, x: Node, axis: int) -> int:
        """The length of the runs of equal elements along an axis, as far as its steps tell."""
        try:
            formula, dimensions = self.pattern(x).by_dimension()
        except NotStridedError:
            return 1
        accesses, axes = loads([formula.body]), dimensions[axis]
        varying = [i for i in axes if any(access.strides[i] for access in accesses)]
        return extent(formula.axes, [i for i in axes if i > max(varying, default=-1)])

    def _pattern(self, node: Node, steps: int = _DEEPEST) -> Formula:
        """A formula that is the same wherever the node is known to be."""
        operands = (self.pattern(x, steps - 1) for x in node.operands)
        try:
            match node.op:
                case _ if not steps:
                    pass
                case p.Reshape() if node.spec.size == node.operands[0].spec.size:
                    return next(operands).reshaped(node.shape)
                case p.Transpose() | p.Broadcast() | p.Slice() | p.Windows():
                    return formulas.viewed(node.op, next(operands), node.shape)
                case p.Elementwise():
                    return formulas.applied(node.op, *operands)
        except NotStridedError:
            pass
        return Formula.stored(Buffer(node.spec.size, node.dtype), node.shape)


def _viewed(op: Primitive, x: Coded) -> Coded:
    if isinstance(op, RowMajor):
        return replace(x, codes=op(x.codes))
    return replace(x, codes=op(x.codes), zero=x.zero and op(x.zero), scale=x.scale and op(x.scale))


def _less(x: Coded, zero: Node) -> Coded | None:
    """A zero point is a small whole number."""
    if x.is_float or x.scale or x.zero:
        return None
    if (literal := splat_value(zero)) is not None:
        whole = abs(float(literal)) < 256 and float(literal).is_integer()
        return replace(x, offset=x.offset + int(literal)) if whole else None
    low, high = limits(zero)
    return replace(x, zero=ops.cast(zero, INT32)) if low >= -128 and high <= 255 else None


def _plain(node: Node, dtype: DType | None) -> Coded | None:
    if node.dtype in (FLOAT16, BFLOAT16):
        return Coded(node)
    low, high = limits(node)
    if node.spec.kind == "f" or not (-128 <= low <= high < 128 or 0 <= low <= high < 256):
        return None
    coded = Coded(ops.cast(node, INT8 if low < 0 else UINT8), int(low), int(high))
    return coded if dtype is None else coded.shifted(np.iinfo(dtype).min, np.iinfo(dtype).max)


def limits(node: Node, steps: int = _DEEPEST) -> tuple[float, float]:
    """Whole numbers between which a node's elements are whole too, or else infinities."""
    if node.spec.kind == "b":
        return 0, 1
    own = (-math.inf, math.inf)
    if node.spec.kind != "f":
        own = np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
    if node.spec.kind != "f" and (literal := splat_value(node)) is not None:
        return int(literal), int(literal)
    found = own
    match node:
        case _ if not steps:
            pass
        case Node(op, operands) if isinstance(op, (*_VIEWS, RowMajor, p.Concat, p.Cast)):
            ends = [end for x in operands for end in limits(x, steps - 1)]
            found = min(ends), max(ends)
        case Node(p.Binary(fn), [x, y]) if (
            fn in ("and", "shr", "sub", "add") and node.spec.kind != "f"
        ):
            (low, high), (least, most) = limits(x, steps // 2), limits(y, steps // 2)
            if fn == "and" and least >= 0:
                found = 0, most
            elif fn == "shr" and 0 <= least == most < 64:
                found = int(low) >> int(least), int(high) >> int(least)
            elif fn in ("add", "sub"):
                found = (low + least, high + most) if fn == "add" else (low - most, high - least)
    return found if own[0] <= found[0] <= found[1] <= own[1] else own
