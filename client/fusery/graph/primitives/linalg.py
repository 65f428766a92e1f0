"""Linear algebra on stacks of matrices. The compiler differentiates these by their closed forms,
and then spells them out as loops and products, in float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusery.errors import LinAlgError, ShapeError
from fusery.graph.node import Primitive, primitive
from fusery.graph.primitives import checks
from fusery.graph.spec import FLOAT64, Array, Spec
from fusery.sizes import is_open

SINGULAR, INDEFINITE = "Singular matrix", "Matrix is not positive definite"  # NumPy's words
TIE = 1 - 1e-6  # an element that is this share of the largest counts as that


def _signs(columns: Array) -> Any:
    """The sign of the first largest element of each column."""
    first = np.argmax(abs(columns) >= TIE * abs(columns).max(-2, keepdims=True), -2, keepdims=True)
    return np.sign(np.take_along_axis(columns, first, -2))


def _eigenvectors(a: Array) -> Any:
    vectors = np.linalg.eigh(a).eigenvectors
    return vectors * _signs(vectors)


def _singular_vectors(a: Array, full: bool = False) -> tuple[Any, Any]:
    left, _, right = np.linalg.svd(a, full)
    left[..., : a.shape[-1]] *= (signs := _signs(right.mT))
    return left, right.mT * signs


def _cofactors(a: Array) -> Any:
    left, values, right = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return np.linalg.det(left @ right)[..., None, None] * (left * others[..., None, :]) @ right


def _if_finite(function: Callable[[Array], Any], lower: bool = False) -> Callable[[Array], Any]:
    """The function, with NaN for a matrix that is not finite."""

    def guarded(a: Array) -> Any:
        finite: Any = np.isfinite(np.tril(a) if lower else a).all((-2, -1), keepdims=True)
        result = function(np.where(finite, a, 0))
        return np.where(finite if result.ndim == a.ndim else finite[..., 0], result, np.nan)

    return guarded


class Part(NamedTuple):
    takes: str  # the axes of the matrix, with m >= n
    gives: str
    numpy: Callable[[Array], Any]


PARTS = {
    "det": Part("nn", "", np.linalg.det),
    "sign": Part("nn", "", lambda a: np.linalg.slogdet(a).sign),
    "logdet": Part("nn", "", lambda a: np.linalg.slogdet(a).logabsdet),
    "cofactors": Part("nn", "nn", _if_finite(_cofactors)),
    # These three read only the lower triangle.
    "cholesky": Part("nn", "nn", np.linalg.cholesky),
    "eigenvalues": Part("nn", "n", _if_finite(np.linalg.eigvalsh, lower=True)),
    "eigenvectors": Part("nn", "nn", _if_finite(_eigenvectors, lower=True)),
    "q": Part("mn", "mn", lambda a: np.linalg.qr(a).Q),
    "full_q": Part("mn", "mm", lambda a: np.linalg.qr(a, "complete").Q),
    "r": Part("mn", "nn", lambda a: np.linalg.qr(a, "r")),
    "reflectors": Part("mn", "nm", lambda a: np.linalg.qr(a, "raw")[0]),
    "tau": Part("mn", "n", lambda a: np.linalg.qr(a, "raw")[1]),
    # a = u @ diag(s) @ v.T
    "s": Part("mn", "n", _if_finite(np.linalg.svdvals)),
    "u": Part("mn", "mn", _if_finite(lambda a: _singular_vectors(a)[0])),
    "full_u": Part("mn", "mm", _if_finite(lambda a: _singular_vectors(a, full=True)[0])),
    "v": Part("mn", "nn", _if_finite(lambda a: _singular_vectors(a)[1])),
}


def _check_matrices(what: str, a: Spec, square: bool) -> None:
    checks.kinds(what, a, "f")
    if a.ndim < 2 or any(map(is_open, a.shape[-2:])):
        raise ShapeError(f"{what} takes matrices of a fixed size, not {a}")
    rows, columns = a.shape[-2:]
    if not 0 < columns <= rows or (square and rows != columns):
        raise ShapeError(f"{what} takes {'square' if square else 'tall'} matrices, not {a}")


def _in_float64(function: Callable[..., Any], *operands: Array) -> Array:
    try:
        result = function(*(x.astype(FLOAT64) for x in operands))
    except np.linalg.LinAlgError as error:
        raise LinAlgError(str(error)) from None
    return np.asarray(result).astype(operands[0].dtype)


@primitive
class Factor(Primitive):
    """One part of a factorisation. Parts of the same matrix share their work."""

    part: str

    raises = True
    version = 4

    def infer(self, a: Spec) -> Spec:
        checks.known(self.part, PARTS, "matrix")
        takes, gives, _ = PARTS[self.part]
        _check_matrices(self.part, a, square=takes == "nn")
        sizes = dict(zip(takes, a.shape[-2:]))
        return Spec((*a.shape[:-2], *(sizes[axis] for axis in gives)), a.dtype)

    def evaluate(self, a: Array) -> Array:
        return _in_float64(PARTS[self.part].numpy, a)


@primitive
class Solve(Primitive):
    """The x of `a @ x = b`, for equal stacks of matrices."""

    raises = True
    version = 4

    def infer(self, a: Spec, b: Spec) -> Spec:
        _check_matrices("solve", a, square=True)
        checks.same_dtype("solve", a, b)
        if a.shape[:-1] != b.shape[:-1]:
            raise ShapeError(f"cannot solve {a} for {b}")
        return b

    def evaluate(self, a: Array, b: Array) -> Array:
        return _in_float64(np.linalg.solve, a, b)


@primitive
class PseudoInverse(Primitive):
    """`inverse`, with the gradient that it has as the pseudo-inverse of a. That of the singular
    vectors which it is made from does not exist where singular values repeat."""

    version = 4

    def infer(self, a: Spec, inverse: Spec) -> Spec:
        checks.same_dtype("pinv", a, inverse)
        if a.ndim < 2 or inverse.shape != (*a.shape[:-2], a.shape[-1], a.shape[-2]):
            raise ShapeError(f"{inverse} is no inverse of {a}")
        return inverse

    def evaluate(self, a: Array, inverse: Array) -> Array:
        return inverse
