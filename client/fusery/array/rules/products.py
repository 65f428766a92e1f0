"""Matrix products and norms."""

import itertools
import math
from typing import Any

import numpy as np

from fusery.array import dispatch
from fusery.array.convert import Axes, asarray, axes_of, floating, integers, promoted
from fusery.array.layout import Layout
from fusery.array.rules import ufuncs
from fusery.array.rules.shapes import moveaxis
from fusery.array.sizing import conformed
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError
from fusery.graph import complexes, ops
from fusery.graph.node import Node
from fusery.graph.spec import BOOL, FLOAT_OF, INT64
from fusery.sizes import common


def multiply_matrices(a: Node, b: Node) -> Node:
    """`a @ b` for nodes of one dtype, which may be bool."""
    if a.dtype == BOOL:
        return ops.cast(ops.matmul(ops.cast(a, INT64), ops.cast(b, INT64)), BOOL)
    return ops.matmul(a, b)


@implements(np.matmul, np.linalg.matmul, as_is=True)
def matmul(x1: Any, x2: Any) -> Any:
    """Each matrix of the result is row-major, but they are stacked as those of the operands are."""
    operands = [asarray(x1), asarray(x2)]
    dtype = ufuncs.loop_of(np.matmul, operands)[-1]
    product = multiply_matrices(*[ops.cast(x.node, dtype) for x in operands])
    stacks = [Layout(x.shape[:-2], x.storage.strides and x.storage.strides[:-2]) for x in operands]
    return dispatch.fresh(product, all(stack.keeps_axis_order for stack in stacks))


@implements(np.tensordot, np.linalg.tensordot, row_major=True, no_axes="array")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Node:
    x, y = promoted(asarray(a), asarray(b))
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = axes_of(pair[0], x.ndim), axes_of(pair[1], y.ndim)
    sizes = [(x.shape[i], y.shape[j]) for i, j in zip(left, right)]
    if len(left) != len(right) or None in map(common, sizes):
        raise ShapeError(
            f"cannot multiply {x.spec} by {y.spec}: axes {left} and {right} differ in size"
        )
    partners = {j: x.shape[i] for i, j in zip(left, right)}
    y = ops.conform(y, [partners.get(j, size) for j, size in enumerate(y.shape)])
    rows = [i for i in range(x.ndim) if i not in left]
    columns = [i for i in range(y.ndim) if i not in right]
    product = multiply_matrices(grouped(x, rows, left), grouped(y, right, columns))
    return ops.reshape(product, [*(x.shape[i] for i in rows), *(y.shape[i] for i in columns)])


