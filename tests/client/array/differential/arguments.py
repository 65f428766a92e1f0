"""Strategies for arguments that must fit the others. Each takes the `Draws` so far."""

import contextlib
import itertools

import numpy as np

from tests.client.array.differential.calls import LEFT_OUT, Keywords
from tests.client.array.differential.values import DTYPES, INTEGERS, Code, Draws

_BINARY = "+ - * / // % ** << >> & | ^ < <= > >= == !="
_IN_PLACE = "add sub mul truediv mod pow or lshift"
_METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf hazen weibull
    closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased"""
_CODES = set("?bBhHiIlLefd->")


def _signature(ufunc):
    return lambda c: c.pick(*[loop for loop in ufunc.types if set(loop) <= _CODES])


def for_ufunc(ufunc):
    takes_floats = any("d" in loop[: ufunc.nin] for loop in ufunc.types)

    def first(c):
        return c.array(dtype=None if takes_floats or c.rarely() else c.pick(*INTEGERS, "bool"))

    def exponent(c):
        return c.pick(c.operand, c.array(c.narrowed(c.x.shape), c.pick(*INTEGERS)))

    second = exponent if ufunc is np.ldexp else Draws.operand
    return {"x": first, "x1": first, "x2": second, "signature": _signature(ufunc)}


def _seldom(*options):
    return lambda c: c.pick(*options) if c.rarely() else LEFT_OUT


def for_product(second):
    return {
        "x1": lambda c: c.ranked(2, 1, 3),
        "x2": second,
        "axes": _seldom([(-2, -1)] * 3, [(0,), (0,)], [(-2, -1), (-1,), (-1,)]),
        "axis": _seldom(0, -1),
        "keepdims": _seldom(True),
        "signature": _signature(np.matmul),
    }


def operator(c):
    binary = _BINARY.split()
    forms = [f"a {symbol} b" for symbol in binary] + [f"b {symbol} a" for symbol in binary]
    in_place = [f"a.__i{name}__(b)" for name in _IN_PLACE.split()]
    return Code(f"lambda a, b: {c.pick(*forms, *in_place, '-a', '+a', '~a', 'abs(a)')}")


def assigned(c, key):
    try:
        return c.operand(c.x[key].shape)
    except IndexError:
        return c.number()


def accumulated(c):
    """For ufunc.at, in which NumPy rounds huge numbers, and may crash when it broadcasts."""
    with contextlib.suppress(IndexError):
        if c.flag():
            return c.like(c.pick(c.x[c["indices"]].shape, ()))
    return c.passed(c.pick(2, 0.5, -1))


def segments(c):
    return c.indices(c.length(0), (c.size(),), negative=False).tolist()


def several(c):
    return [c.array(c.shape(1, 0, 2)) for _ in range(c.between(1, 3))]


def square(c):
    size = c.size()
    return c.array(c.pick((size, size), (size, size), (size,) * 3, (5, size), c.shape))


def matrices(c, square=True, lean=0):
    """Mostly a stack of them. With a `lean` towards the diagonal, they are regular."""
    size = c.size()
    shape = (*c.shape(0, 0, 1, 2), size, size if square else c.size())
    if c.rarely():
        return c.array(c.shape(0, 1))
    values = c.among(np.array([0, 1, 2, 3, 0.5, 1.25, -1, -2.5]), shape) + lean * np.eye(
        *shape[-2:]
    )
    if np.dtype(dtype := c.dtype()).kind == "c":
        return (values + 1j * c.among(np.array([0, 1, -0.5]), shape)).astype(dtype)
    return abs(values).astype("uint8") if c.rarely() else values.astype(c.pick(*_LINALG))


_LINALG = "float64", "float32", "float64", "int32", "float32", "float64", "float16"


def regular(c):
    return matrices(c, lean=20)


def full_rank(c):
    return matrices(c, square=False, lean=20)


def right_side(c):
    rows = c.x.shape[-2:-1] or (2,)
    shape = c.pick(rows, (*rows, c.size()), (*c.narrowed(c.x.shape[:-2]), *rows, 2))
    return c.among(np.arange(-2, 4), shape).astype(c.pick(c.x.dtype, *_LINALG))


def conditions(c):
    shape = c.shape()
    return [c.array(shape, None if c.rarely() else "bool") for _ in range(c.between(1, 3))]


def pieces(c):
    return [c.array(c.x.shape, "bool") for _ in range(c.between(1, 2))]


def functions(c):
    bodies = ("t * n * scale", "abs(t)", "np.where(t > 1, t, n)", "t + t")
    bodies += ("t - t.max()", "t[::-1]", "t * len(t)") * c.rarely()
    count = len(c["condlist"]) + c.between(0, 1)
    options = [Code(f"lambda t, n=1, scale=1: {body}") for body in bodies]
    return [c.pick(*options, c.number, c.number) for _ in range(count)]


def shares(whole):
    def strategy(c):
        values = [whole * share for share in (0.5, 0, 1, 0.25, 0.3, 0.875)]
        array = c.among(values, c.pick((3,), (), (2, 1))).astype(c.pick("float64", "float32"))
        return whole * 2 if c.rarely() else c.pick(c.passed(c.pick(*values)), array, values[:2])

    return strategy


def method(c):
    return c.pick(*_METHODS.split())


def observed(c, values):
    """One of the values for each observation of np.cov."""
    by_rows = c.get("rowvar", True) or c.x.ndim < 2
    return c.among(values, c.x.shape[-1:] if by_rows else c.x.shape[:1])


def ascending(c):
    return np.sort(c.array((c.size(),)))


def knots(c):
    x = ascending(c)
    return x[~np.isnan(x)]


def period(c):
    """One in which the knots have one order: NumPy sorts them in a way that may not be stable."""
    length = c.pick(2.75, -4.25, None, 0)
    if length:
        finite = np.isfinite(c["xp"]).all()
        if not finite or len(set(c["xp"].astype(float) % abs(length))) < c["xp"].size:
            return LEFT_OUT
    return length


def bins(c):
    return c.pick(4, 1, 3, lambda: knots(c), [-1, 0.5, 2, 7], 0, [2, 1])


def small_weights(c):
    """NumPy subtracts running sums of them, so that a huge one would spoil the other bins."""
    return c.among([1, 0, 2, 0.5, 3], c.x.shape).astype(c.dtype())


def limits(c):
    low, high = c.pick((0, 4), (-1.5, 3.0), (2.0, 2.0), (0.1, 0.5), (3, 1), (0, np.inf))
    return c.passed(low), c.passed(high)


def factor(c):
    """What the first array can be multiplied by, as a matrix."""
    return c.like(c.x.shape[-1:] if c.flag() else c.shape(0, 0, 1) + c.x.shape[-1:] + (c.size(),))


def contraction(c):
    count = c.between(0, c.x.ndim)
    return c.pick(count, (c.distinct_axes(count), tuple(range(count))))


def contracted(c):
    axes = c.get("axes", 2)
    axes = range(-min(axes, c.x.ndim), 0) if isinstance(axes, int) else axes[0]
    return c.like(tuple(c.x.shape[axis] for axis in axes) + c.shape(0, 1))


def chain(c):
    # NumPy promotes pair by pair in an order of its choice, so they have one dtype.
    sizes, dtype = [c.size() for _ in range(c.pick(4, 3, 5, 2))], c.dtype()
    shapes = list(itertools.pairwise(sizes))
    shapes[0], shapes[-1] = shapes[0][c.flag() :], shapes[-1][: 2 - c.flag()]
    return [c.among(np.array([1, 0, 2, 3, 0.5]).astype(dtype), shape) for shape in shapes]


def einsum(c):
    sizes = {label: c.size() for label in "ijk."}
    terms = ["ij", "jk", "i", "kj", "ii", "ijk", ".j", "", "k"]
    inputs = [c.pick(*terms) for _ in range(c.between(1, 3))]
    labels = [label for label in sizes if label in "".join(inputs)]
    output = "".join(label for label in labels[:: c.pick(1, -1)] if label == "." or c.flag())
    subscripts = ",".join(inputs) + c.pick(f"->{output}", "")
    dtype = c.dtype()
    arrays = [c.array([sizes[x] for x in term], c.pick(dtype, dtype, c.dtype)) for term in inputs]
    return [subscripts.replace(".", "..."), *arrays]


def sections(c):
    return c.pick(1, 2, 3, [1], [1, 3], [3, -1, 9], [], 0)


def joinable(axis):
    def strategy(c):
        first = c.array()
        shapes = [[c.size() if i == axis else n for i, n in enumerate(first.shape)] for _ in "ab"]
        rest = [c.array(shape, c.pick(first.dtype.name, c.dtype)) for shape in shapes]
        return [first, *rest[: c.between(0, 2)], *[c.pick(2, 0.5, 300)] * (not first.ndim)]

    return strategy


def blocks(c):
    rows, columns = c.shape(2), c.shape(2)
    grid = [[c.array((m, n)) for n in columns] for m in rows]
    return c.pick(grid, grid[0], [c.array(c.shape(1)), 2], c.array, [grid[0], grid[1][0]], [])


def places(c):
    size = c.length()
    mask = Code(f"np.array({c.array((size,), 'bool').tolist()}, bool)")
    listed = c.indices(size, (c.size(),)).tolist()
    return c.pick(c.position(size), listed, c.slice, mask)


def repeats(c):
    return c.pick(c.size, c.among([1, 0, 2], (c.length(),)).tolist(), [2], -1)


def along(c):
    axis = c.get("axis", -1)
    return c.indices(c.length(-1), c.shape(1) if axis is None else c.resized(axis))


def same_width(c):
    return c.pick(*[name for name in DTYPES if np.dtype(name).itemsize == c.x.itemsize], c.dtype)


def spacings(c):
    def spacing(size):
        coordinates = c.among([0, 1, 3, 5, 9, 4, 100, 7], (size,)).astype(c.dtype())
        return c.pick(c.passed(c.pick(2, 0.5, -1)), coordinates, np.arange(size)[::-1].astype("u4"))

    axes = c.get("axis")
    axes = range(c.x.ndim) if axes is None else np.atleast_1d(axes)
    sizes = [c.x.shape[axis] if abs(axis + 0.5) < c.x.ndim else 2 for axis in axes]
    return [spacing(size) for size in sizes[: c.pick(3, 3, 1, 0)]]


def _for_modes(modes, strategy):
    return lambda c: strategy(c) if c.get("mode", "constant") in modes or c.rarely() else LEFT_OUT


def _sides(c, value):
    """One value for all sides, for each side, or for each side of each axis."""
    each = tuple((value(), value()) for _ in c.x.shape)
    return c.pick(value, lambda: (value(), value()), each or value)


_MIRRORS, _STATISTICS = ("reflect", "symmetric"), ("maximum", "minimum", "mean", "median")
PADDING = {
    "pad_width": lambda c: _sides(c, lambda: c.pick(1, 0, 2, 7)),
    "mode": lambda c: c.pick(
        "constant", "edge", "wrap", "linear_ramp", *_MIRRORS * 2, *_STATISTICS
    ),
    "kwargs": Keywords(
        constant_values=_for_modes(["constant"], lambda c: _sides(c, c.number)),
        end_values=_for_modes(["linear_ramp"], lambda c: _sides(c, lambda: c.pick(0, 2, 5))),
        stat_length=_for_modes(_STATISTICS, lambda c: _sides(c, lambda: c.pick(1, 2, 9))),
        reflect_type=_for_modes(_MIRRORS, lambda c: c.pick("odd", "even", "odd")),
    ),
}


def condition(c):
    return c.array((c.size(),), c.pick("bool", c.dtype))
