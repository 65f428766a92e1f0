"""From the shapes of a call's arrays to the value of each dim."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fusery.errors import GraphError, SizeError
from fusery.sizes.conditions import Condition
from fusery.sizes.expressions import Dim, dims_in, divide, is_open, substitute


class Axis(NamedTuple):
    """An axis of an input, as it was declared."""

    size: int
    array: int  # which of the inputs
    number: int


class Solver:
    """Finds each dim from the first axis that is linear in it, once the others are known."""

    def __init__(self, shapes: Iterable[Sequence[int]], names: Sequence[str]) -> None:
        self._names = names
        self.axes = [
            Axis(size, array, number)
            for array, shape in enumerate(shapes)
            for number, size in enumerate(shape)
            if is_open(size)
        ]
        # For each dim, in order: the axis that is `scale * dim + rest`, the scale and the rest.
        self.steps: dict[Dim, tuple[Axis, int, int]] = {}
        by_plainness = sorted(self.axes, key=lambda axis: not isinstance(axis.size, Dim))
        while any(map(self._learn_from, by_plainness)):
            pass
        self._by_size: dict[int, list[Axis]] = {}
        for axis in self.axes:
            self._by_size.setdefault(axis.size, []).append(axis)

    def require(self, dims: Iterable[Dim]) -> None:
        """Refuse shapes that leave one of these dims, or of their own, undetermined."""
        for dim in (*dims, *dims_in(self._by_size)):
            if dim not in self.steps:
                raise GraphError(
                    f"no input's shape says what {dim} is",
                    hint=f"give an input an axis of size {dim}, and pass that input with each call",
                )

    def _learn_from(self, axis: Axis) -> bool:
        match [dim for dim in dims_in([axis.size]) if dim not in self.steps]:
            case [dim]:
                scale, rest = divide(axis.size, dim)
                if scale and dim not in dims_in([scale, rest]):
                    self.steps[dim] = axis, scale, rest
                    return True
        return False

    def solve(self, shapes: Sequence[Sequence[int]]) -> dict[Dim, int]:
        """The dims, from shapes of the declared ranks. Fixed axes are for the caller to check."""
        values: dict[Dim, int] = {}
        for dim, (axis, scale, rest) in self.steps.items():
            given, times = shapes[axis.array][axis.number], substitute(scale, values)
            values[dim] = (given - substitute(rest, values)) // times if times else dim.min
            if not dim.min <= values[dim] <= dim.max:
                spelling = "" if axis.size == dim else f" ({axis.size} = {given})"
                check_range(dim, values[dim], self.describe(axis) + spelling)
        for size, axes in self._by_size.items():
            wanted = substitute(size, values)
            for axis in axes:
                if (given := shapes[axis.array][axis.number]) != wanted:
                    raise self._disagreement(axis, given, values)
        return values

    def _disagreement(self, axis: Axis, given: int, values: Mapping[Dim, int]) -> SizeError:
        sources = [
            f"{dim} is {values[dim]}, by {self.describe(self.steps[dim][0])}"
            for dim in dims_in([axis.size])
            if dim in values
        ]
        return SizeError(
            f"{self.describe(axis)} has size {given}, and must be {axis.size}, where "
            + " and ".join(sources),
            hint="pass arrays that agree, or give the axes dims of their own",
        )

    def describe(self, axis: Axis) -> str:
        return f"axis {axis.number} of '{self._names[axis.array]}'"


def check_range(dim: Dim, value: int, source: str) -> None:
    if dim.min <= value <= dim.max:
        return
    low, high = min(dim.min, value), max(dim.max, value)
    wider = f"fy.Dim('{dim}', max={high}{f', min={low}' if low != 1 else ''})"
    hint = f"compile with {wider}, or --dim {dim}={low}..{high}"
    if source == "the data":
        hint = (
            "the ends of a slice must lie in its array; to raise the bound of any other size, "
            f"compute it as np.minimum(size, {high}), or for an argument or a model's axis, {hint}"
        )
    raise SizeError(
        f"{dim} is {value}, by {source}, and this build takes {dim.min} to {dim.max}",
        hint=hint if value >= 0 else None,
        details={"dim": dim.name, "value": value, "min": dim.min, "max": dim.max},
    )


def unmet(
    condition: Condition, values: Mapping[Dim, int], margin: int = 0, solver: Solver | None = None
) -> SizeError:
    """Of dims that depend on data, a compiled program tells only the `margin` that they left."""
    dims, (left, relation, right) = dims_in([condition.left, condition.right]), condition.at(values)
    by = {d: f" (by {solver.describe(x)})" for d, (x, *_) in solver.steps.items()} if solver else {}
    facts = [f"{dim} is {values[dim]}{by.get(dim, '')}" for dim in dims if dim in values]
    if is_open(left) and not is_open(right):
        facts.append(f"{condition.left} is {(left := right - margin)}")
    elif is_open(right) and not is_open(left):
        facts.append(f"{condition.right} is {(right := left + margin)}")
    hint = "pass sizes that fit together"
    if relation == "==" and 1 in (left, right):
        hint = "an open size of 1 does not broadcast: repeat the array, or fix that axis at 1"
    elif relation == "<=" and not all(dim in values for dim in dims):
        hint += "; a slice with traced ends must lie in its array: move them, or enlarge it"
    given = f", but {' and '.join(facts)}" if facts else ""
    return SizeError(f"the program needs {condition}{given}", hint=hint)
