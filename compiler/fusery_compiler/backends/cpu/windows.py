"""Register tiles for reductions over windows: which results to hold, and the order of the terms."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from fusery.graph.spec import Array, Shape
from fusery.sizes import is_open
from fusery_compiler.backends.cpu.bundles import Bundle
from fusery_compiler.ir.estimates import is_backward, typical
from fusery_compiler.ir.kernel import Stage
from fusery_compiler.machines import Machine

MOST_TERMS = 448  # in one stretch of code
SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14)
STEP_COST = 6  # instructions that a loop spends on itself
FEWEST_SUMS = 8  # with fewer, multiply-adds wait for each other


class Tile(NamedTuple):
    counts: Shape  # the points along each axis of the frame; along the lanes, the vectors
    width: int  # of a vector
    loops: int = 0  # how many serial axes of the first stage are not unrolled
    by_address: bool = False  # whether its terms follow the largest operand, or else the window


class _Windows(NamedTuple):
    """A reduction in numbers, with the lanes' axis counted in vectors."""

    sizes: Shape
    serial: int
    options: tuple[Shape, ...]  # the counts that each parallel axis may have
    strides: tuple[Shape, ...]  # of each operand, the largest first
    prices: Shape  # of one load of each


def best_tile(machine: Machine, bundle: Bundle, frame: Shape) -> Tile:
    """For a block of the frame with these sizes."""
    stage, lanes = bundle.stages[0], bundle.lanes_axis
    itemsize = max(4, *(access.buffer.dtype.itemsize for access in bundle.stored))
    width = min(machine.vector_bytes // itemsize, 1 << (typical(frame[lanes]).bit_length() - 1))
    if stage.kind != "reduce":
        return Tile((1,) * bundle.rank, width)

    def options(axis: int) -> Shape:
        if axis >= bundle.rank:
            return (stage.sizes[axis],)
        if axis == lanes:
            return tuple(n for n in (1, 2, 4, 8) if n * width <= frame[axis] and (n == 1 or wide))
        # An open axis leaves a rest for tiles of one, and a short one may be shorter than any.
        most = 4 if is_open(frame[axis]) else frame[axis]
        return tuple(n for n in SIDES if n <= most) if axis in useful else (1,)

    strides = _strides(stage)
    others = sorted(set(range(bundle.rank)) - {lanes}, key=lambda axis: abs(strides[0][axis]))
    useful = others[:2]
    wide = bundle.repeatable and any(abs(step) < width for step in strides[0][-stage.serial :])
    prices = tuple(_price(each, lanes, width) for each in strides)
    sizes = [*map(typical, frame), *stage.sizes[bundle.rank :]]
    sizes[lanes] = -(-sizes[lanes] // width)
    for each in strides:
        each[lanes] *= width
    choices = tuple(map(options, stage.parallel_axes))
    windows = _Windows(tuple(sizes), stage.serial, choices, tuple(map(tuple, strides)), prices)
    counts, loops, by_address = _search(windows, machine.vector_registers - 2)
    return Tile(counts[: bundle.rank], width, loops, by_address)


def order_of_terms(
    stage: Stage, indices: Sequence[Shape], results: int, by_address: bool
) -> list[int]:
    """The terms at these indices are listed result by result."""
    order: list[int] = _order(np.array(indices) @ _strides(stage)[0], results, by_address).tolist()
    return order


def _strides(stage: Stage) -> list[list[int]]:
    """Typical ones for each operand, the largest first."""
    reads = sorted(stage.reads, key=lambda access: -access.footprint(stage.sizes))
    return [
        [n if not is_open(n) else -typical(n) if is_backward(n) else typical(n) for n in a.strides]
        for a in reads
    ]


def _price(strides: list[int], lanes: int, width: int) -> int:
    """A vector that starts anywhere takes two lines of the cache."""
    aligned = all(stride % width == 0 for axis, stride in enumerate(strides) if axis != lanes)
    return 1 if aligned or not strides[lanes] else 1 + strides[lanes]


def _offsets(strides: Shape, sizes: Shape) -> Array:
    """The address at each index, in row-major order."""
    return np.asarray(strides @ np.indices(sizes).reshape(len(sizes), -1))


def _order(largest: Array, results: int, by_address: bool) -> Array:
    """`largest` has the address that each term reads in the largest operand."""
    places = np.arange(len(largest)) % (len(largest) // results)
    return np.lexsort((places, largest) if by_address else (largest, places))


@lru_cache(256)
def _search(windows: _Windows, registers: int) -> tuple[Shape, int, bool]:
    """The tile with the fewest instructions among those that fit the registers."""
    window = windows.sizes[-windows.serial :]
    candidates = []
    for counts in product(*windows.options):
        if (sums := math.prod(counts)) > max(registers - 2, math.prod(map(min, windows.options))):
            continue
        tiles = math.prod(-(-size // count) for size, count in zip(windows.sizes, counts))
        for loops in range(len(window) + 1):
            steps, unrolled = math.prod(window[:loops]), (1,) * loops + window[loops:]
            if (terms := sums * math.prod(unrolled)) > MOST_TERMS:
                continue
            read = [_offsets(strides, counts + unrolled) for strides in windows.strides]
            loads = sum(
                price * len(set(each.tolist())) for price, each in zip(windows.prices, read)
            )
            step = terms * max(FEWEST_SUMS / sums, 1) + loads + STEP_COST
            # Longer code takes longer to compile, and so must be a little faster.
            candidates.append((tiles * steps * step * (1 + terms / 600), counts, loops, read))
    candidates.sort(key=lambda candidate: candidate[:3])
    for (_, counts, loops, read), by_address in product(candidates, (True, False)):
        sums = math.prod(counts)
        if sums + _most_held(read, _order(read[0], sums, by_address)) <= registers:
            return counts, loops, by_address
    return tuple(map(min, windows.options)), len(window), False


def _most_held(read: list[Array], order: Array) -> int:
    """The most loaded values that are kept for later terms at one time."""
    change = np.zeros(len(order), int)
    for each in read:
        _, first = np.unique(each[order], return_index=True)
        _, from_end = np.unique(each[order[::-1]], return_index=True)
        change[first] += 1
        change[len(order) - 1 - from_end] -= 1
    return int(change.cumsum().max())
