"""Which of the maps after a product its tiles do themselves, while the sums are in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusery.graph import topological
from fusery.graph.spec import BOOL, Shape
from fusery_compiler.backends.cpu.bundles import Bundle
from fusery_compiler.backends.cpu.nests import nest_of
from fusery_compiler.ir.kernel import IOTA, Access, Kernel, Stage, cost

MOST_COST = 8  # since it is compiled once for each vector of a tile; a GELU is a pass of its own


@dataclass(frozen=True)
class Tiled:
    """A product that is not narrow, and the maps that its tiles do."""

    product: Stage
    maps: tuple[Stage, ...]
    results: tuple[Access, ...]  # those of all these that must leave the registers

    @property
    def stored(self) -> list[Access]:
        """With all that lies in memory, since a product in bands keeps its sums there."""
        return accesses([self.product, *self.maps])


def tiled(
    kernel: Kernel, block: Shape, parts: Sequence[Stage | Bundle]
) -> Iterator[Stage | Bundle | Tiled]:
    while parts:
        first, *parts = parts
        if isinstance(first, Bundle) or first.kind != "matmul" or first.bits:
            yield first
            continue
        maps = _in_registers(kernel, block, first, parts)
        parts = parts[len(maps) :]
        later = [x.stored if isinstance(x, Bundle) else x.reads for x in parts]
        passing = kernel.locals - {access.buffer for reads in later for access in reads}
        results = (result_of(first), *(stage.target for stage in maps))
        yield Tiled(first, maps, tuple(x for x in results if x.buffer not in passing))


def _in_registers(
    kernel: Kernel, block: Shape, product: Stage, later: Sequence[Stage | Bundle]
) -> tuple[Stage, ...]:
    sizes = block + product.sizes[len(block) :]
    height = nest_of(product, sizes).inner[0].size
    # Unless each point of the grid is one result, a target may take the place of a factor.
    is_apart = len(block) == len(product.parallel_axes)
    taken: list[Stage] = []
    for stage in later:
        if (
            isinstance(stage, Bundle)
            or not _follows(product, taken, stage)
            or not (is_apart or stage.target.buffer in kernel.locals)
            or cost(each.body for each in (*taken, stage)) > MOST_COST
            or nest_of(product, sizes, accesses([*taken, stage])).inner[0].size != height
        ):
            break
        taken.append(stage)
    return tuple(taken)


def accesses(stages: Sequence[Stage]) -> list[Access]:
    return list(dict.fromkeys(x for stage in stages for x in (*stage.reads, stage.target)))


def result_of(product: Stage) -> Access:
    """As a map after it reads it."""
    return product.target.along(product.parallel_axes)


def is_alike(product: Stage, stage: Stage) -> bool:
    """Whether it is a map with a point for each of the product's results."""
    return stage.kind == "map" and stage.sizes == product.sizes[: -product.serial or None]


def _follows(product: Stage, taken: Sequence[Stage], stage: Stage) -> bool:
    """Whether it takes each of the results so far where it stands, along whole vectors."""
    column, results = product.column_axis, [result_of(product), *(x.target for x in taken)]
    if column is None or not is_alike(product, stage) or stage.shifted:
        return False
    written = {access.buffer for access in results}
    ours = [access for access in stage.loads if access.buffer in written]
    earlier = {access.buffer for access in (*product.reads, *accesses(taken))}
    return (
        bool(ours)
        and all(access in results for access in ours)
        and stage.target.buffer not in written | earlier
        and stage.target.strides[column] == 1
        and all(x.buffer is not IOTA and x.strides[column] in (0, 1) for x in stage.loads)
        and all(x.dtype in (product.target.buffer.dtype, BOOL) for x in topological([stage.body]))
    )
