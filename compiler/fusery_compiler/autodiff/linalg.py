"""Gradients of solves and factorisations, by closed forms that are made of more of the same."""

from fusery.errors import UnsupportedError
from fusery.graph import Node, matrices, ops
from fusery.graph.matrices import as_row, as_scale, swapped
from fusery.graph.ops import matmul
from fusery.graph.primitives import Factor, PseudoInverse, Solve
from fusery_compiler.autodiff.rules import Cotangents, gradient_of


@gradient_of(Solve)
def solve(op: Solve, grad: Node, out: Node, a: Node, b: Node) -> Cotangents:
    for_b = op(swapped(a), grad)
    return -matmul(for_b, swapped(out)), for_b


@gradient_of(PseudoInverse)
def pseudo_inverse(op: PseudoInverse, grad: Node, out: Node, a: Node, inverse: Node) -> Cotangents:
    """Golub and Pereyra's, for a rank that stays. No product is square in the longer side."""
    if a.shape[-2] < a.shape[-1]:
        return (swapped(_for_tall_inverse(swapped(grad), swapped(out), swapped(a))),)
    return (_for_tall_inverse(grad, out, a),)


def _for_tall_inverse(grad: Node, out: Node, a: Node) -> Node:
    g, p = swapped(grad), swapped(out)
    beyond_range = g - matmul(a, matmul(out, g))
    beyond_rows = matmul(out, g - matmul(g, matmul(out, a)))
    return matmul(beyond_range, matmul(out, p)) + matmul(p, beyond_rows - matmul(grad, p))


@gradient_of(Factor)
def factor(op: Factor, grad: Node, out: Node, a: Node) -> Cotangents:
    match op.part:
        case "sign":
            return (None,)
        case "det":
            return (as_scale(grad) * Factor("cofactors")(a),)
        case "logdet":
            return (Solve()(swapped(a), as_scale(grad) * _identity(a)),)
        case "cofactors":
            total = ops.reduce("add", grad * out, (-2, -1), keepdims=True)
            return (_over_transposed(total * _identity(a) - matmul(out, swapped(grad)), a),)
        case "cholesky":
            inner = Solve()(swapped(out), _half_lower(matmul(swapped(out), grad)))
            return (_onto_lower(Solve()(swapped(out), swapped(inner))),)
        case "eigenvalues":
            vectors = Factor("eigenvectors")(a)
            return (_onto_lower(matmul(vectors * as_row(grad), swapped(vectors))),)
        case "eigenvectors":
            inner = _over_gaps(matmul(swapped(out), grad), Factor("eigenvalues")(a))
            return (_onto_lower(matmul(matmul(out, inner), swapped(out))),)
        case "q":
            return (_for_q(grad, a),)
        case "full_q":
            return (_for_q(_for_leading(grad, out, a.shape[-1]), a),)
        case "r":
            inner = matrices.symmetric(matmul(out, swapped(grad)))
            return (matmul(Factor("q")(a), _over_transposed(inner, out)),)
        case "s":
            return (matmul(Factor("u")(a) * as_row(grad), swapped(Factor("v")(a))),)
        case "u":
            return (_for_u(grad, a),)
        case "full_u":
            return (_for_u(_for_leading(grad, out, a.shape[-1]), a),)
        case "v":
            values = Factor("s")(a)
            inner = _turning(matmul(swapped(out), grad), values)
            return (matmul(Factor("u")(a) * as_row(values), matmul(inner, swapped(out))),)
    raise UnsupportedError(
        "np.linalg.qr has no gradient in the mode 'raw'", hint="use 'reduced'", where=out.origin
    )


def _for_q(grad: Node, a: Node) -> Node:
    q = Factor("q")(a)
    inner = matrices.symmetric(matmul(swapped(grad), q))
    return _over_transposed(grad - matmul(q, inner), Factor("r")(a))


def _for_u(grad: Node, a: Node) -> Node:
    u, values = Factor("u")(a), Factor("s")(a)
    overlap = matmul(swapped(u), grad)
    total = matmul(u, _turning(overlap, values) * as_row(values))
    if a.shape[-2] > a.shape[-1]:
        total += (grad - matmul(u, overlap)) / as_row(values)
    return matmul(total, swapped(Factor("v")(a)))


def _for_leading(grad: Node, basis: Node, count: int) -> Node:
    """The cotangent of the first columns of an orthogonal matrix. The others span what is left,
    and are taken not to turn within that space."""
    (first, rest), (for_first, for_rest) = (
        (ops.slice_axis(x, -1, 0, count), ops.slice_axis(x, -1, count, None)) for x in (basis, grad)
    )
    return for_first - matmul(rest, matmul(swapped(for_rest), first))


def _turning(overlap: Node, values: Node) -> Node:
    return _over_gaps(overlap - swapped(overlap), values * values)


def _over_gaps(x: Node, values: Node) -> Node:
    """x[i, j] / (values[j] - values[i]), and 0 on the diagonal."""
    apart = matrices.where("ne", x.shape)
    gaps = ops.select(apart, as_row(values) - matrices.as_column(values), 1)
    return ops.select(apart, x / gaps, 0)


def _over_transposed(x: Node, a: Node) -> Node:
    """x @ inv(a).T"""
    return swapped(Solve()(a, swapped(x)))


def _identity(a: Node) -> Node:
    return matrices.eye(a.shape, a.dtype)


def _half_lower(x: Node) -> Node:
    return ops.select(matrices.where("eq", x.shape), x * 0.5, matrices.lower(x))


def _onto_lower(grad: Node) -> Node:
    """The cotangent of a lower triangle, from that of the symmetric matrix that it stands for."""
    return _half_lower(grad + swapped(grad))
