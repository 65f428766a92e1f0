"""Solves and factorisations. As in NumPy, all of them compute in float64, and round once.

A complex matrix stands as a real one of twice its size. That has its inverse and its Cholesky
factor, and each of its eigenvalues and singular values twice, but does not tell the rest.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import dispatch, recording, sizing
from fusery.array.convert import asarray
from fusery.array.rules.shapes import moveaxis
from fusery.array.table import CALL_OUTSIDE, F, implements
from fusery.array.tensor import Tensor
from fusery.errors import DTypeError, LinAlgError, UnsupportedError
from fusery.graph import matrices, ops
from fusery.graph.matrices import as_row, swapped
from fusery.graph.node import Node
from fusery.graph.primitives import Factor, PseudoInverse, Solve, StraightThrough
from fusery.graph.primitives.linalg import PARTS
from fusery.graph.spec import COMPLEX128, FLOAT32, FLOAT64, INT32, DType
from fusery.sizes import common

_NOT_GIVEN: Any = object()
# NumPy does not name the classes of its results.
_Eigh, _QR, _Slogdet, _SVD = (
    type(getattr(np.linalg, name)([[1]])) for name in ("eigh", "qr", "slogdet", "svd")
)


def _rule(function: Callable[..., Any]) -> Callable[[F], F]:
    """Enter a rule whose results are new arrays. Literals are worked out at once, by NumPy."""

    def enter(rule: F) -> F:
        @functools.wraps(rule)
        def apply(*args: Any, **kwargs: Any) -> Any:
            leaves = trees.flatten((args, kwargs))[0]
            arrays = (asarray(x).node for x in leaves if isinstance(x, Tensor | np.ndarray))
            known = not any(map(recording.sources_of, arrays)) and dispatch.folded((args, kwargs))
            result = function(*known[0], **known[1]) if known else rule(*args, **kwargs)
            return trees.map_leaves(lambda x: dispatch.fresh(asarray(x)), result)

        implements(function, as_is=True)(apply)
        return rule

    return enter


def _result_type(*arrays: Any) -> DType:
    dtypes = [asarray(x).dtype for x in arrays]
    for dtype in dtypes:
        if dtype.kind not in "biuc" and dtype not in (FLOAT32, FLOAT64):
            raise DTypeError(f"array type {dtype} is unsupported in linalg", hint="cast it first")
    return np.result_type(*(FLOAT64 if dtype.kind in "biu" else dtype for dtype in dtypes))


def _is_complex(a: Any) -> bool:
    return _result_type(a).kind == "c"


def _refuse_complex(what: str, *arrays: Any) -> None:
    if any(map(_is_complex, arrays)):
        raise UnsupportedError(f"np.linalg.{what} takes no complex matrices", hint=CALL_OUTSIDE)


def _matrices(a: Any, square: bool = False) -> Node:
    """In float64. Only the axes of the stack may be open."""
    x = asarray(a, COMPLEX128 if _is_complex(a) else FLOAT64).node
    if x.ndim < 2:
        raise LinAlgError(f"{x.ndim}-dimensional array given. It must be at least two-dimensional")
    rows, columns = map(operator.index, x.shape[-2:])
    if square and rows != columns:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return matrices.realified(x) if _is_complex(a) else x


def _hermitian(a: Any, upper: bool = False) -> Node:
    """As matrices whose lower triangles count. The imaginary part of a diagonal does not."""
    x = _matrices(a, square=True)
    if _is_complex(a):
        rows, columns = (ops.iota(x.shape[-2:], axis) for axis in (0, 1))
        x = ops.select(ops.compare("eq", rows ^ 1, columns), 0, x)
    return swapped(x) if upper else x


def _rounded(like: Any, *results: Node) -> list[Node]:
    return [ops.cast(x, _result_type(like)) for x in results]


def _as_matrices(like: Any, x: Node) -> Node:
    x = matrices.complexified(matrices.first_columns(x)) if _is_complex(like) else x
    return ops.cast(x, _result_type(like))


def _as_values(like: Any, x: Node) -> Node:
    x = matrices.first_columns(x) if _is_complex(like) else x
    return ops.cast(x, np.finfo(_result_type(like)).dtype)


def factor(part: str, a: Node) -> Node:
    """A `Factor` of tall matrices, which may be empty."""
    if a.shape[-1]:
        return Factor(part)(a)
    sizes = dict(zip("mn", a.shape[-2:]))
    shape = (*a.shape[:-2], *(sizes[axis] for axis in PARTS[part].gives))
    if len(shape) == a.ndim:
        return matrices.eye(shape, a.dtype)
    return ops.full(shape, part != "logdet", a.dtype)


def _solved(a: Node, b: Node) -> Node:
    if common([a.shape[-1], b.shape[-2]]) is None:
        raise ValueError(f"a matrix of {a.shape[-1]} rows cannot be solved for {b.shape[-2]} rows")
    stack = ops.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = ops.conform(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]))
    a, b = (ops.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return Solve()(a, b) if a.shape[-1] else b


@_rule(np.linalg.solve)
def solve(a: Any, b: Any) -> Node:
    dtype = _result_type(a, b)
    matrix, given = (asarray(x, np.result_type(dtype, FLOAT64)) for x in (a, b))
    if not given.ndim:
        raise ValueError("the right-hand side needs an axis")
    sides = matrices.as_column(given.node) if given.ndim == 1 else given.node
    if dtype.kind == "c":
        sides = matrices.first_columns(matrices.realified(sides))
    x = _solved(_matrices(matrix, square=True), sides)
    x = matrices.complexified(x) if dtype.kind == "c" else x
    return ops.cast(ops.reshape(x, x.shape[:-1]) if given.ndim == 1 else x, dtype)


@_rule(np.linalg.inv)
def inv(a: Any) -> Node:
    return solve(a, matrices.eye(asarray(a).shape[-1:] * 2 or (1, 1), _result_type(a)))


@_rule(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    x = asarray(a)
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    inverse = inv(x.reshape(math.prod(x.shape[ind:]), -1))
    return ops.reshape(inverse, x.shape[ind:] + x.shape[:ind])


@_rule(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    x, sides = asarray(a), asarray(b)
    if axes is not None:
        x = asarray(moveaxis(x, axes, range(-len(axes), 0)))
    shape = x.shape[sides.ndim - x.ndim :]
    if x.size != (size := math.prod(shape)) ** 2:
        raise LinAlgError("a needs as many elements after the axes of b as along them")
    return ops.reshape(solve(x.reshape(size, size), sides.ravel()), shape)


@_rule(np.linalg.det)
def det(a: Any) -> Node:
    _refuse_complex("det", a)
    return _rounded(a, factor("det", _matrices(a, square=True)))[0]


@_rule(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    _refuse_complex("slogdet", a)
    x = _matrices(a, square=True)
    return _Slogdet(*_rounded(a, factor("sign", x), factor("logdet", x)))


@_rule(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Node:
    lower = factor("cholesky", _hermitian(a, upper))
    return _as_matrices(a, swapped(lower) if upper else lower)


@_rule(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode in ("f", "full", "e", "economic"):
        raise UnsupportedError(f"the mode '{mode}' is deprecated", hint="use 'reduced' or 'raw'")
    if mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f"Unrecognized mode '{mode}'")
    _refuse_complex("qr", a)
    x = _matrices(a)
    m, n = x.shape[-2:]
    tall = ops.slice_axis(x, -1, 0, m)
    q = factor("full_q" if mode == "complete" and m > n else "q", tall)
    r = swapped(factor("reflectors", tall)) if mode == "raw" else factor("r", tall)
    if n > m:
        r = ops.concat([r, ops.matmul(swapped(q), ops.slice_axis(x, -1, m, None))], -1)
    if mode == "raw":
        return tuple(_rounded(a, swapped(r), factor("tau", tall)))
    q, r = _rounded(a, q, ops.pad(r, [0, 0], [q.shape[-1] - r.shape[-2], 0]))
    return r if mode == "r" else _QR(q, r)


def _triangle(a: Any, which: str = "L") -> Node:
    """For eigenvalues. NumPy gives NaN for a small matrix that is not finite, and else raises."""
    if which.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    x = _hermitian(a, which.upper() == "U")
    if asarray(a).shape[-1] <= 2:
        return x
    finite = ops.compare("lt", ops.unary("abs", matrices.lower(x)), np.inf)
    return ops.ensure(x, finite, LinAlgError, "Eigenvalues did not converge")


@_rule(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    _refuse_complex("eigh", a)
    x = _triangle(a, UPLO)
    return _Eigh(*_rounded(a, factor("eigenvalues", x), factor("eigenvectors", x)))


@_rule(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Node:
    return _as_values(a, factor("eigenvalues", _triangle(a, UPLO)))


def _decomposed(a: Any, full: bool = False, hermitian: bool = False) -> tuple[Node, Node, Node]:
    """U, the singular values and V, in float64."""
    x = matrices.symmetric(_triangle(a)) if hermitian else _matrices(a)
    x = ops.ensure(x, ops.compare("eq", x, x), LinAlgError, "SVD did not converge")
    m, n = x.shape[-2:]
    tall = x if m >= n else swapped(x)
    u, v = factor("full_u" if full and m != n else "u", tall), factor("v", tall)
    return (u, factor("s", tall), v) if m >= n else (v, factor("s", tall), u)


@_rule(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    u, s, v = _decomposed(a, full_matrices, hermitian)
    if not compute_uv:
        return _as_values(a, s)
    _refuse_complex("svd with its vectors", a)
    return _SVD(*_rounded(a, u, s, swapped(v)))


@_rule(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return svd(x, compute_uv=False)


def _above(s: Node, share: Any) -> Node:
    """Which singular values exceed a share of the largest, which may be one for each matrix."""
    least = matrices.as_column(asarray(share, FLOAT64).node) * ops.slice_axis(s, -1, 0, 1)
    return ops.compare("gt", s, least)


def _scaled_back(v: Node, s: Node, kept: Node) -> Node:
    return v * as_row(ops.select(kept, 1 / s, 0))


@_rule(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Node:
    x = matrices.symmetric(_hermitian(a)) if hermitian else _matrices(a)
    if rcond is not None and rtol is not _NOT_GIVEN:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    if rtol is None:
        rcond = max(asarray(a).shape[-2:]) * np.finfo(asarray(a).dtype).eps
    elif rcond is None:
        rcond = 1e-15 if rtol is _NOT_GIVEN else rtol
    if 0 in x.shape[-2:]:
        return swapped(asarray(a).node)
    u, s, v = _decomposed(x)
    inverse = ops.matmul(_scaled_back(v, s, _above(s, rcond)), swapped(u))
    x = ops.broadcast_to(x, swapped(inverse).shape)
    return _as_matrices(a, PseudoInverse()(x, inverse))


@_rule(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    _refuse_complex("lstsq", a, b)
    matrix, dtype, given = _matrices(a), _result_type(a, b), asarray(b, FLOAT64).node
    sides = matrices.as_column(given) if given.ndim == 1 else given
    if matrix.ndim != 2 or sides.ndim != 2:
        raise LinAlgError("lstsq takes one matrix, and a vector or a matrix")
    (m, n), count = matrix.shape, sides.shape[1]
    if common([m, sides.shape[0]]) is None:
        raise LinAlgError("Incompatible dimensions")
    sides = ops.conform(sides, (m, count))
    share = asarray(max(m, n) * 2.0**-52 if rcond is None else rcond, FLOAT64)
    u, s, v = _decomposed(matrix)
    kept = _above(s, np.where((share <= 0) | (share >= 1), 2.0**-53, share))  # as in LAPACK
    back = _scaled_back(v, s, kept)
    # Its value takes the stable order of products, and its gradient that of the pseudo-inverse.
    by_inverse = ops.matmul(PseudoInverse()(matrix, ops.matmul(back, swapped(u))), sides)
    x = StraightThrough()(by_inverse, ops.matmul(back, ops.matmul(swapped(u), sides)))
    rank, misses = ops.reduce("add", ops.cast(kept, INT32)), sides - ops.matmul(matrix, x)
    shown = sizing.measure(ops.cast(ops.compare("eq", rank, n), INT32)) if m > n else 0
    residuals = ops.slice_axis(ops.reduce("add", misses * misses, [0]), 0, 0, shown * count)
    x = ops.reshape(x, (n, *given.shape[1:]))
    return ops.cast(x, dtype), ops.cast(residuals, dtype), rank, ops.cast(s, dtype)


@_rule(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    x: Any = asarray(A)
    if rtol is not None and tol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if x.ndim < 2:
        return (x != 0).any().astype(np.intp)
    s = Tensor(svd(x, compute_uv=False, hermitian=hermitian))
    if tol is None:
        rtol = max(x.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol
        tol = s.max(-1, initial=0) * asarray(rtol)
    return np.count_nonzero(s > asarray(tol)[..., None], axis=-1)


@_rule(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    a, dtype = _matrices(x, square=p not in (None, 2, -2)), _result_type(x)
    if 0 in a.shape[-2:]:
        raise LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        s = Tensor(svdvals(x))
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        is_singular = Tensor(factor("sign", a)) == 0
        wide = asarray(x, np.result_type(dtype, FLOAT64))
        regular = np.where(is_singular[..., None, None], np.eye(wide.shape[-1]), wide)
        first, second = (np.linalg.norm(y, p, (-2, -1)) for y in (wide, Tensor(inv(regular))))
        ratio = np.where(is_singular, np.nan, first * second).astype(np.finfo(dtype).dtype)
    return np.where(np.isnan(ratio) & ~np.isnan(Tensor(a)).any((-2, -1)), np.inf, ratio)
