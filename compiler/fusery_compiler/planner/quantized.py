"""Turns products of narrow operands into the one product that keeps them narrow.

The weights are packed into words at load. With zero points, a product of integers is

    sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * sum(b - zb)

of which only the first term is a product. The others join its epilogue.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from fusery.graph import Graph, Node, ops, origin
from fusery.graph import primitives as p
from fusery.graph.matrices import swapped
from fusery.graph.node import on_device
from fusery.graph.spec import FLOAT32, INT32, Shape
from fusery.sizes import is_open
from fusery_compiler.ir import narrow
from fusery_compiler.ir.backend import Backend
from fusery_compiler.ir.decisions import decide
from fusery_compiler.planner.codes import INT8, UINT8, Coded, Decoder
from fusery_compiler.planner.internal import NarrowProduct, RowMajor, fixed_nodes
from fusery_compiler.planner.policy import Policy

SHORTEST_BLOCK = 16  # with more scales than this, the codes are hardly narrower than floats
DEEPEST_SUM = 2**31 // 511**2  # of integers that stand for floats, and so may not wrap around
NARROWEST = 8  # columns; with fewer, a panel is mostly padding
UNPACKED = 16  # the `bits` of a stage whose codes are one to a "word"


def keep_narrow(graph: Graph, policy: Policy) -> Graph:
    fixed, originals, rewriter = fixed_nodes(graph), iter(graph.nodes), _Rewriter()

    def rule(node: Node) -> Node:
        is_fixed = [x in fixed for x in next(originals).operands]
        with origin(node.origin), on_device(node.device):
            if isinstance(node.op, p.Gather) and is_fixed == [True, False]:
                return rewriter.lookup(*node.operands) or node
            if not isinstance(node.op, p.MatMul) or all(is_fixed) or policy.is_scripted:
                return node
            (a, b), backend = node.operands, policy.on(node.device).backend
            if is_fixed[0]:
                product = rewriter.product(swapped(b), swapped(a), backend)
                return swapped(product) if product else node
            multiplies_bytes = not backend.traits.widening_loads
            worth_packing = is_fixed[1] or (node.dtype == INT32 and multiplies_bytes)
            return (worth_packing and rewriter.product(a, b, backend)) or node

    return graph.rewrite(rule)


class _Rewriter:
    def __init__(self) -> None:
        self.decoder = Decoder()
        self._sums = cache(_sums)

    def lookup(self, table: Node, index: Node) -> Node | None:
        """Widen the rows that are looked up, and not the table."""
        if table.ndim < 2 or not table.operands or not self.decoder.decode(table):
            return None
        rows = _rows(table, ops.reshape(index, [index.spec.size]))
        return ops.reshape(rows, index.shape + table.shape[1:])

    def product(self, a: Node, b: Node, backend: Backend) -> Node | None:
        decode, (depth, columns) = self.decoder.decode, b.shape[-2:]
        if is_open(depth * columns) or columns < NARROWEST or a.dtype.itemsize > 4:
            return None
        if (right := decode(b)) is None or a.spec.size == 0:
            return None
        widens = backend.traits.widening_loads
        if widens and right.is_float:  # which its plain product keeps narrow
            return None
        bits = 16 if right.is_float else 4 if right.high - right.low < 16 else 8
        if (uncut := self._with_whole_blocks(right)) is not None:
            a, right = ops.pad(a, [0], [uncut.codes.shape[-2] - depth]), uncut
            depth = a.shape[-1]
        block = self._block(right, -2)
        left = decode(a)
        if left and not (left.is_float or right.is_float):
            both = math.gcd(block, self._block(left, -1))
            symmetric = left.zero is None and left.offset == 0 and left.high < 128
            whole = both == depth and (a.spec.kind != "f" or depth <= DEEPEST_SUM)
            by_blocks = symmetric and a.spec.kind == "f" and _is_block(both, bits)
            if whole or (by_blocks and not widens):
                panels = _panels(backend, a, columns, both < depth, of_bytes=bits == 8)
                return panels and self._of_integers(a, right, bits, both, panels)
        if a.spec.kind != "f" or not (block == depth or _is_block(block, bits)):
            return None
        panels = _panels(backend, a, columns, block < depth)
        return panels and ops.cast(
            self._of_floats(ops.cast(a, FLOAT32), right, bits, block, panels), a.dtype
        )

    def _with_whole_blocks(self, b: Coded) -> Coded | None:
        """A last partial block, filled up again. The slice that cut it short hides the blocks."""
        zero, scale = (part and _uncut(part, -2) for part in (b.zero, b.scale))
        if scale is None or (b.zero and (zero is None or zero.shape != scale.shape)):
            return None
        extra = scale.shape[-2] - b.codes.shape[-2]
        if is_open(extra):
            return None
        codes = ops.broadcast_to(ops.pad(self._once(b.codes), [0, 0], [extra, 0]), scale.shape)
        whole = replace(b, codes=codes, zero=zero, scale=scale)
        return whole if extra < self._block(whole, -2) < scale.shape[-2] else None

    def _block(self, x: Coded, axis: int) -> int:
        """How many codes along the depth share their scale and zero point."""
        runs = [self.decoder.run(part, x.codes.ndim + axis) for part in (x.zero, x.scale) if part]
        return math.gcd(x.codes.shape[axis], *runs)

    def _of_integers(self, a: Node, b: Coded, bits: int, block: int, panels: narrow.Panels) -> Node:
        is_blocked = block < a.shape[-1]
        # Blocks and nibbles have unsigned weights, whose offset goes into each block's start.
        unsigned_a = panels.mixed_signs and bits == 8 and not is_blocked
        signed_b = bits == 8 and (unsigned_a or not panels.mixed_signs)
        left = self.decoder.decode(a, UINT8 if unsigned_a else INT8)
        if left is None:  # its padding fits the codes however they are shifted
            raise AssertionError(a)
        b = b.shifted(-128, 127) if signed_b else b.shifted(0, 2**bits - 1)
        sums = self._sums(left.codes, block, INT32)
        a_scales = self._each(left.scale, block, -1)
        if is_blocked:
            a_scales = a_scales or ops.full(sums.shape, 1, FLOAT32)
            total = self._blocked(left.codes, b, bits, block, panels, sums * -b.offset, a_scales)
            return ops.cast(
                self._less_zeros(total, ops.cast(sums, FLOAT32) * a_scales, b, block), a.dtype
            )
        total = _multiply(left.codes, self._once(b.codes), bits, block, panels.width)
        b_zero = self._zero(b, block, -2)
        total = total - sums * b_zero if b_zero else total
        if a_zero := self._zero(left, block, -1):
            b_sums = ops.reduce("add", ops.cast(self._once(b.codes), INT32), [-2], keepdims=True)
            total = total - a_zero * (b_sums - b_zero * block if b_zero else b_sums)
        if a.spec.kind != "f":
            return ops.cast(total, a.dtype)
        scales = [scale for scale in (a_scales, self._each(b.scale, block, -2)) if scale]
        total = ops.cast(total, FLOAT32)
        return ops.cast(
            total * math.prod(scales[1:], start=scales[0]) if scales else total, a.dtype
        )

    def _of_floats(self, a: Node, b: Coded, bits: int, block: int, panels: narrow.Panels) -> Node:
        if not b.is_float:
            b = b.shifted(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        b = replace(b, offset=0, zero=self._zero(b, 1, -2))
        if block < a.shape[-1]:
            total = self._blocked(a, b, bits, block, panels)
        else:
            total = _multiply(a, self._once(b.codes), bits, block, panels.width)
            total = total * scale if (scale := self._each(b.scale, block, -2)) else total
        return self._less_zeros(total, self._sums(a, block, FLOAT32), b, block)

    def _blocked(
        self, a: Node, b: Coded, bits: int, block: int, panels: narrow.Panels, *a_parts: Node
    ) -> Node:
        scale = b.scale or ops.full(b.codes.shape, 1, FLOAT32)
        halves = self.decoder.decode(scale)
        scales = _every(
            self._once(halves.codes if halves and halves.is_float else scale), block, -2
        )
        return _multiply(a, self._once(b.codes), bits, block, panels.width, *a_parts, scales)

    def _less_zeros(self, total: Node, sums: Node, b: Coded, block: int) -> Node:
        """Zero points that are weights: their part is a product as deep as there are blocks."""
        if b.zero is None:
            return total
        zeros = ops.cast(_every(self._once(b.zero), block, -2), FLOAT32)
        zeros = zeros * _every(self._once(b.scale), block, -2) if b.scale else zeros
        return total - ops.matmul(sums, RowMajor()(zeros))

    def _zero(self, x: Coded, block: int, axis: int) -> Node | None:
        """The offset and the zero point together, for each block."""
        offset = ops.full(x.codes.shape, x.offset, INT32)
        zero = (x.zero + offset if x.zero else offset) if x.offset else x.zero
        return zero if block == 1 else self._each(zero, block, axis)

    def _each(self, x: Node | None, block: int, axis: int) -> Node | None:
        """What a block's elements share."""
        return x and self.decoder.once(_every(x, block, axis))

    def _once(self, b: Node) -> Node:
        """A stack of matrices without its repeats."""
        return _corner(b, self.decoder.once(b).shape[:-2] + b.shape[-2:])


