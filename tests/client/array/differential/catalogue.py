"""The functions to test, by name, and the strategies that most of their parameters share."""

import inspect

from tests.client.array.differential.calls import Subject
from tests.client.array.differential.values import FLOATS, Draws

SUBJECTS = {}
EXACT = {}
ANY_ZERO = {"signed_zeros": False}  # it chooses among equal elements
ROUNDS = {"rounds": True}
SUMS = {"rounds": True, "sums": True, **ANY_ZERO}
TRANSFORMS = SUMS | {"wild": False}  # an infinity spreads as the algorithm happens to have it
FACTORS = {"rounds": True, "normwise": True, **ANY_ZERO}
VECTORS = {"any_signs": True, **FACTORS}


def add(names, traits=EXACT, /, **strategies):
    for name in names.split():
        name = name if name.startswith("operator.") else f"np.{name}"
        SUBJECTS[name] = Subject(name, strategies, **traits)


def each(names, strategy):
    return dict.fromkeys(names.split(), strategy)


def one_of(*options):
    return lambda c: c.pick(*options)


def ranked(*ranks):
    return lambda c: c.ranked(*ranks)


def taking(parameters):
    """For what NumPy gives no signature."""
    return {"signature": inspect.signature(eval(f"lambda {parameters}: None"))}


def mode(c):
    return c.pick("raise", "wrap", "clip")


def axis_or_none(c):
    return c.pick(c.axis, None, c.axis)


def small(c):
    return c.between(-3, 4)


def any_out(c, result):
    return c.array(result.shape, c.pick(result.dtype.name, c.dtype))


def float_out(c, result):
    """An integer would turn a difference in the last bit into a whole one."""
    return c.array(result.shape, c.pick(result.dtype.name, *FLOATS))


_FLAGS = """keepdims subok copy overwrite_input equal_nan endpoint retstep sparse increasing rowvar
    bias returned density invert include_initial wrap writeable"""
COMMON = {
    **each("a x x1 m A ary arr array object prototype val self element", Draws.array),
    **each("b x2", Draws.operand),
    **each(_FLAGS, Draws.flag),
    **each("k offset", small),
    **each("axis1 axis2", Draws.axis),
    **each("like", one_of(None)),
    "axis": Draws.axes,
    "dtype": Draws.dtype,
    "where": Draws.mask,
    "initial": Draws.number,
    "shape": Draws.shape,
    "order": one_of("C", "F", "K", "A"),
    "casting": one_of("same_kind", "unsafe", "safe", "no", "equiv", "unsafe"),
    "device": one_of(None, "cpu"),
    "out": lambda c, result: c.array(result.shape, result.dtype.name),
}

SORTING = {
    "axis": axis_or_none,
    "order": one_of(None),
    "stable": one_of(None, True, False),
    "kind": one_of(None, "stable", "quicksort", "heapsort"),
}
