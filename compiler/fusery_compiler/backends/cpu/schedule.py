"""A kernel's built-in schedule: the scripts in schedules/, and the knobs that steer them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources

from fusery.sizes import (
    is_open,
    largest,
)
from fusery_compiler.backends.cpu import blocks, narrow, streaming, tiles
from fusery_compiler.backends.cpu.nests import Nest, nest_of, vectors_in_a_row
from fusery_compiler.ir.emitter import Emitter, Value, names, types
from fusery_compiler.ir.estimates import (
    Extent,
    typical,
)
from fusery_compiler.ir.kernel import SMALL_WORK, Kernel
from fusery_compiler.machines import Machine

WORTH_UNROLLING = 500_000  # multiply-adds; a smaller product would only compile more slowly
MOST_CHOSEN = 2**31

_HEADER = """!op = !transform.any_op
!loop = !transform.op<"scf.for">
!size = !transform.param<i64>
"""


@dataclass(frozen=True)
class Knob:
    name: str
    default: int
    options: tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """Apply a script to every function whose nest has a form."""

    form: str
    script: str
    knobs: tuple[Knob, ...]
    facts: tuple[int, ...] = ()  # for the script's constraints; they follow the knobs


@dataclass(frozen=True)
class Space:
    blocks: tuple[Knob, ...]  # one for each axis of the grid; they shape the payload itself
    bands: dict[int, Knob]  # so do these, one for each product that takes b in bands
    tiles: tuple[Knob, ...]  # and these, the rows of the tile of each narrow product
    steps: tuple[Step, ...]
    traffic: tuple[Knob, ...] = ()  # the axis that threads divide first; prefetching and streaming

    @property
    def defaults(self) -> dict[str, int]:
        knobs = [*self.blocks, *self.bands.values(), *self.tiles, *self.traffic]
        knobs += [knob for step in self.steps for knob in step.knobs]
        return {knob.name: knob.default for knob in knobs}

    @property
    def script(self) -> str:
        emit = Emitter()

        def choose(knob: Knob) -> Value:
            text = f'transform.tune.knob<"{knob.name}"> options = {list(knob.options)} -> !size'
            return emit.value(text, "!size")

        with emit.region("module attributes {transform.with_named_sequence}"):
            with emit.region(
                "transform.named_sequence @__transform_main(%root: !op {transform.readonly})"
            ):
                for knob in (*self.blocks, *self.bands.values(), *self.tiles, *self.traffic):
                    choose(knob)
                for step in self.steps:
                    sizes = [choose(knob) for knob in step.knobs]
                    for fact in step.facts:
                        sizes.append(
                            emit.value(f"transform.param.constant {fact} -> !size", "!size")
                        )
                    match = (
                        f'transform.structured.match attributes {{form = "{step.form}"}} in %root'
                    )
                    found, each = emit.value(f"{match} : (!op) -> !op", "!op"), emit.fresh("!op")
                    with emit.region(f"transform.foreach {found} : !op"):
                        emit.line(f"^bb0({each}: !op):")
                        emit.line(
                            f"transform.include @{step.script} failures(propagate)"
                            f" ({names([each, *sizes])}) : ({types([each, *sizes])}) -> ()"
                        )
                emit.line("transform.yield")
            for name in dict.fromkeys(
                ["common", *(step.script.split("_")[-1] for step in self.steps)]
            ):
                emit.line(_library(name))
        return _HEADER + str(emit)


@cache
def _library(name: str) -> str:
    return resources.files(__package__).joinpath("schedules", f"{name}.mlir").read_text()


def _knob(name: str, default: int, others: Iterable[int]) -> Knob:
    return Knob(name, default, tuple(sorted({default, *others})))


def space_of(
    kernel: Kernel,
    machine: Machine,
    vectorize: bool = True,
    choices: Mapping[str, int] | None = None,
) -> Space:
    """It offers any of the `choices` of blocks and bands that can work, since those were made
    around the defaults of some release."""
    if kernel.stages[0].kind == "attention":
        return Space((), {}, (), ())
    block = blocks.default_block(kernel, machine)
    sizes = []
    for axis, (size, default, step) in enumerate(zip(kernel.grid, block, blocks.multiples(kernel))):
        if is_open(size):  # so no block is known to be the whole axis
            size, default = (-(-n // step) * step for n in (max(largest(size), 1), default))
        scaled = [max(round(default * factor / step), 1) * step for factor in (0.25, 0.5, 2, 4)]
        chosen = [n for n in _chosen(choices, f"block_{axis}") if n % step == 0 or n == size]
        sizes.append(_knob(f"block_{axis}", default, [min(n, size) for n in scaled + chosen]))
    usual = blocks.default_bands(kernel, machine, block)
    bands = {}
    for index, stage in enumerate(x for x in kernel.stages if x.kind == "matmul"):
        chosen = _chosen(choices, f"band_{index}") if stage.serial and not stage.bits else []
        if band := usual.get(index) or next(iter(chosen), None):
            near = [2**n for n in range(13) if band // 4 <= 2**n <= band * 4]
            bands[index] = _knob(f"band_{index}", band, near + chosen)
    nests = _nests(kernel, block)
    heights = [
        _knob(f"tile_rows_{index}", narrow.tile_rows(machine, nest), [2, 3, 4, 6, 8, 12])
        for index, nest in enumerate(nest for nest in nests if nest.form == "product")
        if nest.stage.bits
    ]
    return Space(
        tuple(sizes),
        bands,
        tuple(heights),
        tuple(_steps(kernel, machine, nests)) if vectorize else (),
        tuple(_traffic(kernel, machine)),
    )


def _traffic(kernel: Kernel, machine: Machine) -> Iterable[Knob]:
    if len(kernel.grid) > 1:
        yield _knob("first_axis", blocks.default_order(kernel)[0], range(len(kernel.grid)))
    if kernel.work > SMALL_WORK:
        yield _knob("prefetch", 1, [0])
    if streaming.may_pay(kernel, machine):
        yield _knob("stream", int(streaming.pays(kernel)), [0, 1])


def _chosen(choices: Mapping[str, int] | None, name: str) -> list[int]:
    value = (choices or {}).get(name)
    return [value] if type(value) is int and 0 < value <= MOST_CHOSEN else []


def _nests(kernel: Kernel, block: tuple[int, ...]) -> list[Nest]:
    block = tuple(
        Extent(f"e{i}", n) if is_open(size) and n > 1 else n
        for i, (n, size) in enumerate(zip(block, kernel.grid))
    )
    return [nest_of(stage, block + stage.sizes[len(block) :]) for stage in kernel.stages]


def _steps(kernel: Kernel, machine: Machine, nests: list[Nest]) -> Iterable[Step]:
    lanes = machine.vector_bytes // 4
    kinds = {stage.kind for stage in kernel.stages} | ({"map"} if kernel.dims else set())
    heaviest = max((stage.cost for stage in kernel.stages if not stage.bits), default=0)
    widths = [lanes, 2 * lanes, 4 * lanes]

    def offered(form: str, options: list[int]) -> list[int]:
        """A step stays for the blocks at the edges, but only a main one is worth tuning."""
        return options if any(nest.form == form for nest in nests) else []

    for index, nest in enumerate(nest for nest in nests if nest.form == "product"):
        if nest.stage.bits:
            continue
        vectors, tall = vectors_in_a_row(machine, nest.stage), nest.inner[0].size
        rows = blocks.tile_rows(machine, nest_of(nest.stage, nest.stage.sizes))
        if is_open(tall) or tall % rows:  # the blocks are not whole tiles of that height
            rows = blocks.tile_rows(machine, nest)
        most = tiles.most_rows(machine, vectors)
        steps = tiles.unroll(rows * vectors) if nest.stage.work > WORTH_UNROLLING else 1
        knobs = (
            _knob(f"tile_rows_{index}", rows, range(max(most // 2, 1), 13)),
            _knob(f"unroll_{index}", steps, [1, 2, 4, 8]),
        )
        facts = vectors, machine.vector_registers - tiles.spare_registers(machine)
        yield Step("tile", "tile", knobs, facts)
    if kinds & {"map", "matmul", "scatter"}:
        # Several vectors at once hide latency, until they no longer fit in the registers.
        width = lanes * (4 if heaviest <= 24 else 2 if heaviest <= 100 else 1)
        yield Step("line", "line", (_knob("line_width", width, offered("line", widths)),))
        side = _knob("transpose_side", min(lanes, tiles.SQUARE_SIDE), [])
        yield Step("transpose", "transpose", (side,))
    if "reduce" in kinds:
        yield Step("row", "wide_row" if lanes == 16 and _has_long_rows(nests) else "row", ())
        across = _knob("columns_width", 4 * lanes, offered("columns", [*widths, 8 * lanes]))
        # Rows far apart are separate streams, of which a core can follow only a few.
        strides = [
            n.inner[-1].stride(a) for n in nests if n.form == "columns" for a in n.stage.reads
        ]
        apart = max((typical(n) if is_open(n) else n for n in strides), default=0)
        is_cached = nests[0].form == "row"  # as after a pass along those rows
        depth = 4 if apart >= 1024 and not is_cached else 8 if apart >= 128 else 16
        yield Step(
            "columns",
            "columns",
            (across, _knob("columns_depth", depth, offered("columns", [4, 8, 16, 32]))),
        )


def _has_long_rows(nests: list[Nest]) -> bool:
    """Four vectors hide the latency of a sum, but cost more to combine at the end of a row."""
    rows = [nest for nest in nests if nest.form == "row" and not is_open(nest.along.size)]
    main = max(rows, key=lambda nest: nest.stage.work, default=None)
    return bool(main and main.along.size >= 256 and main.stage.body.dtype.itemsize <= 4)
