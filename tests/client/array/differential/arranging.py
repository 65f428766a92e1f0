"""The functions that make and arrange elements, with strategies of their own likewise."""

import numpy as np

from tests.client.array.differential import arguments as make
from tests.client.array.differential.calls import Keywords
from tests.client.array.differential.catalogue import (
    ANY_ZERO,
    SORTING,
    SUMS,
    add,
    axis_or_none,
    each,
    mode,
    one_of,
    ranked,
    small,
    taking,
)
from tests.client.array.differential.values import FLOATS, Code, Draws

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
add("take", axis=axis_or_none, indices=lambda c: c.indices(c.length()), mode=mode)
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
    mode=mode,
)
add("putmask", mask=Draws.like, values=lambda c: c.pick(c.number, c.like(c.shape())))
add("copyto", dst=Draws.array, src=Draws.operand)
add("fill_diagonal", a=make.square, val=lambda c: c.pick(c.number, c.like(c.shape())))
add(
    "choose",
    **each("a", lambda c: c.indices(3, negative=False)),
    choices=lambda c: [c.operand() for _ in range(3)],
    mode=mode,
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
    mode=lambda c: c.pick(mode(c), tuple(mode(c) for _ in c["dims"])),
)

# Order. Of the orders that NumPy may give, ours is the stable one.
_PARTING = SORTING | {"kind": one_of("introselect"), "kth": lambda c: c.position(c.length(-1))}
for prefix in ("", "arg"):
    _STABLE = {"reference": f"({{call}}, np.{prefix}sort({{a}}, {{axis}}, stable=True))[1]"}
    add(f"{prefix}sort", _STABLE, **SORTING)
    add(f"{prefix}partition", _STABLE, **_PARTING)
add("lexsort", keys=lambda c: c.pick(c.array, lambda: make.joinable(9)(c)), axis=one_of(-1, 0, 1))
add(
    "searchsorted",
    a=make.ascending,
    v=lambda c: c.operand(c.shape()),
    side=one_of("left", "right"),
    sorter=lambda c: np.argsort(c.x, None),
)
add("digitize", bins=lambda c: make.knots(c)[:: c.pick(1, -1)], right=Draws.flag)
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
    period=make.period,
)

# Creation
_ZEROED = {"reference": "np.zeros_like({call})"}
add("array", ndmin=one_of(0, 1, 3), ndmax=one_of(0, 3, 1), copy=one_of(None, True, False))
add("asarray asanyarray", copy=one_of(None, True, False))
add("ascontiguousarray asfortranarray zeros ones zeros_like ones_like")
add("empty empty_like", _ZEROED)
add("full", shape=Draws.shape, fill_value=lambda c: c.operand(c["shape"]))
add("full_like", fill_value=Draws.operand)
add("eye identity tri", **each("N M n", Draws.size))
add("arange", SUMS, **each("start_or_stop stop step", one_of(3, 1, 0, 7, -2, 0.5, 2.5, 0.3, 100)))
_SPACED = {
    "start": lambda c: c.pick(c.array, c.number),
    "stop": Draws.operand,
    "num": Draws.size,
    "axis": lambda c: c.axis(1),
}
add("linspace", SUMS, **_SPACED)
add("logspace", SUMS, **_SPACED, base=one_of(2, 0.5, np.array([2.0, 3])), dtype=one_of(*FLOATS))
add("meshgrid", xi=make.several, indexing=one_of("xy", "ij"))
add(
    "fromfunction",
    function=one_of(Code("lambda *grids, n=1: sum(grids) * n")),
    kwargs=Keywords(n=one_of(2)),
)
add("indices", dimensions=Draws.shape, dtype=one_of(int, "f4"))
add("diag_indices", n=Draws.size, ndim=one_of(1, 3))
add("tril_indices triu_indices", n=Draws.size, m=Draws.size)
add("vander", SUMS, x=ranked(1), N=Draws.size)

add("nonzero flatnonzero argwhere")
add("compress", a=Draws.array, condition=make.condition, axis=axis_or_none)
add("extract", arr=Draws.array, condition=lambda c: c.like())
add(
    "unique",
    ANY_ZERO,
    **each("return_index return_inverse return_counts", Draws.flag),
    ar=Draws.array,
    axis=axis_or_none,
    sorted=one_of(True),
)
# NumPy leaves the order of these open.
add("unique_values", ANY_ZERO | taking("x, /") | {"reference": "np.sort({call})"})
add("unique_inverse unique_counts unique_all", ANY_ZERO | taking("x, /"))
add("union1d", ANY_ZERO, ar1=Draws.array, ar2=Draws.array)
add("setdiff1d", ANY_ZERO, ar1=Draws.array, ar2=lambda c: c.like(), assume_unique=one_of(False))
