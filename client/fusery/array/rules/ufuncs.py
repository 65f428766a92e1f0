"""Calls of ufuncs and operators. NumPy itself chooses each one's loop, and so its dtypes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusery.array import dispatch, table
from fusery.array.convert import (
    NUMBERS,
    asarray,
    checked,
    destination,
    dtype_of,
    node_as,
    operand,
    truth,
    weak_type,
)
from fusery.array.rules.formulas import FORMULAS
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import DTypeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.graph.spec import BOOL, FLOAT64, INT64, SHORT_NAMES, DType

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_PRODUCTS = ("matmul", "vecdot", "matvec", "vecmat")


def loop_of(
    ufunc: np.ufunc, operands: Sequence[Any], dtype: Any = None, casting: Any = "same_kind"
) -> tuple[DType, ...]:
    """The dtypes of the operands and results of the loop that NumPy would run."""
    given = [weak_type(x) or dtype_of(x) for x in operands]
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    try:
        loop = ufunc.resolve_dtypes(
            (*given, *[None] * ufunc.nout), signature=wanted, casting=casting
        )
    except TypeError as error:
        listed = " and ".join(np.dtype(kind).name for kind in given)
        raise DTypeError(f"np.{ufunc.__name__} of {listed}: {error}") from None
    return tuple(loop)


def _comparable(operands: list[Any]) -> list[Any]:
    """Integers compare exactly, even with a Python integer that their dtype cannot hold."""
    if any(dtype_of(x).kind == "f" for x in operands):
        return operands
    exact = []
    for x, other in zip(operands, reversed(operands)):
        if isinstance(x, Tensor):
            x = asarray(x) if x.weak else x
        elif type(x) is int and dtype_of(other) != BOOL:
            limits = np.iinfo(dtype_of(other))
            if not limits.min <= x <= limits.max:
                x = asarray(np.inf if x > 0 else -np.inf)
        exact.append(x)
    return exact


def _elementwise(ufunc: np.ufunc, operands: list[Any], dtype: Any, casting: Any) -> Any:
    if ufunc not in FORMULAS:
        raise table.unsupported(ufunc)
    if ufunc in _LOGICAL:
        return FORMULAS[ufunc](*map(truth, operands))
    if ufunc in _COMPARISONS:
        operands = _comparable(operands)
    loop = loop_of(ufunc, operands, dtype, casting)
    if any(kind not in SHORT_NAMES for kind in loop):  # such as long long, which equals int64
        loop = tuple(np.dtype(kind.name) for kind in loop)
    return FORMULAS[ufunc](*map(node_as, operands, loop))


@implements(np.ufunc.__call__, as_is=True)
def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    **options: Any,
) -> Any:
    inputs, out = inputs[: ufunc.nin], inputs[ufunc.nin :] or out
    operands = [operand(x) for x in inputs]
    if ufunc.__name__ in _PRODUCTS:
        arrays = [asarray(x, dtype) for x in operands]
        result = dispatch.call(ufunc, *arrays, **options)
    elif options:
        raise UnsupportedError(f"np.{ufunc.__name__} on traced arrays takes no {min(options)}=")
    else:
        nodes = _elementwise(ufunc, operands, dtype, casting)
        result = dispatch.fresh(nodes, dispatch.in_axis_order(operands))
    if out is None and where is True:
        return result
    targets = out if isinstance(out, tuple) else (out,) * ufunc.nout
    results = result if isinstance(result, tuple) else (result,)
    stored = [_store(x, target, where, casting) for x, target in zip(results, targets)]
    return stored[0] if ufunc.nout == 1 else tuple(stored)


def _store(result: Tensor, out: Any, where: Any, casting: Any) -> Tensor:
    if out is None:
        return result if where is True else Tensor(ops.select(truth(where), result.node, 0))
    target = destination(out)
    before = target.node
    dispatch.write_out(target, Tensor(ops.broadcast_to(result.node, target.shape)), casting)
    if where is not True:
        mask = ops.broadcast_to(truth(where), target.shape)
        target.storage.store(ops.select(mask, target.node, before))
    return target


@implements(operator.call, as_is=True)
def operate(ufunc: np.ufunc, *operands: Any) -> Any:
    """An operator. Between Python numbers it follows Python, and gives a Python number."""
    if not all(x.weak if isinstance(x, Tensor) else type(x) in NUMBERS for x in operands):
        if ufunc is np.power and type(operands[1]) is int and operands[1] == 2:
            return call(np.square, operands[0])
        return call(ufunc, *operands)
    numbers = [asarray(x) for x in operands]
    if ufunc not in _BITWISE:
        numbers = [asarray(x, INT64) if x.dtype == BOOL else x for x in numbers]
    if ufunc is np.power and all(x.dtype == INT64 for x in numbers):
        numbers = _integer_power(numbers[0].node, numbers[1].node, operands[1])
    result = call(ufunc, *numbers)
    for part in result if isinstance(result, tuple) else (result,):
        part.weak = True
    return result


def _integer_power(base: Node, exponent: Node, given: Any) -> list[Tensor]:
    """Python makes a float of a negative power, so the dtype must not hang on a run-time sign."""
    if isinstance(given, Tensor):
        return [Tensor(base), Tensor(checked(exponent, ops.compare("ge", exponent, 0)))]
    return [Tensor(ops.cast(base, FLOAT64) if given < 0 else base), Tensor(exponent)]


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = asarray(a), asarray(b)
    return call(ufunc, a.reshape(a.shape + (1,) * b.ndim), b, **options)
