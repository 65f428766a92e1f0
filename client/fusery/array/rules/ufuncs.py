"""Calls of ufuncs and operators. NumPy itself chooses each one's loop, and so its dtypes."""

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusery.array import dispatch, recording, sizing, table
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
from fusery.array.tensor import Tensor, traced
from fusery.errors import DTypeError, OpenSizeError, UnsupportedError
from fusery.graph import ops
from fusery.graph.integers import range_of
from fusery.graph.node import Node
from fusery.graph.primitives import SizeValue
from fusery.graph.spec import BOOL, FLOAT64, INT64, SHORT_NAMES, DType
from fusery.sizes import Condition, always, is_open, largest

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_ON_SIZES: dict[np.ufunc, Callable[..., int]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.absolute: abs,
    np.equal: lambda a, b: a <= b <= a,
    np.not_equal: lambda a, b: not a <= b <= a,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
_DIVISIONS = (np.divide, np.floor_divide, np.remainder, np.divmod)
_PRODUCTS = ("matmul", "vecdot", "matvec", "vecmat")


def loop_of(
    ufunc: np.ufunc,
    operands: Sequence[Any],
    dtype: Any = None,
    casting: Any = "same_kind",
    signature: Any = None,
) -> tuple[DType, ...]:
    """The dtypes of the operands and results of the loop that NumPy would run."""
    given = [weak_type(x) or dtype_of(x) for x in operands]
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    try:
        if signature is not None and dtype is not None:
            raise TypeError("dtype= and signature= cannot both be given")
        if casting not in ("same_kind", "unsafe"):
            # These only forbid, and resolve_dtypes crashes on them if an operand is a number.
            empty = [kind() if isinstance(kind, type) else np.empty((0, 0), kind) for kind in given]
            ufunc(*empty, signature=signature or wanted, casting=casting)
            casting = "same_kind"
        loop = ufunc.resolve_dtypes(
            (*given, *[None] * ufunc.nout), signature=signature or wanted, casting=casting
        )
    except TypeError as error:
        listed = " and ".join(np.dtype(kind).name for kind in given)
        raise DTypeError(f"np.{ufunc.__name__} of {listed}: {error}") from None
    # Some have another name for one of ours, such as long long for int64.
    return tuple(kind if kind in SHORT_NAMES else np.dtype(kind.name) for kind in loop)


def _comparable(operands: list[Any]) -> list[Any]:
    """Integers compare exactly, even with a Python integer that their dtype cannot hold."""
    if any(dtype_of(x).kind in "fc" for x in operands):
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


def _elementwise(ufunc: np.ufunc, operands: list[Any], **choice: Any) -> Any:
    if ufunc not in FORMULAS:
        raise table.unsupported(ufunc)
    if ufunc in _LOGICAL and "signature" not in choice:
        if choice:
            loop_of(ufunc, [asarray(x) for x in operands], **choice)
        return FORMULAS[ufunc](*map(truth, operands))
    if ufunc in _COMPARISONS and "signature" not in choice:
        operands = _comparable(operands)
    return FORMULAS[ufunc](*map(node_as, operands, loop_of(ufunc, operands, **choice)))


@implements(np.ufunc.__call__, as_is=True)
def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    order: Any = "K",
    **options: Any,
) -> Any:
    inputs, out = inputs[: ufunc.nin], inputs[ufunc.nin :] or out
    operands = [operand(x) for x in inputs]
    casting = options.get("casting", "same_kind")
    choice = {key: options.pop(key) for key in ("dtype", "casting", "signature") if key in options}
    if ufunc.__name__ in _PRODUCTS:
        operands = [asarray(x) for x in operands]
        if choice:
            operands = list(map(asarray, operands, loop_of(ufunc, operands, **choice)))
        result = dispatch.call(ufunc, *operands, **options)
        result = result.copy(order) if order == "F" and result.ndim else result
    elif options:
        raise UnsupportedError(f"np.{ufunc.__name__} on traced arrays takes no {min(options)}=")
    else:
        row_major = order == "C" or (order != "F" and dispatch.in_axis_order(operands))
        result = dispatch.fresh(_elementwise(ufunc, operands, **choice), row_major)
    if out is None and where is True:
        return result
    targets = out if isinstance(out, tuple) else (out,) * ufunc.nout
    results = result if isinstance(result, tuple) else (result,)
    parts = [stored(x, target, where, casting) for x, target in zip(results, targets)]
    return parts[0] if ufunc.nout == 1 else tuple(parts)


