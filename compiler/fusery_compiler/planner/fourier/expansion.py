"""`Fourier` nodes as complex transforms, which for real ones of even length are half as long."""

import math

from fusery.graph import Node, complexes, ops, origin
from fusery.graph.primitives import Concat, Fourier
from fusery.graph.spec import accumulator
from fusery_compiler.passes import Pass
from fusery_compiler.passes.complex_math import Parts
from fusery_compiler.passes.constants import is_splat
from fusery_compiler.planner.fourier import tables
from fusery_compiler.planner.fourier.passes import Transform, in_order, side_by_side
from fusery_compiler.planner.internal import RowMajor


def _expanded(node: Node) -> Node:
    op = node.op
    if not isinstance(op, Fourier):
        return node
    with origin(node.origin):
        x = ops.cast(node.operands[0], accumulator(node.dtype))
        shape = x.shape if op.fn == "rfft" else x.shape[:-1]
        shape = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])
        if op.fn == "rfft":
            result = _of_reals(ops.reshape(x, shape), op.scale)
        elif op.fn == "irfft":
            result = _to_reals(_parts(x, shape), op.size, op.scale)
        else:
            result = Transform(-1 if op.fn == "fft" else 1, op.scale)(_parts(x, shape))
        return ops.cast(ops.reshape(result, node.shape), node.dtype)


def _parts(pairs: Node, shape: tuple[int, int, int]) -> Parts:
    """Parts that were put together only for this are taken as they were."""
    if pairs.op != Concat(pairs.ndim - 1):
        return Parts.of(ops.reshape(pairs, (*shape, 2)))
    re, im = (ops.reshape(x, shape) for x in pairs.operands)
    return Parts(re, im, is_real=is_splat(pairs.operands[1], 0))


def _between(z: Parts, start: int, stop: int | None, step: int = 1) -> Parts:
    return z.each(lambda x: ops.slice_axis(x, 1, start, stop, step))


def _with_real_start(z: Parts) -> Parts:
    return Parts(z.re, ops.select(ops.compare("eq", ops.iota(z.im.shape, 1), 0), 0, z.im))


def _untangled(z: Parts, first: int, size: int, sign: int) -> Parts:
    """Between the spectrum of a real signal, and that of its even + i * odd samples: terms `first`
    up to half the size, each from one of z and its mirror image."""
    half = size // 2
    a, b = _between(z, first, half), _between(z, half - first, 0, -1)
    k = ops.iota((1, half - first, 1), 1) + first
    turn = tables.roots(k, size, z.re.dtype)
    own, mirrored, crossed = 1 - turn.im, 1 + turn.im, turn.re * sign

    def imaginary(x: Node) -> Node:  # which the first and the last term lack
        return x if first else ops.select(ops.compare("eq", k, 0), 0, x)

    re = own * a.re + mirrored * b.re - imaginary(crossed * (a.im + b.im))
    return Parts(re, imaginary(own * a.im - mirrored * b.im) + crossed * (a.re - b.re))


def _of_reals(x: Node, scale: float) -> Node:
    before, size, after = x.shape
    half = size // 2
    if size % 2:
        whole = Transform(-1, scale)(Parts(x, ops.full_like(x, 0), is_real=True))
        return side_by_side(_with_real_start(_between(Parts.of(in_order(whole)), 0, half + 1)), 1)
    samples = Parts.of(ops.move_axis(ops.reshape(x, (before, half, 2, after)), 2, 3))
    z = Parts.of(in_order(Transform(-1, scale / 2)(samples)))
    zeroth = _between(z, 0, 1)
    first, last = (
        complexes.paired(x * 2, ops.full_like(x, 0))
        for x in (zeroth.re + zeroth.im, zeroth.re - zeroth.im)
    )
    inner = [side_by_side(_untangled(z, 1, size, -1), 1)] if half > 1 else []
    return RowMajor()(ops.concat([first, *inner, last], 1))


def _to_reals(z: Parts, size: int, scale: float) -> Node:
    if size % 2 == 0:
        return ops.move_axis(Transform(1, scale)(_untangled(z, 0, size, 1)), 3, 2)
    z = _with_real_start(z)
    if size > 1:
        mirrored = _between(z, size // 2, 0, -1)
        z = Parts(ops.concat([z.re, mirrored.re], 1), ops.concat([z.im, -mirrored.im], 1))
    return Parts.of(Transform(1, scale)(z)).re


expand_transforms = Pass("expand_transforms", lambda graph: graph.rewrite(_expanded))
