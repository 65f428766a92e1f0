"""The open sizes of an exported program: their names, their bounds, and what they must meet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from fusery.errors import ArgumentError, UnsupportedError
from fusery.graph.bounds import DEFAULT_BOUND
from fusery.sizes import Condition, Dim, bounds, is_open, maximum, minimum
from fusery.sizes.text import identifier
from fusery.torch.tensors import size_of_expression

Sizes = dict[sympy.Symbol, int]


@dataclass
class OpenAxis:
    name: str
    low: int
    high: int | None  # None where PyTorch has no bound
    example: int

    @property
    def dim(self) -> Dim:
        default = max(DEFAULT_BOUND, self.example)
        return Dim(self.name, default if self.high is None else self.high, self.low)


def user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    return [node for spec, node in pairs if spec.kind.name == "USER_INPUT"]


def symbols_of(size: Any) -> set[sympy.Symbol]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def open_axes(program: ExportedProgram) -> dict[sympy.Symbol, OpenAxis]:
    """Each is named for the first axis that has it, as in `x_0`.

    PyTorch traces as if a size were at least 2, and runs the program at 1 all the same. An axis to
    which the program appends, as to a cache, may also be empty.
    """
    found: dict[sympy.Symbol, OpenAxis] = {}
    inputs = user_inputs(program)
    growing = {symbol for node in inputs for symbol in _appended_to(node)}
    for node in inputs:
        value = node.meta["val"]
        sizes = {f"{node.name}_{i}": x for i, x in enumerate(getattr(value, "shape", ()))}
        for name, size in (sizes or {node.name: value}).items():
            for symbol in sorted(symbols_of(size) - found.keys(), key=str):
                environment = size.node.shape_env
                known = program.range_constraints.get(symbol, environment.var_to_range[symbol])
                low = int(known.lower) if known.lower > 2 else int(symbol not in growing)
                high = int(known.upper) if isinstance(known.upper, sympy.Integer) else None
                example = int(environment.backed_var_to_val.get(symbol, 2))
                found[symbol] = OpenAxis(identifier(name), low if sizes else 0, high, example)
    return found


def _appended_to(node: torch.fx.Node) -> Iterator[sympy.Symbol]:
    for user in node.users:
        if user.target is torch.ops.aten.cat.default:
            arguments: list[Any] = [*user.args, user.kwargs.get("dim", 0)]
            parts, axis, *_ = arguments
            if parts[0] is node and axis < node.meta["val"].ndim:
                yield from symbols_of(node.meta["val"].shape[axis])


def chosen(axes: Mapping[sympy.Symbol, OpenAxis], given: Mapping[str, int]) -> Sizes:
    """The size for each symbol: as it is given by name, or else open."""
    names = list(dict.fromkeys(axis.name for axis in axes.values()))
    if not isinstance(given, Mapping):
        raise ArgumentError(f"dims must be a dict, not {given!r}")
    for name in given.keys() - set(names):
        hint = f"it has {', '.join(names)}" if names else "export it with dynamic_shapes"
        raise ArgumentError(f"the program has no open size '{name}'", hint=hint)
    for axis in axes.values():
        size = given.get(axis.name, axis.dim)
        if type(size) is not int and not is_open(size):
            raise ArgumentError(f"'{axis.name}' needs one size or a fy.Dim, not {size!r}")
        low, high = bounds(size)
        if low < axis.low or (axis.high is not None and high > axis.high):
            limits = f"from {axis.low} " + ("up" if axis.high is None else f"to {axis.high}")
            raise ArgumentError(
                f"the program was exported for '{axis.name}' {limits}, not for {low} to {high}",
                hint="keep within those bounds, or export it again",
            )
    return {symbol: given.get(axis.name, axis.dim) for symbol, axis in axes.items()}


def assumptions(program: ExportedProgram) -> list[Any]:
    """What the trace took for granted of the sizes, such as that one is even. It is in no node."""
    values = [node.meta["val"] for node in user_inputs(program)]
    sizes = [size for value in values for size in getattr(value, "shape", [value])]
    environments = [size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)]
    if not environments:
        return []
    if program._guards_code and not environments[0].guards:  # a file has them as source text
        check = getattr(program.module(), "_guards_fn", None)
        if check is None:
            raise UnsupportedError(
                "the program has conditions on its sizes, and lacks the example that explains them",
                hint="save it with its example_inputs",
            )
        check(*values)
    return [environments[0].replace(guard.expr) for guard in environments[0].guards]


def conditions(assumed: list[Any], sizes: Sizes) -> list[Condition]:
    found = []
    for each in assumed:
        if each.free_symbols and each.free_symbols <= sizes.keys():
            if isinstance(each, sympy.Eq):
                left, right = (size_of_expression(side, sizes) for side in (each.lhs, each.rhs))
                found.append(Condition(left, "==", right))
            else:
                found.append(Condition(0, "<=", _margin(each, sizes)))
    return found


def _margin(claim: Any, sizes: Sizes) -> int:
    """A size that is negative just where the claim is false."""
    if isinstance(claim, sympy.And | sympy.Or):
        pick = minimum if isinstance(claim, sympy.And) else maximum
        return reduce(pick, (_margin(part, sizes) for part in claim.args))
    if isinstance(claim, sympy.Not):
        return -1 - _margin(claim.args[0], sizes)
    gap = size_of_expression(claim.rhs, sizes) - size_of_expression(claim.lhs, sizes)
    margins = {"<=": gap, "<": gap - 1, ">=": -gap, ">": -gap - 1}
    return (margins | {"==": -abs(gap), "!=": abs(gap) - 1})[claim.rel_op]
