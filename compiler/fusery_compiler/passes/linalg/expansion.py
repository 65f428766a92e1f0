"""The pass, which picks the algorithm for each node, and runs each only once on a matrix."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import TypeVar

from fusery.errors import LinAlgError
from fusery.graph import Graph, Node, matrices, ops, origin
from fusery.graph.control import Control
from fusery.graph.matrices import diagonal, swapped
from fusery.graph.primitives import Broadcast, Factor, PseudoInverse, Solve, Transpose
from fusery.graph.primitives.linalg import INDEFINITE, SINGULAR
from fusery.graph.spec import FLOAT64, INT64
from fusery_compiler.passes.linalg import elimination, lanes, reflections, spectra
from fusery_compiler.passes.linalg.lanes import for_stack, magnitude
from fusery_compiler.passes.rewriting import Pass

G = TypeVar("G", bound=Graph)

_BY_LU = {"det", "sign", "logdet", "cofactors"}


def has_linalg(graph: Graph) -> bool:
    return any(isinstance(node.op, Factor | Solve | PseudoInverse) for node in graph.every_node)


def _expanded(graph: G) -> G:
    new: dict[Node, Node] = {}
    wanted: dict[Node, set[str]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node.op, Factor | Solve):
            part = node.op.part if isinstance(node.op, Factor) else "det"
            wanted[_unrepeated(node.operands[0])].add(part)

    @cache
    def matrix(a: Node) -> _Matrix:
        return _Matrix(ops.cast(new[a], FLOAT64), wanted[a])

    for node in graph.nodes:
        operands = [new[x] for x in node.operands]
        with origin(node.origin):
            match node.op:
                case Factor(part):
                    result = matrix(_unrepeated(node.operands[0])).factor(part)
                    new[node] = ops.broadcast_to(ops.cast(result, node.dtype), node.shape)
                case Solve():
                    a, b = _unrepeated(node.operands[0]), ops.cast(operands[1], FLOAT64)
                    new[node] = ops.cast(_solution(a, b, matrix), node.dtype)
                case PseudoInverse():
                    new[node] = operands[1]
                case Control() if any(map(has_linalg, node.op.bodies)):
                    new[node] = node.op.with_bodies(_expanded)(*operands)
                case _:
                    new[node] = node.with_operands(operands)
    return graph.with_roots(new[node] for node in graph.roots)


expand_linalg = Pass("linalg", _expanded)


def _unrepeated(a: Node) -> Node:
    """The matrices that a stack repeats."""
    repeats = isinstance(a.op, Broadcast) and a.operands[0].shape[-2:] == a.shape[-2:]
    return a.operands[0] if repeats else a


class _Matrix:
    """A stack of them, with the factorisations that the `wanted` parts need."""

    def __init__(self, a: Node, wanted: set[str]) -> None:
        self.a, self.wanted, self.rank = a, wanted, a.ndim - 2
        self.m, self.n = a.shape[-2:]

    def factor(self, part: str) -> Node:
        match part:
            case "cholesky":
                return _if_regular(
                    for_stack(elimination.cholesky, self.rank, self.a)[0], INDEFINITE
                )
            case "eigenvalues" | "eigenvectors":
                return self._eigh[part == "eigenvectors"]
            case "s" | "full_u" | "v":
                return self._svd[("s", "full_u", "v").index(part)]
            case "reflectors" | "tau":
                return self._qr[part == "tau"]
            case "full_q":
                return self._q
            case "u" | "q":
                return ops.slice_axis(self.factor(f"full_{part}"), -1, 0, self.n)
            case "r":
                return swapped(matrices.lower(ops.slice_axis(self._qr[0], -1, 0, self.n)))
        return _by_lu(part, self.a, *self.lu[:2])

    @cached_property
    def lu(self) -> list[Node]:
        return for_stack(elimination.lu, self.rank, self.a)

    @cached_property
    def _eigh(self) -> list[Node]:
        eigh = partial(spectra.eigh, vectors="eigenvectors" in self.wanted)
        return for_stack(eigh, self.rank, matrices.symmetric(self.a))

    @cached_property
    def _svd(self) -> list[Node]:
        width = self.m if "full_u" in self.wanted else self.n if self.wanted & {"u", "v"} else 0
        return for_stack(partial(spectra.svd, width=width), self.rank, self.a)

    @cached_property
    def _qr(self) -> list[Node]:
        return for_stack(reflections.qr, self.rank, self.a)

    @cached_property
    def _q(self) -> Node:
        width = self.m if "full_q" in self.wanted else self.n
        return for_stack(partial(_columns_of_q, width=width), self.rank, *self._qr)[0]


def _columns_of_q(columns: Node, tau: Node, width: int) -> list[Node]:
    way = reflections.Reflections(reflections.vectors_in(columns), tau)
    return [lanes.transposed(way.undone(lanes.identity(width, *columns.shape[1:])))]


def _by_lu(part: str, a: Node, packed: Node, order: Node) -> Node:
    pivots = diagonal(packed)
    if part == "cofactors":
        # det(a) inv(a) is accurate however near to singular a is, if both share their pivots.
        size = ops.reduce("max", magnitude(a), (-2, -1))
        least = matrices.as_column(ops.binary("max", size * 2.0**-53, 1e-150))
        pivots = ops.select(ops.compare("eq", pivots, 0), least, pivots)
    earlier, later = matrices.as_column(order), matrices.as_row(order)
    inversions = ops.compare("gt", earlier, later) & matrices.where("lt", a.shape)
    flips = ops.reduce("add", ops.cast(inversions, INT64), (-2, -1))
    flips += ops.reduce("add", ops.cast(ops.compare("lt", pivots, 0), INT64), [-1])
    is_singular = ops.reduce("max", ops.compare("eq", pivots, 0), [-1])
    sign = ops.select(is_singular, 0, ops.cast(1 - 2 * (flips & 1), FLOAT64))
    logdet = ops.reduce("add", ops.unary("log", magnitude(pivots)), [-1])
    det = sign * ops.unary("exp", logdet)
    if part != "cofactors":
        return {"sign": sign, "logdet": logdet, "det": det}[part]
    unit = matrices.eye(a.shape, FLOAT64)
    (inverse,) = for_stack(_with_lu, a.ndim - 2, packed, pivots, order, unit)
    return swapped(inverse) * matrices.as_scale(det)


def _if_regular(triangle: Node, message: str) -> Node:
    holds = ops.reduce("min", ops.compare("ne", diagonal(triangle), 0))
    return ops.ensure(triangle, holds, LinAlgError, message)


def _solution(a: Node, b: Node, matrix: Callable[[Node], _Matrix]) -> Node:
    """A matrix that is known to be a triangle is not factorised, nor one whose transpose is."""
    rank = a.ndim - 2
    source = a.operands[0] if a.op == Transpose((*range(rank), rank + 1, rank)) else a
    if source.op in (Factor("cholesky"), Factor("r")):
        triangle = _if_regular(matrix(a).a, SINGULAR)
        is_lower = (source.op == Factor("cholesky")) == (source is a)
        solve = elimination.forward if is_lower else elimination.backward
        return _for_sides(lambda *given: [solve(*given)], [triangle, diagonal(triangle)], b)
    is_reused = source is not a and bool(matrix(source).wanted & _BY_LU)
    packed, order, places = matrix(source if is_reused else a).lu
    pivots = diagonal(packed)
    pivots = ops.ensure(pivots, ops.compare("ne", pivots, 0), LinAlgError, SINGULAR)
    if is_reused:
        return _for_sides(_with_transposed_lu, [packed, pivots, places], b)
    return _for_sides(_with_lu, [packed, pivots, order], b)


def _for_sides(solve: lanes.Algorithm, factors: list[Node], b: Node) -> Node:
    """Where one matrix serves a stack of right-hand sides, those become further columns."""
    rank, stack = b.ndim - 2, factors[0].shape[:-2]
    shared = [axis for axis in range(rank) if stack[axis] != b.shape[axis]]
    perm = [*(axis for axis in range(rank) if axis not in shared), rank, *shared, rank + 1]
    moved = ops.transpose(b, perm)
    columns = math.prod(moved.shape[-1 - len(shared) :])
    (x,) = for_stack(solve, rank, *factors, ops.reshape(moved, (*stack, b.shape[-2], columns)))
    return ops.untranspose(ops.reshape(x, moved.shape), perm)


def _with_lu(packed: Node, pivots: Node, order: Node, b: Node) -> list[Node]:
    y = elimination.forward(packed, ops.full_like(pivots, 1), lanes.rows_at(b, order))
    return [elimination.backward(packed, pivots, y)]


def _with_transposed_lu(packed: Node, pivots: Node, places: Node, b: Node) -> list[Node]:
    packed = lanes.transposed(packed)
    y = elimination.forward(packed, pivots, b)
    return [lanes.rows_at(elimination.backward(packed, ops.full_like(pivots, 1), y), places)]