def grouped(x: Node, *groups: Any) -> Node:
    """`x` with each group of axes merged into one."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return ops.reshape(ops.transpose(x, [axis for group in groups for axis in group]), sizes)


@implements(np.dot, row_major=True)
def dot(a: Any, b: Any) -> Any:
    x, y = asarray(a), asarray(b)
    if not (x.ndim and y.ndim):
        return x * y
    if y.ndim <= 2:
        return multiply_matrices(*promoted(x, y))
    return tensordot(x, y, (-1, -2))


@implements(np.inner, row_major=True)
def inner(a: Any, b: Any) -> Any:
    x, y = asarray(a), asarray(b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return dot(asarray(a).ravel().conj(), asarray(b).ravel())


@implements(np.outer, row_major=True)
def outer(a: Any, b: Any) -> Any:
    return asarray(a).ravel()[:, None] * asarray(b).ravel()


@implements(np.linalg.outer, row_major=True)
def outer_of_vectors(x1: Any, x2: Any) -> Any:
    if asarray(x1).ndim != 1 or asarray(x2).ndim != 1:
        raise ValueError("it takes two vectors")
    return outer(x1, x2)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1, keepdims: bool = False) -> Any:
    x, y = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    y = conformed(y, (*y.shape[:-1], x.shape[-1]))
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"vectors of {x.shape[-1]} and {y.shape[-1]} elements have no product")
    result = np.einsum("...i,...i->...", x.conj(), y)
    return np.expand_dims(result, axis) if keepdims else result


def matvec(a: Tensor, x: Tensor) -> Any:
    if a.ndim < 2 or not x.ndim:
        raise ShapeError(f"it takes a matrix and a vector, not {a.node.spec} and {x.node.spec}")
    return matmul(a, x[..., None])[..., 0]


def vecmat(x: Tensor, a: Tensor) -> Any:
    if a.ndim < 2 or not x.ndim:
        raise ShapeError(f"it takes a vector and a matrix, not {x.node.spec} and {a.node.spec}")
    return matmul(x.conj()[..., None, :], a)[..., 0, :]


if hasattr(np, "matvec"):  # since NumPy 2.2
    implements(np.matvec)(matvec)
    implements(np.vecmat)(vecmat)


@implements(np.linalg.multi_dot, row_major=True)
def multi_dot(arrays: Any) -> Any:
    chain = [asarray(a) for a in arrays]
    if len(chain) == 2:
        return dot(*chain)
    if len(chain) < 2 or any(x.ndim != 2 for x in chain[1:-1]):
        raise ValueError("it takes two arrays or more, with only matrices between the ends")
    if any(x.shape[-1] != y.shape[0] for x, y in itertools.pairwise(chain)):
        raise ShapeError(f"cannot multiply a chain of shapes {[x.shape for x in chain]}")
    operands: list[Any] = []
    for i, x in enumerate(chain):
        operands += [x, [i, i + 1] if x.ndim == 2 else [max(i, 1)]]
    ends = [(0, chain[0]), (len(chain), chain[-1])]
    return np.einsum(*operands, [label for label, x in ends if x.ndim == 2])


@implements(np.linalg.matrix_power, as_is=True)
def matrix_power(a: Any, n: Any) -> Any:
    square, (exponent,) = asarray(a), integers(n)
    if square.ndim < 2 or square.shape[-1] != square.shape[-2]:
        raise ShapeError(f"{square.node.spec} is not a square matrix")
    if exponent < 0:
        square, exponent = asarray(np.linalg.inv(square)), -exponent
    if exponent == 3:  # NumPy's order, which shows in where infinities become NaN
        return square @ square @ square
    result = None
    while exponent:
        if exponent & 1:
            result = square if result is None else result @ square
        square, exponent = square @ square, exponent >> 1
    if result is None:
        rows, columns = (ops.iota(square.shape, square.ndim - i) for i in (2, 1))
        return np.full_like(square, Tensor(ops.compare("eq", rows, columns)))
    return result


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    x, y = asarray(a), asarray(b)
    rank = max(x.ndim, y.ndim)
    coarse, fine = ((1,) * (rank - t.ndim) + t.shape for t in (x, y))
    x = x.reshape([n for size in coarse for n in (size, 1)])
    y = y.reshape([n for size in fine for n in (1, size)])
    return (x * y).reshape([m * n for m, n in zip(coarse, fine)])


@implements(np.cross, no_axes="array")
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = (
        list(moveaxis(*pair, 0)) for pair in zip(promoted(asarray(a), asarray(b)), (axisa, axisb))
    )
    if not {len(x), len(y)} <= {2, 3}:
        raise ShapeError(f"a cross product takes vectors of 2 or 3, not {len(x)} and {len(y)}")

    def minor(i: int, j: int) -> Any:
        """A vector of 2 has no third element, rather than a 0 that an infinity could meet."""
        if i >= len(x) or j >= len(y):
            return -(x[j] * y[i])
        return x[i] * y[j] if j >= len(x) or i >= len(y) else x[i] * y[j] - x[j] * y[i]

    if len(x) == len(y) == 2:
        return minor(0, 1)
    return moveaxis(np.stack([minor(1, 2), minor(2, 0), minor(0, 1)], -1), -1, axisc)


@implements(np.linalg.cross)
def cross_of_three(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    if asarray(x1).shape[axis] != 3 or asarray(x2).shape[axis] != 3:
        raise ValueError("it takes vectors of 3")
    return cross(x1, x2, axis=axis)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return asarray(a).diagonal(offset, axis1, axis2).sum(-1, dtype)


@implements(np.linalg.trace)
def stacked_trace(x: Any, *, offset: int = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Any:
    wide, dtype = floating(x)
    axis = axes_of(axis, wide.ndim)
    if ord == 2:
        result = np.sqrt(
            Tensor(complexes.squared_magnitude(wide.node)).sum(axis, keepdims=keepdims)
        )
    elif ord == math.inf:
        result = abs(wide).max(axis, keepdims=keepdims, initial=0)
    elif ord == -math.inf:
        result = abs(wide).min(axis, keepdims=keepdims)
    elif ord == 0:
        result = (wide != 0).sum(axis, keepdims=keepdims)
    else:
        result = (abs(wide) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return result.astype(FLOAT_OF.get(dtype, dtype))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    tensor = asarray(x)
    axes = axes_of(axis, tensor.ndim)
    if axis is not None and len(axes) not in (1, 2):
        raise ValueError(f"a norm is over one axis or two, not {len(axes)}")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return vector_norm(tensor, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(tensor, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(moveaxis(tensor, axes, (-2, -1)))
        result = vector_norm(values, axis=-1, ord=1 if ord == "nuc" else ord * math.inf)
        return np.expand_dims(result, axes) if keepdims else result
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"there is no norm of order {ord!r} over {len(axes)} axes")
    summed, compared = axes if abs(ord) == 1 else reversed(axes)
    sums = vector_norm(tensor, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(math.inf, ord))
    return result if keepdims else result.squeeze(axes)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
