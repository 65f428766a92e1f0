"""The arrays, numbers and axes that a call is made of, each drawn through Hypothesis."""

import functools
import math

import numpy as np
from hypothesis import strategies as st

FLOATS = ("float64", "float32", "float16")
INTEGERS = ("int64", "uint8", "int8", "int32", "uint64", "uint32", "int16", "uint16")
DTYPES = (*FLOATS, *INTEGERS, "bool", *FLOATS, "int64", "bool")  # the usual ones twice
COMPLEX = ("complex128", "complex64")
WITH_COMPLEX = (*COMPLEX * 4, "float64", "float32", "int64", "float16", "bool")

_below = functools.cache(lambda count: st.integers(0, count - 1))
_bytes = functools.cache(lambda count: st.binary(min_size=count, max_size=count))


class Code(str):
    """Python source, which goes into the call as it is."""


class Argument:
    """A Python number that the traced function is passed, not one in its text."""

    def __init__(self, value):
        self.value = value


@functools.cache
def palette(dtype, wildness):
    """Tame values; from 1, NaN, infinities and huge integers too; from 2, extreme floats too."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([True, False])
    if dtype.kind == "c":
        parts = palette(np.finfo(dtype).dtype.name, wildness)
        pairs = [
            (x, parts[(3 * i + shift) % len(parts)])
            for shift in (2, 1, 8)
            for i, x in enumerate(parts)
        ]
        return np.array([*pairs, (0, 0)], parts.dtype).view(dtype)[:, 0]
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        tame = [1, 0, 2, -1, 0.5, 3, -2.5, 0.1, 7, -0.3]
        wild = [np.nan, np.inf, -np.inf, -0.0, 200, 0.001]
        extreme = [limits.max, limits.min, limits.smallest_subnormal, limits.max**0.75]
    else:
        limits = np.iinfo(dtype)
        tame = [1, 0, 2, 3, 5, 7] + [-1, -4] * (dtype.kind == "i")
        wild, extreme = [limits.max, limits.min, limits.max - 1, limits.max // 5], []
    return np.array(tame + wild * (wildness > 0) + extreme * (wildness > 1), dtype)


class Draws(dict):
    """The arguments drawn so far, by parameter, and the means to draw those that fit them."""

    def __init__(self, draw, wildness, dtypes=DTYPES):
        self.draw, self.wildness, self.dtypes = draw, wildness, dtypes

    def pick(self, *options):
        """One of the options. A function among them is called, so that it draws only if picked."""
        option = options[self.draw(_below(len(options)))]
        return option() if callable(option) and not isinstance(option, np.ufunc) else option

    def between(self, low, high):
        return low + self.draw(_below(max(high - low, 0) + 1))

    def flag(self):
        return self.pick(False, True)

    def rarely(self):
        return self.between(0, 11) == 7

    def size(self):
        return self.pick(3, 2, 1, 4, 2, 0, 3, 5)

    def shape(self, *ranks):
        return tuple(self.size() for _ in range(self.pick(*ranks or (1, 2, 0, 3, 1, 2))))

    def dtype(self):
        return self.pick(*self.dtypes)

    def among(self, values, shape):
        """An array of some of the values. One draw makes it all, which is far quicker."""
        places = np.frombuffer(self.draw(_bytes(math.prod(shape))), np.uint8) % len(values)
        return np.asarray(values)[places].reshape(shape)

    def array(self, shape=None, dtype=None):
        values = palette(dtype or self.dtype(), self.between(0, self.wildness))
        return self.among(values, self.shape() if shape is None else shape)

    def ranked(self, *ranks):
        """An array of one of these ranks, but for the odd one of any."""
        return self.array(None if self.rarely() else self.shape(*ranks))

    def like(self, shape=None):
        """An array that often has the dtype of the first, and by default has its shape."""
        shape = self.x.shape if shape is None else shape
        return self.array(shape, self.pick(self.x.dtype.name, self.dtype))

    def number(self):
        number = self.pick(2, 0.5, 0, -1, 1, 3, -1.5, True, 300, -0.0, np.inf, np.nan, 2**53 + 1)
        if COMPLEX[0] in self.dtypes:
            number = self.pick(number, number, 1j, 0.5 - 2j)
        return self.passed(number)

    def passed(self, number):
        return Argument(number) if type(number) is not bool and self.flag() else number

    def narrowed(self, shape):
        """A shape that broadcasts to the one given."""
        sizes = [self.pick(size, size, 1) for size in shape]
        return self.shape() if self.rarely() else tuple(sizes[self.pick(0, 0, 1, 3) :])

    def operand(self, shape=None):
        """An array or number that broadcasts to a shape, by default that of the first array."""
        if not self.between(-3, 0):
            return self.number()
        return self.like(self.narrowed(self.x.shape if shape is None else shape))

    def mask(self):
        return self.array(self.narrowed(self.x.shape), "bool")

    def indices(self, size, shape=None, negative=True):
        reach = size + 2 * self.rarely()
        values = [*range(reach), *range(-reach, 0)] if negative or self.rarely() else range(reach)
        dtype = self.pick("int64", "int8", "int32", "int64" if negative else "uint8")
        return self.among(list(values) or [0], self.shape() if shape is None else shape).astype(
            dtype
        )

    def position(self, size):
        return self.pick(size, -size - 1) if self.rarely() else self.between(-size, size - 1)

    def axis(self, extra=0):
        return self.position(self.x.ndim + extra)

    def distinct_axes(self, count, ndim=None):
        ndim = self.x.ndim if ndim is None else ndim
        left = list(range(ndim))
        chosen = [left.pop(self.between(0, len(left) - 1)) if left else 0 for _ in range(count)]
        return tuple(axis - ndim * self.flag() for axis in chosen)

    def axes(self):
        return self.pick(self.axis, None, lambda: self.distinct_axes(self.between(0, self.x.ndim)))

    def length(self, axis=None):
        """The size of the first array along `axis=`, or along a default for it."""
        axis = self.get("axis", axis)
        fits = isinstance(axis, int) and -self.x.ndim <= axis < self.x.ndim
        return self.x.shape[axis] if fits else self.x.size

    def resized(self, axis):
        """The shape of the first array, with another size along one axis."""
        chosen = (axis, axis + self.x.ndim) if isinstance(axis, int) else range(self.x.ndim)
        return tuple(self.size() if i in chosen else n for i, n in enumerate(self.x.shape))

    def reshaped(self):
        sizes = [*self.x.shape, 1]
        shape = [sizes[axis] for axis in self.distinct_axes(len(sizes), len(sizes))]
        return self.pick(tuple(shape), (-1, *shape[2:]), -1, self.x.size, self.shape)

    def slice(self):
        start, stop = (self.pick(None, lambda: self.between(-6, 6)) for _ in range(2))
        return slice(start, stop, self.pick(None, -1, 2, -2))

    def key(self):
        """An index into the first array, of any kind."""
        shape, items = self.shape(1, 0, 2), []
        for size in self.x.shape[: self.between(0, 3)]:
            items += self.pick([], [], [], [], [None], [...], [True])
            basic = functools.partial(self.position, size)
            advanced = functools.partial(self.indices, size, self.narrowed(shape))
            mask = self.array((size,), "bool")
            items.append(self.pick(basic, self.slice, advanced, self.slice, mask.tolist, advanced))
        return tuple(items)

    @property
    def x(self):
        """The first array among the arguments."""
        return next(arrays_in(list(self.values())), np.zeros(()))


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)
