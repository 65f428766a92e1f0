"""The functions to test, each with strategies for the parameters that `COMMON` does not suit."""

import dataclasses
import inspect

import numpy as np

from fusery.array.rules.formulas import FORMULAS
from tests.client.array.differential import arguments as make
from tests.client.array.differential.calls import LEFT_OUT, Keywords, Subject
from tests.client.array.differential.values import FLOATS, INTEGERS, Code, Draws

SUBJECTS = {}
EXACT = {}
ANY_ZERO = {"signed_zeros": False}  # it chooses among equal elements
ROUNDS = {"rounds": True}
SUMS = {"rounds": True, "sums": True, **ANY_ZERO}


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


def axis_or_none(c):
    return c.pick(c.axis, None, c.axis)


def small(c):
    return c.between(-3, 4)


def any_out(c, result):
    return c.array(result.shape, c.pick(result.dtype.name, c.dtype))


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

# Ufuncs and operators
_CORRECTLY_ROUNDED = """add subtract multiply divide floor_divide remainder fmod divmod sqrt square
    reciprocal negative positive conjugate absolute fabs sign rint floor ceil trunc modf frexp ldexp
    nextafter copysign heaviside"""
for ufunc in FORMULAS:
    traits = EXACT if ufunc.__name__ in _CORRECTLY_ROUNDED.split() else ROUNDS
    traits = ANY_ZERO if ufunc in (np.maximum, np.minimum, np.fmax, np.fmin) else traits
    traits = SUMS if ufunc in (np.logaddexp, np.logaddexp2) else traits
    add(ufunc.__name__, traits, **make.for_ufunc(ufunc), out=any_out)

_BINARY = [u for u in FORMULAS if (u.nin, u.nout) == (2, 1)]
_USUAL = (np.add, np.multiply, np.maximum, np.minimum, np.subtract)
# A chain of these is not continuous, so a last bit on the way could change all the result.
_CHAINED = [u for u in _BINARY if u not in (np.power, np.float_power, np.arctan2)]
_METHOD = {"self": lambda c: c.pick(*c.pick(_USUAL, _CHAINED)), "array": ranked(1, 2, 3)}
_REDUCING = Keywords({name: COMMON[name] for name in ("keepdims", "initial", "where")})
add("ufunc.reduce", SUMS, **_METHOD, kwargs=_REDUCING, out=any_out)
add("ufunc.accumulate", SUMS, **_METHOD, axis=Draws.axis, out=any_out)
add("ufunc.reduceat", SUMS, **_METHOD, axis=Draws.axis, indices=make.segments)
add(
    "ufunc.outer",
    SUMS,
    self=one_of(*_BINARY),
    B=Draws.array,
    kwargs=Keywords(dtype=Draws.dtype, out=any_out),
)
add(
    "ufunc.at",
    SUMS | {"always": ("b",)},
    self=one_of(*_USUAL, *_USUAL, np.logical_or, np.bitwise_or),
    a=Draws.array,
    indices=Draws.key,
    b=make.accumulated,
)
add(
    "operator.call",
    ROUNDS | ANY_ZERO | taking("a, b, symbol") | {"form": "({symbol})({a}, {b})"},
    symbol=make.operator,
)
add("operator.getitem", {"form": "{a}[{b}]"}, b=Draws.key)
add(
    "operator.setitem",
    {"form": "{a}.__setitem__({b}, {c})"},
    b=lambda c: c.pick(c.key, c.key, lambda: c.like() > 1),
    c=lambda c: make.assigned(c, c["b"]),
)

