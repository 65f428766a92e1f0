"""np.einsum, as matrix products between pairs of operands, the cheapest pair first."""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusery.array import dispatch
from fusery.array.convert import asarray, check_cast, destination, result_type
from fusery.array.rules import shapes
from fusery.array.rules.formulas import FORMULAS
from fusery.array.rules.products import grouped, multiply_matrices
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import ShapeError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.spec import accumulator, as_dtype
from fusery.sizes import common, largest

# The axes under an ellipsis have negative integers, counted from its end as broadcasting does.
Labels: TypeAlias = list[Any]


class Term(NamedTuple):
    node: Node
    labels: Labels

    def axes(self, labels: Sequence[Hashable]) -> list[int]:
        return [self.labels.index(label) for label in labels]


@implements(np.einsum, as_is=True)
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str = "K",
    casting: Any = "safe",
    optimize: Any = None,
) -> Any:
    tensors, inputs, output = _parsed(operands)
    distinct = [_diagonals(x, labels) for x, labels in zip(tensors, inputs)]
    if dtype is None:
        dtype = result_type(*tensors, *[] if out is None else [destination(out)])
    dtype = as_dtype(dtype)
    (x, labels), *others = distinct
    if not others and len(labels) == len(output) and out is None:  # a view, whatever the dtype
        view = shapes.transpose(x, [labels.index(label) for label in output])
        return view if output else dispatch.fresh(view)
    for x in tensors:
        check_cast(x, dtype, casting)
    terms = [Term(ops.cast(x.node, dtype), labels) for x, labels in distinct]
    node = ops.cast(_contracted(terms, output), dtype)
    result = dispatch.fresh(node, row_major=node.ndim < 2 or order == "C")
    return result if out is None else dispatch.write_out(out, result, casting)


def _parsed(operands: Sequence[Any]) -> tuple[list[Tensor], list[Labels], Labels]:
    if isinstance(operands[0], str):
        arrays = operands[1:]
        left, arrow, right = operands[0].replace(" ", "").replace("...", "…").partition("->")
        inputs, output = [*map(_letters, left.split(","))], _letters(right) if arrow else None
    else:
        arrays, inputs = operands[0:-1:2], [list(labels) for labels in operands[1::2]]
        output = list(operands[-1]) if len(operands) % 2 else None
    if len(arrays) != len(inputs):
        raise ValueError(f"the subscripts name {len(inputs)} operands, not {len(arrays)}")
    tensors = [asarray(a) for a in arrays]
    inputs = [_expanded(labels, x.ndim - len(labels) + 1) for labels, x in zip(inputs, tensors)]
    for labels, x in zip(inputs, tensors):
        if len(labels) != x.ndim:
            raise ShapeError(f"np.einsum: {len(labels)} subscripts do not fit {x.node.spec}")
    every = [label for labels in inputs for label in labels]
    stacked = {label for label in every if isinstance(label, int) and label < 0}
    if output is None:
        output = [..., *sorted(label for label in set(every) - stacked if every.count(label) == 1)]
    output = _expanded(output, len(stacked))
    if len(set(output)) < len(output) or not stacked <= set(output) <= set(every):
        raise ValueError("the output must name axes of the inputs, once each, and keep any '...'")
    return tensors, inputs, output


def _letters(text: str) -> Labels:
    if not all(letter.isalpha() or letter == "…" for letter in text):
        raise ValueError(f"subscripts must be letters, not {text!r}")
    return [... if letter == "…" else letter for letter in text]


def _expanded(labels: Labels, count: int) -> Labels:
    return [x for label in labels for x in (range(-count, 0) if label is ... else [label])]


