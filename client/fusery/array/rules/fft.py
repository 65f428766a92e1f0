"""np.fft."""

import functools
import math
import operator
from typing import Any

import numpy as np

from fusery.array.convert import Axes, asarray, axes_of, integers
from fusery.array.rules.creation import count_to
from fusery.array.rules.joining import roll
from fusery.array.sizing import size_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor, traced
from fusery.graph import fourier, ops
from fusery.graph.node import Node
from fusery.graph.primitives import Pairs
from fusery.graph.spec import FLOAT64, accumulator, kind_of

_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # the power of n that divides fft


def _along(
    fn: str, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, back: Any = None
) -> Node:
    """`back` says whether it is scaled as an inverse, if its name does not."""
    x = asarray(a)
    (axis,) = axes_of(operator.index(axis), x.ndim)
    length = x.shape[axis]
    size = operator.index((2 * length - 2 if fn == "irfft" else length) if n is None else n)
    if size < 1:
        raise ValueError(f"a transform takes a length of 1 or more, not {size}")
    if norm not in _NORMS:
        raise ValueError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    is_back = fn.startswith("i") if back is None else back
    scale = 1 / math.pow(size, 1 - _NORMS[norm] if is_back else _NORMS[norm])
    dtype = accumulator(x.dtype) if kind_of(x.dtype) in "fc" else FLOAT64
    if fn == "rfft":
        if dtype.kind == "c":
            raise TypeError("it takes real numbers")
        floats = ops.cast(x.node, dtype)
    else:
        floats = Pairs()(ops.cast(x.node, np.promote_types(dtype, np.complex64)))
    result = fourier.transform(fn, floats, axis, size, scale)
    if fn != "irfft":
        return Pairs()(result)
    return ops.cast(result, x.dtype) if x.dtype == np.float16 else result


def _one_axis(fn: str, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Node:
    return _along(fn, a, n, axis, norm)


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Node:
    return _along("irfft", np.conjugate(asarray(a)), n, axis, norm, back=False)


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    return Tensor(_along("rfft", a, n, axis, norm, back=True)).conj()


def _many_axes(fn: str, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """A real transform is along the last of the axes, and complex ones along the others."""
    x = asarray(a)
    axes = integers(range(-(x.ndim if s is None else len(s)), 0) if axes is None else list(axes))
    if s is not None and len(s) != len(axes):
        raise ValueError("s and axes must have one length")
    sizes: list[Any] = [None] * len(axes) if s is None else list(s)
    for i, axis in enumerate(axes):
        length = x.shape[ops.normalize_axis(axis, x.ndim)]
        if s is None:
            sizes[i] = 2 * length - 2 if (fn, i) == ("irfft", len(axes) - 1) else length
        elif sizes[i] is not None and operator.index(sizes[i]) == -1:
            sizes[i] = length
    steps = [(fn.replace("r", ""), size, axis) for size, axis in zip(sizes, axes)]
    if "r" in fn:
        steps[-1] = fn, sizes[-1], axes[-1]
    for name, size, axis in steps if fn == "irfft" else reversed(steps):
        x = Tensor(_along(name, x, size, axis, norm))
    return x


def _two_axes(fn: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    return _many_axes(fn, a, s, axes, norm)


for _fn in ("fft", "ifft", "rfft", "irfft"):
    for _suffix, _rule in (("", _one_axis), ("2", _two_axes), ("n", _many_axes)):
        implements(getattr(np.fft, _fn + _suffix))(functools.partial(_rule, _fn))


def _count(n: Any) -> int:
    if asarray(n).dtype.kind not in "iu":
        raise ValueError("n must be an integer")
    return size_of(n)


@implements(np.fft.fftfreq, creates=True)
def fftfreq(n: Any, d: Any = 1.0) -> Any:
    size = _count(n)
    steps = count_to(size)
    return np.where(steps < (size + 1) // 2, steps, steps - size) * (1.0 / (traced(size) * d))


@implements(np.fft.rfftfreq, creates=True)
def rfftfreq(n: Any, d: Any = 1.0) -> Any:
    size = _count(n)
    return count_to(size // 2 + 1) * (1.0 / (traced(size) * d))


def _shift(sign: int, x: Any, axes: Axes = None) -> Node:
    tensor = asarray(x)
    chosen = integers(range(tensor.ndim) if axes is None else axes)
    node = tensor.node
    for axis in chosen:
        node = roll(node, sign * (tensor.shape[axis] // 2), axis)
    return node


implements(np.fft.fftshift, no_axes="array")(functools.partial(_shift, 1))
implements(np.fft.ifftshift, no_axes="array")(functools.partial(_shift, -1))