# Elementwise
add("real imag isposinf isneginf fix")
add("sinc", SUMS)
add("round around", decimals=small)
add("where", {"always": ("x", "y")}, condition=Draws.array, x=Draws.operand, y=Draws.operand)
add(
    "select",
    condlist=make.conditions,
    choicelist=lambda c: [c.operand() for _ in c["condlist"]],
    default=Draws.operand,
)
add(
    "piecewise",
    SUMS,
    condlist=make.pieces,
    funclist=make.functions,
    args=one_of((), (2,)),
    kw=Keywords(scale=one_of(3)),
)
add(
    "clip",
    ANY_ZERO | {"always": ("a_max",)},
    a_min=lambda c: c.pick(c.operand, c.operand, None),
    a_max=lambda c: c.pick(c.operand, c.operand, None) if "a_min" in c else LEFT_OUT,
    **each("min max", lambda c: c.operand() if "a_min" not in c or c.rarely() else LEFT_OUT),
    kwargs=Keywords({name: COMMON[name] for name in ("dtype", "casting", "where")}),
)
add("astype")
add("nan_to_num", **each("nan posinf neginf", Draws.number))
add("isclose allclose", rtol=one_of(0, 0.25, 1e-3), atol=one_of(0, 0.75, 2))
add("array_equal", a1=Draws.array, a2=lambda c: c.pick(c.x, c.like, c.operand))
add("shape ndim iscomplexobj isrealobj iscomplex isreal")
add("size", axis=axis_or_none)
add("can_cast", from_=Draws.array, to=Draws.dtype)
_A_DTYPE = {"form": "np.zeros((), {call})"}
add("result_type", _A_DTYPE, arrays_and_dtypes=lambda c: (c.array(), c.pick(c.dtype, c.number)))
add("common_type", _A_DTYPE, arrays=make.several)
add("diag_indices_from tril_indices_from triu_indices_from", arr=make.square)

# Reductions and statistics
add("sum prod nansum nanprod mean nanmean", SUMS, out=any_out)
add("max amax min amin nanmax nanmin ptp", ANY_ZERO)
add("any all count_nonzero")
add("argmax argmin nanargmax nanargmin", axis=axis_or_none)
add("cumsum cumprod nancumsum nancumprod", SUMS, axis=axis_or_none, out=any_out)
add("cumulative_sum cumulative_prod", SUMS, axis=axis_or_none)
add(
    "var std nanvar nanstd",
    SUMS,
    **each("ddof correction", lambda c: c.passed(c.pick(1, 0, 2, 0.5, 9))),
    dtype=lambda c: c.pick(*FLOATS, c.dtype),
    axis=Draws.axes,
    mean=lambda c: c.array((1,) * c.x.ndim, c.x.dtype.name if c.x.dtype.kind == "f" else "float64"),
)
add("average", SUMS, axis=Draws.axes, weights=lambda c: c.pick(c.like, c.like((c.length(),))))
add("median nanmedian", SUMS)
for name, whole in [("quantile", 1), ("percentile", 100)]:
    add(name, SUMS, q=make.shares(whole), method=make.method, weights=one_of(None))
_OBSERVATIONS = {"y": Draws.like, "dtype": one_of(*FLOATS)}
add("corrcoef", SUMS, x=ranked(2, 1), **_OBSERVATIONS)
add(
    "cov",
    SUMS,
    m=ranked(2, 1),
    **_OBSERVATIONS,
    ddof=one_of(0, 1, 2),
    rowvar=Draws.flag,
    fweights=lambda c: make.observed(c, [1, 2, 3]),
    aweights=lambda c: make.observed(c, [1, 0.5, 2]),
)
add(
    "bincount",
    SUMS | {"always": ("minlength",)},
    x=lambda c: c.indices(4, c.shape(1, 1, 1, 1, 0, 2), negative=False),
    weights=Draws.like,
    minlength=one_of(4, 6, 5),
)
add("histogram", SUMS, bins=make.bins, range=make.limits, weights=make.small_weights)

