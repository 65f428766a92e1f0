"""Interpolation, one axis at a time, with places that are rounded as PyTorch rounds them."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusery.errors import UnsupportedError
from fusery.graph import Node, ops, sampling
from fusery.graph.axes import along, repeat
from fusery.graph.composites import clip
from fusery.graph.interpreter import evaluate
from fusery.graph.matrices import as_column
from fusery.graph.ops import widen
from fusery.graph.spec import FLOAT32, FLOAT64, INT64, DType
from fusery.sizes import is_open
from fusery.torch.call import Call, differentiated_as, pulled_back, rule

_NEAREST = [
    f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]
_MIXED = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_MIXED += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


@dataclass(frozen=True)
class _Axis:
    index: int
    old: int
    new: int
    scale: float | None  # as the user gave it

    def step(self, dtype: DType, aligned: bool = False) -> Node:
        """How far apart in the input two neighbours of the result are."""
        if self.scale and not aligned:
            return ops.constant(1 / self.scale, dtype)
        old, new = self.old - aligned, self.new - aligned
        if is_open(old) or is_open(new):
            return ops.constant(old, dtype) / ops.binary("max", ops.constant(new, dtype), 1)
        return ops.constant(dtype.type(old) / dtype.type(new) if new else 0, dtype)

    def counted(self, dtype: DType) -> Node:
        return ops.cast(ops.iota([self.new], 0), dtype)

    def take(self, x: Node, places: Node) -> Node:
        return ops.take(x, clip(ops.cast(places, INT64), 0, self.old - 1), self.index)


def _nearest(x: Node, axis: _Axis, exact: bool, by_sizes: Node) -> Node:
    """Some kernels, and every backward one, ignore a scale that keeps or doubles the size."""
    for times in (1, 2, 4, 8):
        if axis.new == axis.old * times and axis.scale in (None, times):
            return repeat(x, axis.index, times)
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    counted = axis.counted(dtype)
    places = whole = ops.cast((counted + 0.5 * exact) * axis.step(dtype), FLOAT32)
    if exact or not axis.scale or int(axis.scale) not in (1, 2):
        return axis.take(x, places)
    for times in (1, 2):
        is_multiple = ops.compare("eq", ops.constant(axis.new), axis.old * times)
        whole = ops.select(is_multiple, axis.counted(FLOAT32) / times, whole)
    return differentiated_as(axis.take(x, whole), axis.take(x, ops.select(by_sizes, whole, places)))


def _goes_by_sizes(image: torch.Tensor, sizes: Sequence[int]) -> Node:
    """Whether PyTorch picks such a kernel: for channels that lie last, or for a small image."""
    is_last = len(sizes) > 1 and all(
        map(statically_known_true, [image.stride(1) == 1, image.shape[1] > 3])
    )
    is_small = ops.compare("le", ops.constant(sum(sizes)), 128) & (len(sizes) == 2)
    return is_small | is_last


def _mixed(x: Node, axis: _Axis, aligned: bool, cubic: bool) -> Node:
    if axis.new == axis.old and not (cubic and axis.scale):
        return x
    step, counted = axis.step(x.dtype, aligned), axis.counted(x.dtype)
    places = counted * step if aligned else (counted + 0.5) * step - 0.5
    places = places if cubic else ops.binary("max", places, 0)
    base = ops.binary("min", ops.unary("floor", places), axis.old - 1)
    share = clip(places - base, 0, 1)
    weights = (
        enumerate(sampling.cubic_weights(share), -1) if cubic else enumerate([1 - share, share])
    )
    first, *rest = (
        axis.take(x, base + offset) * along(weight, axis.index, x.ndim)
        for offset, weight in weights
    )
    return sum(rest, first)


def _smoothed(x: Node, axis: _Axis, aligned: bool, cubic: bool) -> Node:
    """The filter widens by as much as the axis shrinks."""
    if axis.new == axis.old:
        return x
    fixed = replace(axis, old=operator.index(axis.old), new=operator.index(axis.new))
    step = evaluate([fixed.step(x.dtype, aligned)], {})[0].item()
    width = max(step, 1)
    reach = width * (2 if cubic else 1)
    centres = as_column((axis.counted(x.dtype) + 0.5) * step)
    first = ops.binary("max", ops.unary("trunc", centres - reach + 0.5), 0)
    places = first + ops.cast(ops.iota([2 * math.ceil(reach) + 1], 0), x.dtype)
    d = ops.unary("abs", (places - centres + 0.5) / width)
    weights = ops.select(ops.compare("lt", d, 1), 1 - d, 0)
    if cubic:
        far = ops.select(ops.compare("lt", d, 2), -0.5 * (((d - 5) * d + 8) * d - 4), 0)
        weights = ops.select(ops.compare("lt", d, 1), (1.5 * d - 2.5) * d * d + 1, far)
    weights = ops.select(ops.compare("lt", places, axis.old), weights, 0)
    totals = ops.reduce("add", weights, [1], keepdims=True)
    weights /= ops.select(ops.compare("eq", totals, 0), 1, totals)
    weights = ops.reshape(weights, weights.shape + (1,) * (x.ndim - axis.index - 1))
    return ops.reduce("add", axis.take(x, places) * weights, [axis.index + 1])


def _resized(op: Call, x: Node, sizes: Sequence[int], settings: Sequence[Any]) -> Node:
    """The settings are whether corners are aligned, where that applies, and then the scales."""
    name = op.name
    is_nearest = "nearest" in name
    if not is_nearest and x.spec.kind != "f":
        raise UnsupportedError("it mixes floats only", hint="call .float() first")
    scales = settings[-len(sizes) :]
    for index in reversed(range(2, x.ndim)):
        axis = _Axis(index, x.shape[index], sizes[index - 2], scales[index - 2])
        if is_nearest:
            x = _nearest(x, axis, "exact" in name, _goes_by_sizes(op.example(0), sizes))
        else:
            mix = _smoothed if "_aa" in name else _mixed
            x = mix(widen(x), axis, settings[0], "cubic" in name)
    return x


@rule(*(f"{name}.default" for name in _NEAREST + _MIXED))
def upsample(op: Call, x: Node, sizes: Sequence[int], *settings: Any) -> Node:
    return _resized(op, x, sizes, settings)


@rule(*(f"{name}.vec" for name in _NEAREST + _MIXED))
def upsample_by_either(op: Call, x: Node, sizes: Sequence[int] | None, *settings: Any) -> Node:
    scales = settings[-1] or [None] * (x.ndim - 2)
    return _resized(op, x, sizes or op.shape[2:], [*settings[:-1], *scales])


@rule(*(f"{name}_backward" for name in _NEAREST + _MIXED))
def upsample_backward(
    op: Call, grad: Node, sizes: Sequence[int], shape: Sequence[int], *settings: Any
) -> Node:
    zeros = ops.broadcast_to(op.wide(0), shape)
    return pulled_back(lambda x: _resized(op, x, sizes, settings), grad, zeros)[0]


@rule("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(op: Call, x: Node, grid: Node, mode: int, padding: int, aligned: bool) -> Node:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sampling.grid_sample(widen(x), widen(grid), modes[mode], paddings[padding], aligned)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(op: Call, grad: Node, x: Node, grid: Node, *settings: Any) -> list[Node]:
    return pulled_back(lambda a, b: grid_sample(op, a, b, *settings[:3]), grad, x, grid)
