"""Register tiles for products, chosen by a model of a core with two multiply-add pipes."""

from fusery.graph.spec import DType
from fusery.sizes import is_open, largest
from fusery.sizes.effort import remembered
from fusery_compiler.machines import Machine

LATENCY = 4.8  # cycles until an accumulator can be added to again: 4, and some slack
SECOND_TILE = 1.015  # one for an edge must gain this much, since it is more code to compile
SQUARE_SIDE = 8  # of the largest tile that a transpose turns in registers
FEW_ROWS = 16  # with no more than these, a product waits for b as long as it multiplies
STREAMING_ROWS = 32  # and with no more than these, packing b cannot pay


def lanes(machine: Machine, dtype: DType) -> int:
    return machine.vector_bytes // max(dtype.itemsize, 4)


def spare_registers(machine: Machine) -> int:
    """For the broadcast element of a, and for the product where it is not fused with the sum.
    On Arm, LLVM spills a tile that leaves it fewer than three."""
    return 3 if "neon" in machine.features else 1 if machine.fma else 2


def most_rows(machine: Machine, vectors: int) -> int:
    """Each row takes `vectors` accumulators, and so does the line of b."""
    return min((machine.vector_registers - spare_registers(machine)) // vectors - 1, 12)


def unroll(sums: int) -> int:
    """The steps in the body of a tile's loop. Counting and branching look free, but not on a core
    that another thread shares."""
    return 2 if sums > 16 else 4


def _step_cycles(rows: int, vectors: int) -> float:
    """One step along the depth. Loads are mostly hidden, but not quite."""
    if not rows:
        return 0
    return max(rows * vectors / 2, (rows + vectors) / 2, LATENCY) + 0.08 * (rows + 2 * vectors)


@remembered
def best_rows(machine: Machine, rows: int, vectors: int, apart: int = 1) -> tuple[int, float]:
    """The rows of a tile, and the cycles that a step then takes for all `rows` of a panel.

    Rows that lie whole pages `apart` compete for one set of the cache, which has eight ways,
    and b needs some of those. With few rows, it matters more to read b few times.
    """
    most = min(most_rows(machine, vectors), 12 if apart % 4096 or rows <= STREAMING_ROWS else 6)

    def cycles(tile: int) -> float:
        each, last = (_step_cycles(n, vectors) for n in (tile, rows % tile))
        return (rows // tile * each + last) * (SECOND_TILE if last else 1)

    best = min(range(most, 0, -1), key=cycles)
    return best, cycles(best)


def tile_rows(machine: Machine, rows: int, vectors: int, apart: int) -> int:
    """Open rows come in blocks of a multiple of 12, or of 24, which a tile should divide."""
    if not is_open(rows):
        return best_rows(machine, rows, vectors, apart)[0]
    most = min(best_rows(machine, 2520, vectors, apart)[0], max(largest(rows), 1))
    return next(n for n in range(most, 0, -1) if 24 % n == 0)


def best_vectors(
    machine: Machine, rows: int, needed: int, apart: int, most: int
) -> tuple[int, float]:
    """How many of the `needed` vectors a row of a tile takes, and the cycles that a step then takes
    for the whole product."""

    def cycles(vectors: int) -> float:
        whole, rest = divmod(needed, vectors)
        tile, each = best_rows(machine, rows, vectors, apart)
        last = -(-rows // tile) * _step_cycles(tile, rest) if rest else 0
        return (whole * each + last) * (SECOND_TILE if last else 1)

    best = min(range(1, min(needed, most) + 1), key=cycles)
    return best, cycles(best)