# Products
add("dot", SUMS, b=make.factor)
add("inner", SUMS, b=lambda c: c.like(c.shape(0, 1) + c.x.shape[-1:]))
add("vdot", SUMS, b=Draws.like)
add("outer kron", ROUNDS, b=Draws.array)
add("linalg.outer", x1=ranked(1), x2=ranked(1))
add("linalg.matmul", SUMS, x2=make.factor)
add("linalg.vecdot", SUMS, x2=Draws.like, axis=Draws.axis)
add("vecmat", SUMS, **make.for_product(lambda c: c.like((c.length(-1), c.size()))), out=any_out)
add("matmul", SUMS, **make.for_product(make.factor), out=any_out)
add(
    "vecdot",
    SUMS,
    **make.for_product(Draws.like) | {"axis": Draws.axis, "keepdims": Draws.flag},
    out=any_out,
)
add("matvec", SUMS, **make.for_product(lambda c: c.like(c.x.shape[-1:])), out=any_out)
add("tensordot linalg.tensordot", SUMS, axes=make.contraction, **each("b x2", make.contracted))
add("linalg.multi_dot", SUMS, arrays=make.chain)
add("linalg.matrix_power", SUMS, a=make.square, n=one_of(2, 0, 1, 3, 5, -1))
add(
    "cross linalg.cross",
    SUMS,
    **each("a x1", lambda c: c.array(c.pick((3,), (3, 3), (2, 3), (2,), (3, 2), (0, 3)))),
    **each("b x2", lambda c: c.like(c.pick(c.x.shape, (3,), c.x.shape, (2,)))),
    **each("axisa axisb axisc axis", Draws.axis),
)
add("trace linalg.trace", SUMS, **each("a x", ranked(2, 3)))
add("linalg.vector_norm", SUMS, ord=one_of(2, 1, 0, 3, -1, 0.5, np.inf, -np.inf))
add("linalg.norm", SUMS, ord=one_of(None, 1, 2, "fro", -1, 0, 3, np.inf, -np.inf))
add("linalg.matrix_norm", SUMS, x=ranked(2, 3), ord=one_of("fro", 1, -1, np.inf, -np.inf, 2))
add(
    "einsum",
    SUMS,
    operands=make.einsum,
    optimize=one_of(False),  # with which NumPy keeps one dtype throughout, as we do
    kwargs=Keywords({name: COMMON[name] for name in ("dtype", "order", "casting")}),
)

# Views
add("ravel squeeze flip flipud fliplr copy")
add("reshape", shape=Draws.reshaped, copy=one_of(None, True, False))
add("transpose", axes=lambda c: c.distinct_axes(c.x.ndim))
add("swapaxes")
add("matrix_transpose linalg.matrix_transpose linalg.diagonal", x=ranked(2, 3))
add("diagonal", a=ranked(2, 3))
add("moveaxis", **each("source destination", lambda c: c.pick(c.axis, c.distinct_axes(2))))
add("rollaxis", axis=Draws.axis, start=lambda c: c.axis(1))
add("expand_dims", axis=lambda c: c.pick(c.axis(1), c.distinct_axes(2, c.x.ndim + 2)))
add("atleast_1d atleast_2d atleast_3d", arys=make.several)
add("broadcast_to", shape=lambda c: c.shape(0, 1) + tuple(n if n != 1 else 2 for n in c.x.shape))
add("broadcast_arrays", args=lambda c: (x := c.array(), c.array(c.narrowed(x.shape))))
add("rot90", m=ranked(2, 3), axes=lambda c: c.distinct_axes(2))
add("split array_split", axis=Draws.axis, indices_or_sections=make.sections)
add("hsplit vsplit dsplit", ary=ranked(3, 2, 1), indices_or_sections=make.sections)
add("unstack", axis=Draws.axis)
add(
    "lib.stride_tricks.sliding_window_view",
    axis=Draws.axes,
    window_shape=lambda c: tuple(
        c.pick(2, 1, 1, 0) for _ in np.atleast_1d(c.get("axis", c.x.shape))
    ),
)
add(
    "lib.stride_tricks.as_strided",
    x=lambda c: c.array((6,)),
    shape=lambda c: (c.between(0, 3),),
    strides=lambda c: (c.x.itemsize * c.between(0, 2 if "shape" in c else 1),),
)