def _multiply(a: Node, codes: Node, bits: int, block: int, width: int, *scales: Node) -> Node:
    """The last of any scales is b's, [blocks, columns]. The others are a's, [rows, blocks]."""
    if (bits, width) == (8, 1):  # words would only copy a column's bytes, which a look-up may share
        bits = UNPACKED
    (*rows, depth), columns, group = a.shape, codes.shape[-1], narrow.group(bits)
    # What must be copied for a last word is padded further, to a length that divides well.
    padding = -depth % (4 * group) if depth % group else 0
    blocks, words, panels = depth // block, (block + padding) // group, -(-columns // width)
    a, codes = ops.pad(a, [0], [padding]), ops.pad(codes, [0, 0], [padding, 0])
    shape = (*rows, panels, width, blocks, words, group)

    def by_rows(x: Node, *inner: int) -> Node:
        x = ops.broadcast_to(x, (*rows, blocks * math.prod(inner)))
        return ops.broadcast_to(ops.reshape(x, (*rows, 1, 1, blocks, *inner)), shape)

    def by_panels(x: Node, each: int) -> Node:
        *stack, _, _ = x.shape
        x = ops.reshape(ops.pad(x, [0], [-columns % width]), (*stack, blocks * each, panels, width))
        x = ops.move_axis(RowMajor()(ops.move_axis(x, -2, -3)), -1, -2)
        return ops.broadcast_to(ops.reshape(x, (*stack, 1, panels, width, blocks, each, 1)), shape)

    operands = [by_rows(a, words, group), by_panels(_words(codes, bits), words)]
    operands += [by_rows(x, 1, 1) for x in scales[:-1]] + [by_panels(x, 1) for x in scales[-1:]]
    total = ops.reshape(NarrowProduct(bits)(*operands), (*rows, panels * width))
    return _corner(total, (*rows, columns))


