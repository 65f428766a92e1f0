"""All that is tested: the functions, and then the methods and attributes, which build on them."""

import dataclasses

from tests.client.array.differential import arguments as make
from tests.client.array.differential import arranging, computing  # noqa: F401
from tests.client.array.differential.calls import Keywords
from tests.client.array.differential.catalogue import (
    ANY_ZERO,
    COMMON,
    SORTING,
    SUBJECTS,
    add,
    axis_or_none,
    mode,
    one_of,
    taking,
)
from tests.client.array.differential.values import INTEGERS, Code, Draws

# Most methods are a function, with `self` for its first parameter.
_AS_FUNCTIONS = """argmax argmin argpartition argsort astype clip copy cumprod cumsum
    diagonal dot max mean min prod put ravel repeat round searchsorted squeeze std sum swapaxes take
    trace var nonzero"""
for name in _AS_FUNCTIONS.split():
    function = SUBJECTS[f"np.{name}"]
    first, *rest = function.parameters
    strategies = COMMON | function.own
    keywords = {key: strategies[key] for key in rest if key not in ("a_min", "a_max", "correction")}
    SUBJECTS[f"np.ndarray.{name}"] = dataclasses.replace(
        function,
        name=f"np.ndarray.{name}",
        strategies={"self": strategies[first], **function.own, "other": make.factor}
        | {"kwargs": Keywords(keywords)},
        reference=function.reference and function.reference.replace("{a}", "{self}"),
    )
# The signatures that NumPy gives for these are not what they take.
add("ndarray.all ndarray.any", taking("self, /, axis=None, *, out=None, keepdims=0, where=True"))
add(
    "ndarray.choose",
    taking("self, /, *choices, out=None, mode='raise'"),
    self=lambda c: c.indices(3, negative=False),
    choices=lambda c: c.pick(choices := [c.like() for _ in range(3)], [choices]),
    mode=mode,
)
add("ndarray.compress", condition=make.condition, axis=axis_or_none)
add("ndarray.conj ndarray.conjugate ndarray.flatten")
add("ndarray.fill", taking("self, value, /"), value=Draws.number)
add("ndarray.sort", ANY_ZERO, **SORTING | {"axis": Draws.axis})
add("ndarray.reshape", shape=lambda c: (c.reshaped(),), copy=one_of(None, True, False))
add("ndarray.transpose", axes=lambda c: c.pick((), axes := c.distinct_axes(c.x.ndim), (axes,)))
add("ndarray.view", taking("self, /, dtype=None"), dtype=make.same_width)
for name in ["T", "mT", "real", "imag", "shape", "ndim", "size", "itemsize", "nbytes", "strides"]:
    add(f"ndarray.{name}", taking("self, /") | {"form": f"{{self}}.{name}"})
add("ndarray.dtype", taking("self, /") | {"form": "np.zeros((), {self}.dtype)"})
add("ndarray.flat", taking("self, /, at") | {"form": "{self}.flat[{at}]"}, at=Draws.slice)
# These need the values while tracing, so their array is a literal.
_LITERAL = {"self": lambda c: Code(f"np.array({c.array((2, 3), c.pick(*INTEGERS)).tolist()})")}
add("ndarray.tolist", **_LITERAL)
add("ndarray.item", **_LITERAL, args=one_of((4,), (1, 2), (), (9,)))
