"""The one way from a NumPy function to its rule."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import masked, recording, sizing, table
from fusery.array.convert import destination, node_as
from fusery.array.layout import Layout, strides_of
from fusery.array.memory import ArrayMemory
from fusery.array.tensor import Tensor
from fusery.errors import (
    ArgumentError,
    DTypeError,
    FuseryError,
    OpenSizeError,
    OutOfRangeError,
    ShapeError,
    UnsupportedError,
)
from fusery.graph.node import Node, current_origin
from fusery.graph.spec import SHORT_NAMES
from fusery.sizes import is_open

_NO_VALUE = vars(np)["_NoValue"]  # the default that wrappers of NumPy pass on
_IRRELEVANT = ("subok", "like", "device")  # keywords: there is one class of array


@table.dispatcher
def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a NumPy function to arguments among which are tensors."""
    if axis := masked.axis_kept_by(function, args, kwargs):
        with contextlib.suppress(masked.NeedsSize):
            return masked.mapped(axis, function, *args, **kwargs)
    if function in table.RULES and len(args) > (first := _named_parameters(function))[0]:
        args, kwargs = _by_name(*first, args, kwargs)
    if "out" in kwargs and recording.active.get() is None:
        (out, *others) = kwargs["out"] if isinstance(kwargs["out"], tuple) else (kwargs["out"],)
        if isinstance(out, np.ndarray) and not others:  # `array += lazy` cannot wait
            out[...] = call(function, *args, **{**kwargs, "out": Tensor(out)}).numpy()
            return out
    rule = table.RULES.get(function)
    try:
        if rule is None:
            raise table.unsupported(function)
        return _apply(function, rule, args, kwargs)
    except FuseryError as error:
        error.where = error.where or current_origin()
        if isinstance(error, OpenSizeError):
            error.hint = error.hint or f"{table.name_of(function)} needs a fixed size there"
            recording.limit(error)
        elif isinstance(error, ShapeError) and _has_open_axis((args, kwargs)):
            recording.limit(error)  # at a size of 1, NumPy might broadcast instead
        if not isinstance(error, UnsupportedError):
            raise
        if (known := folded((args, kwargs))) is None:
            nodes = [x.node for x in trees.flatten((args, kwargs))[0] if isinstance(x, Tensor)]
            if rule is None and recording.shapes_decide(*nodes):  # as in np.hanning(n)
                node = next(filter(recording.shapes_decide, nodes))
                raise recording.limit(
                    recording.unknown(node, table.name_of(function), "")
                ) from None
            recording.limit(error)
            raise
    # What we cannot trace is still fine on literals, as in np.linalg.inv(np.eye(3)).
    operands = [x for x in trees.flatten(args)[0] if isinstance(x, Tensor)]
    return as_literals(function(*known[0], **known[1]), operands)


def _has_open_axis(arguments: Any) -> bool:
    return any(isinstance(x, Tensor) and x.node.spec.is_open for x in trees.flatten(arguments)[0])


@functools.cache
def _named_parameters(function: Any) -> tuple[int, list[str]]:
    """The place of `out` or `subok` in NumPy's signature, and the parameters from there on."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # before 2.4, what NumPy writes in C has no signature
        return sys.maxsize, []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    first = next((i for i, name in enumerate(names) if name in ("out", "subok")), sys.maxsize)
    return first, names[first:]


def _by_name(first: int, names: list[str], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Rules take those by name. Too many arguments, or one given twice, are left to fail."""
    named = dict(zip(names, args[first:]))
    if len(named) < len(args) - first or named.keys() & kwargs.keys():
        return args, kwargs
    return args[:first], named | kwargs