def stored(result: Tensor, out: Any, where: Any = True, casting: Any = "same_kind") -> Tensor:
    """A result, as the keywords of a ufunc deliver it."""
    if out is None:
        if where is not True:
            chosen = ops.select(truth(where), result.node, 0)
            result = dispatch.fresh(chosen, dispatch.in_axis_order([result, where]))
        return result
    target = destination(out)
    before, mask = target.node, truth(where)  # which may be a view of the target
    dispatch.write_out(target, Tensor(ops.broadcast_to(result.node, target.shape)), casting)
    if where is not True:
        target.storage.store(ops.select(ops.broadcast_to(mask, target.shape), target.node, before))
    return target


@implements(operator.call, as_is=True)
def operate(ufunc: np.ufunc, *operands: Any) -> Any:
    """An operator. Between Python numbers it follows Python, and gives a Python number."""
    operands = tuple(map(traced, operands))
    if (size := _on_sizes(ufunc, operands)) is not None:
        return traced(size)
    if not all(x.weak if isinstance(x, Tensor) else type(x) in NUMBERS for x in operands):
        if ufunc is np.power and type(operands[1]) is int and operands[1] == 2:
            return call(np.square, operands[0])
        return call(ufunc, *operands)
    numbers = [asarray(x) for x in operands]
    if ufunc not in _BITWISE:
        numbers = [asarray(x, INT64) if x.dtype == BOOL else x for x in numbers]
    if sizing.was_opened(*numbers):
        _as_in_python(ufunc, numbers)
    if ufunc is np.power and all(x.dtype == INT64 for x in numbers):
        numbers = _integer_power(numbers[0].node, numbers[1].node, operands[1])
    result = call(ufunc, *numbers)
    for part in result if isinstance(result, tuple) else (result,):
        part.weak = True
    return result


def _as_in_python(ufunc: np.ufunc, numbers: list[Any]) -> None:
    """Rule out the sizes at which Python raises, or gives a complex number or a huge integer."""
    last = numbers[-1]
    if ufunc in _DIVISIONS and isinstance(last.node.op, SizeValue):
        ops.require(last.node, 1, abs(last.node.op.size))
    elif ufunc in _DIVISIONS and not recording.obvious_value(last.node):
        sizing.assume(last != 0)
    elif ufunc in (np.add, np.subtract, np.multiply, np.power, np.left_shift):
        is_whole = all(x.dtype == INT64 for x in numbers)
        floats: list[Any] = [asarray(x, FLOAT64) for x in numbers]
        if is_whole and ufunc in (np.power, np.left_shift) and recording.sources_of(last.node):
            raise recording.limit(recording.unknown(last.node, "a power", ""))
        if is_whole and ufunc is np.left_shift:
            sizing.assume(abs(np.ldexp(floats[0], last)) < 2.0**62)
        elif ufunc is np.power:
            sizing.assume(abs(call(ufunc, *floats)) < (2.0**62 if is_whole else np.inf))
        elif is_whole and max(map(abs, range_of(call(ufunc, *numbers).node))) >= 2**63:
            sizing.assume(abs(call(ufunc, *floats)) < 2.0**62)


def as_size(x: Any) -> int | None:
    """What a Python int is, be it a literal or a traced size."""
    if isinstance(x, Tensor) and x.weak and isinstance(x.node.op, SizeValue):
        return x.node.op.size
    return x if type(x) is int else None


def _on_sizes(ufunc: np.ufunc, operands: Sequence[Any]) -> int | None:
    """Arithmetic on open sizes gives a size, and a comparison a bool if their bounds decide it."""
    found: list[Any] = list(map(as_size, operands))
    if None in found or not any(map(is_open, found)):
        return None
    result = None
    if ufunc is np.power and not is_open(found[1]) and 0 <= found[1] <= 8:
        result = math.prod([found[0]] * found[1])
    elif ufunc in (np.equal, np.not_equal) and Condition(found[0], "==", found[1]).never_holds:
        return ufunc is np.not_equal
    elif ufunc in _ON_SIZES and (ufunc not in _DIVISIONS or always(found[1] - 1)):
        with contextlib.suppress(OpenSizeError):
            result = _ON_SIZES[ufunc](*found)
    if result is not None and largest(abs(result)) >= 2**63:
        raise recording.limit(recording.needs_number(result, "an integer beyond 64 bits"))
    return result


def _integer_power(base: Node, exponent: Node, given: Any) -> list[Tensor]:
    """Python makes a float of a negative power, so the dtype must not hang on a run-time sign."""
    if isinstance(given, Tensor):
        return [Tensor(base), Tensor(checked(exponent, ops.compare("ge", exponent, 0)))]
    return [Tensor(ops.cast(base, FLOAT64) if given < 0 else base), Tensor(exponent)]


@implements(np.ufunc.outer, as_is=True)
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = asarray(a), asarray(b)
    return call(ufunc, a.reshape(a.shape + (1,) * b.ndim), b, **options)