# Copies
add("concatenate", arrays=make.joinable(0), axis=lambda c: c.pick(0, None, -1, c.axis))
add("stack", arrays=make.joinable(9), axis=lambda c: c.axis(1))
add("vstack", tup=make.joinable(0))
add("hstack column_stack", tup=make.joinable(1))
add("dstack", tup=make.joinable(2))
add("block", arrays=make.blocks)
add("append", axis=axis_or_none, values=lambda c: c.like(c.resized(c.get("axis"))))
add("delete", axis=axis_or_none, obj=make.places)
add("insert", axis=axis_or_none, obj=make.places, values=lambda c: c.operand(c.shape(0, 1)))
add("tile", reps=lambda c: c.pick(c.size, c.shape))
add("repeat", axis=axis_or_none, repeats=make.repeats)
add("resize", new_shape=lambda c: c.pick(c.size, c.shape))
add("roll", shift=lambda c: c.pick(c.passed(small(c)), (small(c), 7)))
add("pad", SUMS, **make.PADDING)
add("tril triu")
add("diag diagflat", v=ranked(1, 2))

# Indexing
_MODES = one_of("raise", "wrap", "clip")
add("take", axis=axis_or_none, indices=lambda c: c.indices(c.length()), mode=_MODES)
add("take_along_axis", axis=axis_or_none, indices=make.along)
add(
    "put_along_axis",
    axis=axis_or_none,
    indices=make.along,
    values=lambda c: c.operand(c["indices"].shape),
)
add(
    "put",
    **each("ind indices", lambda c: c.indices(c.x.size)),
    **each("v values", lambda c: c.pick(c.number, c.like(c.shape()))),
    mode=_MODES,
)
add("putmask", mask=Draws.like, values=lambda c: c.pick(c.number, c.like(c.shape())))
add("copyto", dst=Draws.array, src=Draws.operand)
add("fill_diagonal", a=make.square, val=lambda c: c.pick(c.number, c.like(c.shape())))
add(
    "choose",
    **each("a", lambda c: c.indices(3, negative=False)),
    choices=lambda c: [c.operand() for _ in range(3)],
    mode=_MODES,
)
add("ix_", args=lambda c: [c.ranked(1) for _ in range(c.between(1, 3))])
add(
    "unravel_index",
    shape=lambda c: c.pick(c.shape, c.size),
    indices=lambda c: c.indices(int(np.prod(c["shape"])), negative=False),
)
add(
    "ravel_multi_index",
    dims=Draws.shape,
    multi_index=lambda c: tuple(c.indices(n, c.pick((2,), ()), False) for n in c["dims"]),
    mode=lambda c: c.pick(_MODES(c), tuple(_MODES(c) for _ in c["dims"])),
)

# Order. Of the orders that NumPy may give, ours is the stable one.
_SORTING = {
    "axis": axis_or_none,
    "order": one_of(None),
    "stable": one_of(None, True, False),
    "kind": one_of(None, "stable", "quicksort", "heapsort"),
}
_PARTING = _SORTING | {"kind": one_of("introselect"), "kth": lambda c: c.position(c.length(-1))}
for prefix in ("", "arg"):
    _STABLE = {"reference": f"({{call}}, np.{prefix}sort({{a}}, {{axis}}, stable=True))[1]"}
    add(f"{prefix}sort", _STABLE, **_SORTING)
    add(f"{prefix}partition", _STABLE, **_PARTING)
add("lexsort", keys=lambda c: c.pick(c.array, lambda: make.joinable(9)(c)), axis=one_of(-1, 0, 1))
add(
    "searchsorted",
    a=make.ascending,
    v=lambda c: c.operand(c.shape()),
    side=one_of("left", "right"),
    sorter=lambda c: np.argsort(c.x, None),
)
add("digitize", bins=lambda c: make.ascending(c)[:: c.pick(1, -1)], right=Draws.flag)
add(
    "isin",
    test_elements=lambda c: c.operand(c.shape()),
    assume_unique=one_of(False),  # a promise about the elements
    kind=one_of(None, "sort"),
)
add(
    "interp",
    SUMS,
    xp=make.knots,
    fp=lambda c: c.array(c["xp"].shape),
    **each("left right", Draws.number),
    period=one_of(None, 2.75, -4.25, 0),
)