def _apply(function: Any, rule: table.Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    out = None if rule.as_is else kwargs.get("out")
    handled = _IRRELEVANT if rule.as_is else (*_IRRELEVANT, "out")
    kwargs = {
        key: value for key, value in kwargs.items() if key not in handled and value is not _NO_VALUE
    }
    if isinstance(out, tuple):
        (out,) = out
    if out is not None and "out" in inspect.signature(rule.function).parameters:
        kwargs["out"] = destination(out)  # for its dtype
    try:
        result = rule.function(*args, **kwargs)
    except FuseryError:
        raise
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise _reworded(error, function, rule, args, kwargs) from error
    if not rule.as_is:
        result = fresh(result, rule.row_major or copy_by_rows([*args, *kwargs.values(), result]))
    if rule.no_axes and not isinstance(result, tuple) and not result.ndim:
        given = args[0] if args and rule.no_axes == "as given" else None
        result = Tensor.over(result.storage, isinstance(given, Tensor) and given.scalar)
    return result if out is None else write_out(out, result)


def _reworded(
    error: Exception, function: Any, rule: table.Rule, args: Any, kwargs: Any
) -> FuseryError:
    """One of NumPy's or Python's complaints as ours, of the same built-in class."""
    name = table.name_of(args[0] if args and isinstance(args[0], np.ufunc) else function)
    try:
        inspect.signature(rule.function).bind(*args, **kwargs)
    except TypeError as mismatch:
        return UnsupportedError(f"{name} on traced arrays: {mismatch}", hint=table.CALL_OUTSIDE)
    if isinstance(error, np.exceptions.AxisError):
        return ShapeError(f"{name}: {error}")
    kind = OutOfRangeError if isinstance(error, IndexError) else ArgumentError
    return kind(f"{name}: {error}")


def fresh(result: Any, row_major: bool = True) -> Any:
    """A result as new arrays. As in NumPy, one without axes is an immutable scalar."""
    if isinstance(result, tuple):
        return tuple(fresh(part, row_major) for part in result)
    if isinstance(result, masked.Masked):
        return masked.Masked(fresh(result.whole), result.axis)
    node = result if isinstance(result, Node) else result.node
    strides = Layout(node.shape, None).of_copy("C" if row_major else "K")
    return Tensor.over(ArrayMemory.strided(node, strides), scalar=not node.shape)


def _layouts(args: Iterable[Any]) -> Iterator[Layout]:
    for x in args:
        if isinstance(x, list | tuple):
            yield from _layouts(x)
        elif isinstance(x, masked.Masked):
            yield x.whole.layout
        elif isinstance(x, Tensor | np.ndarray):
            yield x.layout if isinstance(x, Tensor) else Layout(x.shape, strides_of(x))


def in_axis_order(args: Iterable[Any]) -> bool:
    """Whether every array among the arguments has its axes in the order of its memory."""
    return all(layout.keeps_axis_order for layout in _layouts(args))


def copy_by_rows(args: Iterable[Any]) -> bool:
    """The same for a function that may copy them, and so turn the axes of a broadcast round."""
    return all(x.is_line or (x.keeps_axis_order and not x.repeats) for x in _layouts(args))


def write_out(out: Any, result: Tensor, casting: Any = "same_kind") -> Tensor:
    """Store a result in the array that `out=` or an in-place operator names."""
    target = destination(out)
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise DTypeError(
            f"cannot store {result.node.spec} in place in {target.node.spec}",
            hint="write x = x + y instead of x += y, or cast with .astype",
        )
    result = sizing.conformed(result, target.shape)
    if result.shape != target.shape:
        raise ShapeError(f"cannot store {result.node.spec} in place in {target.node.spec}")
    target.storage.store(node_as(result, target.dtype))
    return target


def folded(arguments: Any) -> Any:
    """The arguments with each tensor replaced by its value, or None if one has no fixed value."""
    leaves, tree = trees.flatten(arguments)
    if any(isinstance(x, masked.Masked) or is_open(x) for x in leaves):
        return None
    values = [recording.folded(x.node) if isinstance(x, Tensor) else x for x in leaves]
    return None if any(value is None for value in values) else tree.unflatten(values)


def as_literals(result: Any, operands: Sequence[Tensor] = ()) -> Any:
    """What NumPy computed from literals, with its arrays as tensors that can be written to."""

    def convert(value: Any) -> Any:
        if type(value) is not np.ndarray or value.dtype not in SHORT_NAMES:
            return value
        memory = ArrayMemory.strided(recording.literal(value), strides_of(value))
        if operands and not value.flags.writeable:  # a view of what it was given
            memory.may_share_with(operands[0].storage.memory)
        return Tensor.over(memory)

    if isinstance(result, list | tuple):
        return trees.map_leaves(convert, result)
    return convert(result)