def _words(codes: Node, bits: int) -> Node:
    """[depth, columns] as [words, columns]."""
    if bits == UNPACKED:
        return codes
    dtype, group = np.dtype("int32" if codes.dtype == INT8 else "uint32"), narrow.group(bits)
    *stack, depth, columns = codes.shape
    codes = ops.reshape(
        ops.cast(codes, dtype) & 2**bits - 1, (*stack, depth // group, group, columns)
    )
    places = [[narrow.place_in_word(bits, i)] for i in range(group)]
    return ops.reduce("add", ops.binary("shl", codes, ops.constant(places, dtype)), [-2])


def _sums(a: Node, block: int, dtype: np.dtype[np.generic]) -> Node:
    blocks = ops.reshape(a, (*a.shape[:-1], a.shape[-1] // block, block))
    return ops.reduce("add", ops.cast(blocks, dtype), [-1])


def _every(x: Node, block: int, axis: int) -> Node:
    """The first element of each block along an axis."""
    axis += x.ndim
    outer, inner = (*x.shape[:axis], x.shape[axis] // block), x.shape[axis + 1 :]
    return ops.reshape(
        _corner(ops.reshape(x, (*outer, block, *inner)), (*outer, 1, *inner)), outer + inner
    )


def _corner(x: Node, shape: Shape) -> Node:
    return x if shape == x.shape else p.Slice((0,) * x.ndim, shape, (1,) * x.ndim)(x)


def _uncut(x: Node, axis: int) -> Node | None:
    """x, but for a slice that has cut off the end of an axis, which is counted from the last."""

    def resized(like: Node) -> Shape:
        return (*x.shape[:axis], like.shape[axis], *x.shape[axis:][1:])

    match x:
        case Node(p.Slice(starts, _, steps), [whole]) if (starts[axis], steps[axis]) == (0, 1):
            return (
                p.Slice(starts, resized(whole), steps)(whole) if resized(whole) != x.shape else None
            )
        case Node(p.Transpose(perm), [source]):
            return (inner := _uncut(source, perm[axis] - x.ndim)) and x.op(inner)
        case Node(p.Cast(), [source]):
            return (inner := _uncut(source, axis)) and x.op(inner)
        case Node(p.Broadcast() | p.Reshape(), [source]) if source.shape[axis:] == x.shape[axis:]:
            return (inner := _uncut(source, axis)) and type(x.op)(resized(inner))(inner)  # type: ignore[call-arg]
    return None


def _is_block(length: int, bits: int) -> bool:
    return SHORTEST_BLOCK <= length <= DEEPEST_SUM and length % narrow.group(bits) == 0


def _panels(
    backend: Backend, a: Node, columns: int, is_blocked: bool, of_bytes: bool = False
) -> narrow.Panels | None:
    panels = backend.narrow_panels(columns, is_blocked, of_bytes)
    return panels and panels._replace(
        width=decide(
            "panel", panels.width, panels.widths, lambda: f"{a.spec} @ {columns} columns of codes"
        )
    )


def _rows(x: Node, index: Node) -> Node:
    """`x[index]`, looked up as early as the steps that make x allow."""
    shape = (*index.shape, *x.shape[1:])
    match x:
        case Node(p.Broadcast(), [source]) if source.shape[0] == 1 != x.shape[0]:
            return ops.broadcast_to(source, shape)
        case Node(p.Broadcast() | p.Reshape(), [source]) if source.shape[:1] == x.shape[:1]:
            return replace(x.op, shape=shape)(_rows(source, index))  # type: ignore[type-var]
        case Node(p.Slice(starts, _, steps), [source]) if (
            source.shape[0] == x.shape[0] and steps[0] == 1
        ):
            return p.Slice(starts, shape, steps)(_rows(source, index))
        case Node(op, operands) if isinstance(op, p.Elementwise) or (
            isinstance(op, p.Concat) and op.axis
        ):
            return op(*[_rows(operand, index) for operand in operands])
    return ops.gather(x, index)
