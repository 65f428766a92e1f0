"""np.pad, one axis at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import recording, table
from fusery.array.convert import asarray, provided, static
from fusery.array.rules.creation import linspace
from fusery.array.rules.shapes import broadcast_to, moveaxis
from fusery.array.sizing import at_least, size_of
from fusery.array.table import implements
from fusery.array.tensor import Tensor
from fusery.errors import UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node
from fusery.sizes import is_open, maximum

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
_OPTIONS = {  # the keyword that each mode takes
    **dict.fromkeys(["empty", "edge", "wrap"]),
    **dict.fromkeys(["reflect", "symmetric"], "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    "constant": "constant_values",
    "linear_ramp": "end_values",
}


@implements(np.pad, no_axes="array")
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Node:
    if callable(mode):
        raise UnsupportedError("np.pad takes no function as its mode here", hint=table.CALL_OUTSIDE)
    if mode not in _OPTIONS:
        raise ValueError(f"mode is one of {', '.join(_OPTIONS)}, not {mode!r}")
    if unknown := options.keys() - {_OPTIONS[mode]}:
        raise ValueError(f"mode {mode!r} takes no {min(unknown)}=")
    x = asarray(array).node
    option: Any = next(iter(options.values()), None)
    widths = _widths(pad_width, x.ndim)
    if mode in ("constant", "linear_ramp", "empty"):
        option = asarray(0 if option is None else option)
    if mode in ("constant", "empty") and not option.ndim:
        return ops.pad(
            x, widths[:, 0].tolist(), widths[:, 1].tolist(), ops.cast(option.node, x.dtype)
        )
    for axis, (before, after) in enumerate(widths.tolist()):
        if not (before or after):
            continue
        if mode != "constant" and not x.shape[axis]:
            raise ValueError(f"mode {mode!r} cannot extend axis {axis}, which is empty")
        x = x if mode == "constant" else at_least(1, x, [axis])
        x = _padded(x, axis, (before, after), mode, option)
    return x


def _widths(pad_width: Any, ndim: int) -> Any:
    """One for each side of each axis."""
    if isinstance(pad_width, dict):
        given = {ops.normalize_axis(axis, ndim): width for axis, width in pad_width.items()}
        return np.concatenate([_widths(given.get(axis, 0), 1) for axis in range(ndim)])
    if any(isinstance(x, Tensor) and not x.ndim for x in trees.flatten(pad_width)[0]):
        sizes = np.array(trees.map_leaves(size_of, pad_width), object)
        for size in sizes.flat:
            ops.require(ops.constant(size), 0, size)
        return np.broadcast_to(sizes, (ndim, 2))
    widths = np.broadcast_to(static(pad_width, "the width of np.pad"), (ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"widths must be integers that are not negative, not {pad_width}")
    return widths


def _padded(x: Node, axis: int, widths: tuple[int, int], mode: str, option: Any) -> Node:
    (before, after), size = widths, x.shape[axis]
    if _OPTIONS[mode] not in (None, "reflect_type"):
        return _filled(x, axis, widths, mode, option)
    if option == "odd" and size > 1:
        rows = _mirrored_odd(moveaxis(x, axis, 0), before, after, skip=int(mode == "reflect"))
        return moveaxis(rows, 0, axis).node
    if any(map(is_open, (size, before, after))):
        return ops.take(x, _sources(size, before, after, mode), axis)
    source = np.pad(np.arange(size), widths, mode).tolist()  # type: ignore[call-overload]
    start, end = _runs(x, axis, source[:before]), _runs(x, axis, source[before + size :])
    return ops.concat([*start, x, *end], axis)


def _sources(size: int, before: int, after: int, mode: str) -> Node:
    """For each place of a padded axis, the element that it repeats."""
    places = ops.iota([before + size + after], 0) - before
    if mode == "edge":
        return ops.binary("min", ops.binary("max", places, 0), size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": maximum(2 * size - 2, 1)}[mode]
    places = ops.binary("mod", places, period)
    if mode == "wrap":
        return places
    return ops.binary("min", places, ops.constant(period - (mode == "symmetric")) - places)


def _runs(x: Node, axis: int, positions: Sequence[int]) -> list[Node]:
    """The elements at some positions along an axis, as a slice or broadcast where that does."""
    if not positions:
        return []
    first, last, steps = positions[0], positions[-1], set(np.diff(positions).tolist())
    if steps <= {0}:
        shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
        return [ops.broadcast_to(ops.slice_axis(x, axis, first, first + 1), shape)]
    if steps in ({1}, {-1}):
        run = ops.slice_axis(x, axis, min(first, last), max(first, last) + 1)
        return [run if first < last else ops.flip(run, [axis])]
    return [ops.take(x, recording.literal(positions), axis)]


def _mirrored_odd(x: Any, before: int, after: int, skip: int) -> Any:
    """The first axis turned about each end, as often as it takes. `skip` leaves the end out."""
    period = len(x) - skip
    while before or after:
        reach = (len(x) - skip) // period * period
        start = 2 * x[:1] - x[skip : skip + min(before, reach)][::-1]
        end = 2 * x[-1:] - x[::-1][skip : skip + min(after, reach)]
        before, after = before - len(start), after - len(end)
        x = np.concatenate([start, x, end], dtype=x.dtype, casting="unsafe")
    return x


def _filled(x: Node, axis: int, widths: tuple[int, int], mode: str, option: Any) -> Node:
    """The modes that compute each side from a value of its own, or from the elements near it."""
    rows, sides = moveaxis(x, axis, 0), []
    for side, (width, inwards) in enumerate(zip(widths, (rows, rows[::-1]))):
        value: Any = None if option is None else broadcast_to(option, (x.ndim, 2))[axis, side]
        if mode == "linear_ramp":
            value = linspace(value, inwards[0], width, endpoint=False, dtype=x.dtype)
            value = value[::-1] if side else value
        elif mode in _STATISTICS:
            value = _STATISTICS[mode](inwards[:value], 0)
            value = np.round(value) if x.dtype.kind in "iu" else value
        elif x.dtype.kind in "iu":
            fits = asarray(value, x.dtype) == np.trunc(value)
            value = provided(fits, value, f"a constant does not fit {x.dtype}")
        filler = broadcast_to(asarray(value, x.dtype), (width, *rows.shape[1:]))
        sides.append(moveaxis(filler, 0, axis).node)
    return ops.concat([sides[0], x, sides[1]], axis)