def _diagonals(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """An operand whose labels all differ."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [i for i, label in enumerate(labels) if label == repeated[0]][:2]
        if x.shape[first] != x.shape[second]:
            raise ShapeError(f"np.einsum: axes '{repeated[0]}' of {x.node.spec} differ in size")
        x = shapes.diagonal_view(x, 0, first, second)
        labels = [label for i, label in enumerate(labels) if i not in (first, second)]
        labels.append(repeated[0])
    return x, labels


def _contracted(terms: list[Term], output: Labels) -> Node:
    sizes: dict[Hashable, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.node.shape):
            if size != 1 and common([sizes.setdefault(label, size), size]) is None:
                raise ShapeError(f"np.einsum: axis '{label}' has sizes {sizes[label]} and {size}")
    terms = [_conformed(term, sizes) for term in terms]
    # An axis of size 1 broadcasts, which is the same as not being there.
    terms = [_summed(t, {x for x, n in zip(t.labels, t.node.shape) if n != 1}) for t in terms]
    shape, dtype = [sizes.get(label, 1) for label in output], terms[0].node.dtype
    if 0 in sizes.values():  # no terms at all, so no 0 * inf either
        return ops.full(shape, 0, dtype)
    uses = [*output, *(label for term in terms for label in term.labels)]
    if len(terms) > 2 or any(uses.count(label) == 1 for label in sizes):
        # There are intermediate results, which NumPy does not round to half precision.
        terms = [Term(ops.cast(term.node, accumulator(dtype)), term.labels) for term in terms]

    def needed_beyond(pair: tuple[int, int]) -> set[Hashable]:
        return set(output).union(*[t.labels for i, t in enumerate(terms) if i not in pair])

    def cost(pair: tuple[int, int]) -> tuple[int, ...]:
        a, b = (set(terms[i].labels) for i in pair)
        kept = (a | b) & needed_beyond(pair)
        return not a & b, *(
            largest(math.prod(sizes[x] for x in labels)) for labels in (a | b, kept)
        )

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        product = _product(terms[pair[0]], terms[pair[1]], needed_beyond(pair), sizes)
        terms = [*(term for i, term in enumerate(terms) if i not in pair), product]
    last = _summed(terms[0], output)
    ordered = ops.transpose(last.node, last.axes([label for label in output if label in sizes]))
    return ops.reshape(ordered, shape)


def _conformed(term: Term, sizes: dict[Hashable, int]) -> Term:
    shape = [1 if n == 1 else sizes[label] for label, n in zip(term.labels, term.node.shape)]
    return Term(ops.conform(term.node, shape), term.labels)


def _summed(term: Term, keep: Collection[Hashable]) -> Term:
    axes = [i for i, label in enumerate(term.labels) if label not in keep]
    long = [axis for axis in axes if term.node.shape[axis] != 1]
    node = ops.reduce("max" if term.node.spec.kind == "b" else "add", term.node, long, True)
    node = ops.reshape(node, [size for i, size in enumerate(node.shape) if i not in axes])
    return Term(node, [label for label in term.labels if label in keep])


def _product(a: Term, b: Term, keep: set[Hashable], sizes: dict[Hashable, int]) -> Term:
    a, b = _summed(a, keep | set(b.labels)), _summed(b, keep | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [x for x in shared if x in keep], [x for x in shared if x not in keep]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    if inner and (rows or columns):
        stack = [[label] for label in batch]
        left = grouped(a.node, *map(a.axes, [*stack, rows, inner]))
        right = grouped(b.node, *map(b.axes, [*stack, inner, columns]))
        labels = batch + rows + columns
        return Term(ops.reshape(multiply_matrices(left, right), [sizes[x] for x in labels]), labels)
    # Outer products and dot products of rows fuse better as a multiplication and a sum.
    labels, dtype = a.labels + columns, a.node.dtype
    left, right = (ops.cast(_aligned(term, labels, sizes), accumulator(dtype)) for term in (a, b))
    total = _summed(Term(FORMULAS[np.multiply](left, right), labels), keep)
    return Term(ops.cast(total.node, dtype), total.labels)


def _aligned(term: Term, labels: Labels, sizes: dict[Hashable, int]) -> Node:
    ordered = ops.transpose(term.node, term.axes([x for x in labels if x in term.labels]))
    return ops.reshape(ordered, [sizes[x] if x in term.labels else 1 for x in labels])