# Calculus
_AN_EDGE = each("prepend append", lambda c: c.pick(c.number, c.like(c.resized(c.get("axis", -1)))))
add("diff", n=one_of(1, 2, 0, 3, -1), axis=Draws.axis, **_AN_EDGE)
add("ediff1d", **each("to_end to_begin", lambda c: c.operand(c.shape())))
add(
    "gradient",
    SUMS,
    f=ranked(1, 2),
    axis=Draws.axes,
    varargs=make.spacings,
    edge_order=one_of(1, 2),
)
add(
    "trapezoid",
    SUMS,
    y=Draws.array,
    axis=Draws.axis,
    x=lambda c: c.pick(c.like, c.like((c.length(-1),))),
    dx=Draws.number,
)
add("polyval", SUMS, p=ranked(1), x=lambda c: c.operand(c.shape()))
add("convolve correlate", SUMS, a=ranked(1), v=ranked(1), mode=one_of("full", "same", "valid"))
add(
    "apply_along_axis",
    SUMS,
    arr=Draws.array,
    axis=Draws.axis,
    func1d=lambda c: Code(f"lambda v, n=1: {c.pick('v.sum()', 'v * n', 'v[:, None]')}"),
    args=one_of((), (2,)),
    kwargs=Keywords(n=one_of(3)),
)

# Creation
_ZEROED = {"reference": "np.zeros_like({call})"}
_MAYBE = one_of(None, True, False)
add("array", ndmin=one_of(0, 1, 3), ndmax=one_of(0, 3, 1), copy=_MAYBE)
add("asarray asanyarray", copy=_MAYBE)
add("ascontiguousarray asfortranarray zeros ones zeros_like ones_like")
add("empty empty_like", _ZEROED)
add("full", shape=Draws.shape, fill_value=lambda c: c.operand(c["shape"]))
add("full_like", fill_value=Draws.operand)
add("eye identity tri", **each("N M n", Draws.size))
add("arange", SUMS, **each("start_or_stop stop step", one_of(3, 1, 0, 7, -2, 0.5, 2.5, 0.3, 200)))
add(
    "linspace logspace",
    SUMS,
    start=lambda c: c.pick(c.array, c.number),
    stop=Draws.operand,
    num=Draws.size,
    base=lambda c: c.pick(2, 0.5, np.array([2.0, 3])),
    axis=lambda c: c.axis(1),
)
add("meshgrid", xi=make.several, indexing=one_of("xy", "ij"))
add(
    "fromfunction",
    function=one_of(Code("lambda *grids, n=1: sum(grids) * n")),
    kwargs=Keywords(n=one_of(2)),
)
add("vander", SUMS, x=ranked(1), N=Draws.size)

# Methods and attributes. Most are a function, with `self` for its first parameter.
_AS_FUNCTIONS = """argmax argmin argpartition argsort astype clip copy cumprod cumsum
    diagonal dot max mean min prod put ravel repeat round searchsorted squeeze std sum swapaxes take
    trace var"""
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
    mode=_MODES,
)
add("ndarray.conj ndarray.conjugate ndarray.flatten")
add("ndarray.fill", taking("self, value, /"), value=Draws.number)
add("ndarray.sort", ANY_ZERO, **_SORTING | {"axis": Draws.axis})
add("ndarray.reshape", shape=lambda c: (c.reshaped(),), copy=_MAYBE)
add("ndarray.transpose", axes=lambda c: c.pick((), axes := c.distinct_axes(c.x.ndim), (axes,)))
add("ndarray.view", taking("self, /, dtype=None"), dtype=make.same_width)
for name in ["T", "mT", "real", "imag", "shape", "ndim", "size", "itemsize", "nbytes", "strides"]:
    add(f"ndarray.{name}", taking("self, /") | {"form": f"{{self}}.{name}"})
add("ndarray.dtype", taking("self, /") | {"form": "np.zeros((), {self}.dtype)"})
add("ndarray.flat", taking("self, /, at") | {"form": "{self}.flat[{at}]"}, at=Draws.slice)
# These need the values while tracing, so their array is a literal.
_LITERAL = {"self": lambda c: Code(f"np.array({c.array((2, 3), c.pick(*INTEGERS)).tolist()})")}
add("ndarray.nonzero ndarray.tolist", **_LITERAL)
add("ndarray.item", **_LITERAL, args=one_of((4,), (1, 2), (), (9,)))
