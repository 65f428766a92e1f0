"""Give a model's inputs their types, from the sizes that the user chose for named dimensions."""

import ast
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from fusery.errors import ArgumentError, UnsupportedError
from fusery.graph import Spec
from fusery.graph.spec import DType
from fusery.onnx.tensors import dtype_of

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def combinations(dims: Mapping[str, Any]) -> list[dict[str, int]]:
    """Every way to take one size for each dimension."""
    if not isinstance(dims, Mapping):
        raise ArgumentError(f"dims must be a dict, not {dims!r}", hint='try dims={"batch_size": 1}')
    choices = [_sizes(name, given) for name, given in dims.items()]
    return [dict(zip(dims, sizes)) for sizes in itertools.product(*choices)]


def _sizes(name: str, given: Any) -> list[int]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    whole = all(hasattr(size, "__index__") and not isinstance(size, bool) for size in listed)
    if not listed or not whole or min(listed) < 0:
        raise ArgumentError(
            f"dimension '{name}' needs a size or a list of sizes, not {given!r}",
            hint="a size is a whole number, 0 or more",
        )
    return sorted(set(map(int, listed)))


def declared_dtype(value: ValueInfoProto) -> DType:
    if not value.type.HasField("tensor_type"):
        kind = (value.type.WhichOneof("value") or "unknown").removesuffix("_type")
        raise UnsupportedError(f"'{value.name}' is of {kind} type, and inputs must be tensors")
    return dtype_of(value.type.tensor_type.elem_type)


def declared_shape(value: ValueInfoProto) -> list[int | str]:
    """Each axis as a size or a name. An open axis without a name is called `input.axis`."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or f"{value.name}.{axis}"
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    ]


def _compute(term: ast.expr, dims: Mapping[str, int]) -> int:
    match term:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name):
            return dims[name]
        case ast.BinOp(left, sign, right):
            return _ARITHMETIC[type(sign)](_compute(left, dims), _compute(right, dims))
    raise KeyError(term)


def _size(dim: int | str, dims: Mapping[str, int]) -> int | None:
    """Exporters also write formulas, such as `past_length + 1`."""
    if isinstance(dim, int):
        return dim
    if dim in dims:
        return dims[dim]
    try:
        return _compute(ast.parse(dim, mode="eval").body, dims)
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError, RecursionError):
        return None


def spec_of(value: ValueInfoProto, dims: Mapping[str, int]) -> Spec | None:
    """The type of an input, or None if `dims` leaves one of its sizes open."""
    dtype = declared_dtype(value)
    if not value.type.tensor_type.HasField("shape"):
        raise UnsupportedError("the model does not say how many axes it has")
    sizes = [_size(dim, dims) for dim in declared_shape(value)]
    known = [size for size in sizes if size is not None]
    return Spec(known, dtype) if len(known) == len(sizes) else None


def complaint(inputs: Sequence[ValueInfoProto], dims: Mapping[str, int]) -> ArgumentError | None:
    """What is wrong with `dims`, if it lacks a name or has one too many."""
    owners: dict[str, str] = {}
    for value in inputs:
        for dim in declared_shape(value):
            if isinstance(dim, str):
                owners.setdefault(dim, value.name)
    missing = [name for name in owners if _size(name, dims) is None]
    words = {word for name in owners for word in (name, *_identifiers(name))}
    unknown = [name for name in dims if name not in words]
    problems = [f"no size is given for '{name}' (of input '{owners[name]}')" for name in missing]
    problems += [f"the model's inputs have no dimension '{name}'" for name in unknown]
    if not problems:
        return None
    example = {name: dims.get(name, 1) for name in owners if name in dims or name in missing}
    flags = " ".join(f"--dim {name}={size}" for name, size in example.items())
    return ArgumentError(
        "; ".join(problems),
        hint=f"pass dims={example}, or {flags}" if example else "its shapes are fixed: omit dims",
        details={"missing": missing, "unknown": unknown},
    )


def _identifiers(formula: str) -> list[str]:
    return "".join(c if c.isalnum() or c == "_" else " " for c in formula).split()
