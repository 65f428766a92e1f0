"""The functions that compute, with strategies for the parameters that `COMMON` does not suit."""

import numpy as np

from fusery.array.rules.formulas import FORMULAS
from tests.client.array.differential import arguments as make
from tests.client.array.differential.calls import LEFT_OUT, Keywords
from tests.client.array.differential.catalogue import (
    ANY_ZERO,
    COMMON,
    EXACT,
    FACTORS,
    ROUNDS,
    SUMS,
    TRANSFORMS,
    VECTORS,
    add,
    any_out,
    axis_or_none,
    each,
    float_out,
    one_of,
    ranked,
    small,
    taking,
)
from tests.client.array.differential.values import FLOATS, Code, Draws

# Ufuncs and operators
_CORRECTLY_ROUNDED = """add subtract multiply divide floor_divide remainder fmod divmod sqrt square
    reciprocal negative positive conjugate absolute fabs sign rint floor ceil trunc modf frexp ldexp
    nextafter copysign heaviside"""
for ufunc in FORMULAS:
    traits = EXACT if ufunc.__name__ in _CORRECTLY_ROUNDED.split() else ROUNDS
    traits = ANY_ZERO if ufunc in (np.maximum, np.minimum, np.fmax, np.fmin) else traits
    traits = SUMS if ufunc in (np.logaddexp, np.logaddexp2) else traits
    add(
        ufunc.__name__,
        traits,
        **make.for_ufunc(ufunc),
        out=float_out if traits.get("rounds") else any_out,
    )

_BINARY = [u for u in FORMULAS if (u.nin, u.nout) == (2, 1)]
_USUAL = (np.add, np.multiply, np.maximum, np.minimum, np.subtract)
# A chain of these is not continuous, so a last bit on the way could change all the result.
_CHAINED = [u for u in _BINARY if u not in (np.power, np.float_power, np.arctan2, np.ldexp)]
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
    kwargs=Keywords(dtype=Draws.dtype, out=float_out),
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
add("angle", ROUNDS, z=Draws.array, deg=Draws.flag)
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
    mean=lambda c: c.array((1,) * c.x.ndim, c.pick(np.result_type(c.x, 1.0), "float64")),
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
_SHARES = one_of(None, 1e-6, 0.9, 0)
add("linalg.inv linalg.det linalg.slogdet", FACTORS, a=make.regular)
add("linalg.solve", FACTORS, a=make.regular, b=make.right_side)
add(
    "linalg.tensorinv",
    FACTORS,
    a=lambda c: (np.eye(4) + c.size()).reshape(2, 2, 4),
    ind=one_of(2, 2, 0),
)
add(
    "linalg.tensorsolve",
    FACTORS,
    a=lambda c: (np.eye(4) + c.size()).reshape(4, 2, 2),
    b=lambda c: c.like((4,)),
    axes=one_of(None, (2, 1), (0,)),
)
add(
    "linalg.cholesky",
    FACTORS,
    a=lambda c: c.pick(make.regular(c), make.matrices(c)),
    upper=Draws.flag,
)
add("linalg.qr", FACTORS, a=make.full_rank, mode=one_of("reduced", "complete", "r", "raw"))
add("linalg.eigvalsh", FACTORS, a=make.matrices, UPLO=one_of("L", "U", "u"))
add("linalg.eigh", VECTORS, a=make.matrices, UPLO=one_of("L", "U", "u"))
add(
    "linalg.svd",
    VECTORS,
    a=make.full_rank,
    **each("full_matrices compute_uv", Draws.flag),
    hermitian=one_of(False),
)
add("linalg.svdvals", FACTORS, x=make.full_rank)
add("linalg.pinv", FACTORS, a=make.full_rank, hermitian=Draws.flag, **each("rcond rtol", _SHARES))
add("linalg.lstsq", FACTORS, a=make.full_rank, b=make.right_side, rcond=_SHARES)
add(
    "linalg.matrix_rank",
    A=lambda c: make.matrices(c, square=False),
    hermitian=Draws.flag,
    **each("tol rtol", one_of(None, 1e-6, 0.93)),
)
add("linalg.cond", FACTORS, x=make.regular, p=one_of(None, 1, 2, -2, "fro", "nuc", np.inf))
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
add(
    "linalg.matrix_norm",
    SUMS,
    x=ranked(2, 3),
    ord=one_of("fro", 1, -1, np.inf, -np.inf, 2, -2, "nuc"),
)
add(
    "einsum",
    SUMS,
    operands=make.einsum,
    optimize=one_of(False),  # with which NumPy keeps one dtype throughout, as we do
    kwargs=Keywords({name: COMMON[name] for name in ("dtype", "order", "casting")}),
)

# Fourier transforms
_NORM = {"norm": one_of(None, "ortho", "forward", "backward")}
_LENGTH = one_of(4, 3, 1, 6, None, 0)
_ALONG = {"a": ranked(1, 2, 3), "n": _LENGTH, "axis": Draws.axis, **_NORM}
add("fft.fft fft.ifft fft.rfft fft.irfft fft.ihfft", TRANSFORMS, **_ALONG)
add("fft.hfft", TRANSFORMS, **_ALONG, out=lambda c, result: None)  # NumPy ignores it
add(
    "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn",
    TRANSFORMS,
    a=ranked(2, 3),
    axes=lambda c: c.pick(
        c.distinct_axes(2), c.distinct_axes(2), (c.axis(), c.axis()), (c.axis(),)
    ),
    s=lambda c: [c.pick(4, 3, -1, 2) for _ in c.get("axes", (0, 1))],
    out=lambda c, result: None,  # which NumPy also uses between the axes
    **_NORM,
)
add("fft.fftfreq fft.rfftfreq", n=one_of(4, 5, 1, 2.0), d=lambda c: c.passed(c.pick(0.1, 2, -3.0)))
add("fft.fftshift fft.ifftshift", axes=Draws.axes)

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
