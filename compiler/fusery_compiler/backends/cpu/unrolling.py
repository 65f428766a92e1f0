"""A bundle on one block, written in vectors: loops over its frame, around one unrolled tile."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, product

from fusery.graph import Node, topological
from fusery.graph.primitives import Binary, Constant, Elementwise, identity
from fusery.graph.spec import DType, Shape
from fusery.sizes import is_open
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu import windows
from fusery_compiler.backends.cpu.bundles import Bundle
from fusery_compiler.backends.cpu.payload import Operands, Starts
from fusery_compiler.backends.cpu.windows import Tile
from fusery_compiler.backends.elementwise.number import Number, Scope, fma
from fusery_compiler.ir.emitter import Emitter, Value, names, typed, types
from fusery_compiler.ir.estimates import growth
from fusery_compiler.ir.kernel import Access, Load, Stage
from fusery_compiler.machines import Machine


def emit_bundle(
    emit: Emitter, operands: Operands, bundle: Bundle, frame: Shape, machine: Machine
) -> None:
    """`frame` has the block's sizes, and the operands a start for each base."""
    target = bundle.stages[0].target

    def walk(axes: list[int], tile: Tile, starts: Starts) -> None:
        if not axes:
            scope = Scope(emit, tile.width, machine.fma)
            _Unrolled(scope, bundle, tile, Operands(operands.memory, starts)).emit_all()
            return
        axis = axes[0]
        for first, part in _steps(emit, bundle, tile, axis, frame[axis]):
            at = {a: bodies.affine(emit, x, [(first, a.strides[axis])]) for a, x in starts.items()}
            walk(axes[1:], part, at)

    order = sorted(range(bundle.rank), key=lambda axis: growth(target.strides[axis]), reverse=True)
    walk(order, windows.best_tile(machine, bundle, frame), operands.starts)


def _steps(
    emit: Emitter, bundle: Bundle, tile: Tile, axis: int, size: int
) -> Iterator[tuple[Value, Tile]]:
    """Where each tile along an axis starts, from within the loops that this opens."""

    def lower(count: int) -> Tile:
        return tile._replace(counts=(*tile.counts[:axis], count, *tile.counts[axis + 1 :]))

    is_lanes = axis == bundle.lanes_axis
    step = tile.counts[axis] * (tile.width if is_lanes else 1)
    if bundle.repeatable and not is_open(size):  # so the last tile may overlap the one before it
        with emit.loop(0, size, step) as first:
            last = emit.constant(size - step)
            yield (emit.op("arith.minsi", first, last) if size % step else first), tile
        return
    whole = size // step * step
    with emit.loop(0, whole, step) as first:
        yield first, tile
    if is_open(rest := size - whole):
        with emit.loop(whole, size) as first:
            yield first, lower(1)
    elif rest:
        yield emit.constant(whole), tile._replace(width=rest) if is_lanes else lower(rest)


class _Unrolled:
    """One tile. Nothing is loaded or computed twice, and what it stores it does not load."""

    def __init__(self, scope: Scope, bundle: Bundle, tile: Tile, operands: Operands) -> None:
        self.scope, self.emit, self.bundle, self.tile = scope, scope.emit, bundle, tile
        self.memory, self.starts = operands.memory, operands.starts
        self.known: dict[Hashable, Value] = {}
        self.outer_index: list[tuple[Value, int]] = []  # of each open loop, with its axis

    def emit_all(self) -> None:
        # Parts of one array are made side by side, while the loads that they share are at hand.
        for _, run in groupby(self.bundle.stages, lambda x: (x.target.buffer, x.sizes, x.kind)):
            stages = list(run)
            if stages[0].kind == "reduce":
                for stage in stages:
                    self._reduce(stage)
                continue
            for index, stage in product(self._results(stages[0]), stages):
                self._write(stage.target, index, self._value(stage.body, index))

    def _counts(self, stage: Stage) -> tuple[Shape, Shape]:
        """The results along each parallel axis, and the step from one to the next."""
        counts = self.tile.counts + stage.sizes[self.bundle.rank : len(stage.parallel_axes)]
        lanes = self.bundle.lanes_axis
        return counts, tuple(self.tile.width if axis == lanes else 1 for axis in range(len(counts)))

    def _results(self, stage: Stage) -> list[Shape]:
        return list(product(*(range(0, n * step, step) for n, step in zip(*self._counts(stage)))))

    def _reduce(self, stage: Stage) -> None:
        results = self._results(stage)
        looped = stage.serial_axes[: self.tile.loops if stage is self.bundle.stages[0] else 0]
        sums: list[Value | None] = [None] * len(results)
        if looped:
            dtype = stage.body.dtype
            sums = [self._splat(identity(stage.fn, dtype), dtype)] * len(results)
        for index, total in zip(results, self._summed(stage, looped, sums)):
            self._write(stage.target, index, total)

    def _summed(self, stage: Stage, looped: range, sums: Sequence[Value | None]) -> list[Value]:
        """Loops over these serial axes, which carry the sums."""
        if not looped:
            return self._with_terms(stage, sums)
        emit, type = self.emit, self.scope.type(stage.body.dtype)
        index, known = emit.fresh("index"), dict(self.known)
        carried, results = ([emit.fresh(type) for _ in sums] for _ in range(2))
        low, high, one = map(emit.constant, (0, stage.sizes[looped[0]], 1))
        initial = ", ".join(f"{name} = {value}" for name, value in zip(carried, sums))
        header = f"scf.for {index} = {low} to {high} step {one} iter_args({initial})"
        with emit.region(f"{header} -> ({types(results)})", results):
            self.outer_index.append((index, looped[0]))
            emit.line(f"scf.yield {typed(self._summed(stage, looped[1:], carried))}")
            self.outer_index.pop()
        self.known = known
        return results

    def _with_terms(self, stage: Stage, sums: Sequence[Value | None]) -> list[Value]:
        loops = len(self.outer_index)
        window = (1,) * loops + stage.sizes[len(stage.parallel_axes) + loops :]
        places = list(product(*map(range, window)))
        indices = [result + place for result, place in product(self._results(stage), places)]
        totals, dtype = list(sums), stage.body.dtype
        for number in windows.order_of_terms(stage, indices, len(sums), self.tile.by_address):
            index, total = indices[number], totals[number // len(places)]
            if total and bodies.sums_products(stage):
                a, b, c = (*(self._value(x, index) for x in stage.body.operands), total)
                term = fma(*(Number(self.scope, x, dtype) for x in (a, b, c))).value
            else:
                term = self._value(stage.body, index)
                if total:
                    term = self._applied(Binary(stage.fn), [total, term], [dtype] * 2)
            totals[number // len(places)] = term
        return [total for total in totals if total]

    def _value(self, body: Node, index: Shape) -> Value:
        values: dict[Node, Value] = {}
        for node in topological([body]):
            match node.op:
                case Load(access):
                    values[node] = self._read(access, index)
                case Constant():
                    values[node] = self._splat(node.op.evaluate()[()], node.dtype)
                case Elementwise():
                    operands, dtypes = zip(*((values[x], x.dtype) for x in node.operands))
                    values[node] = self._applied(node.op, operands, dtypes)
        return values[body]

    def _applied(
        self, op: Elementwise, operands: Sequence[Value], dtypes: Sequence[DType]
    ) -> Value:
        if (key := (op, *operands, *dtypes)) not in self.known:
            self.known[key] = elementwise.apply(self.emit, op, operands, dtypes, self.scope.lanes)
        return self.known[key]

    def _splat(self, number: object, dtype: DType) -> Value:
        if (key := (repr(number), dtype)) not in self.known:
            self.known[key] = self._broadcast(elementwise.literal(self.emit, number, dtype))
        return self.known[key]

    def _broadcast(self, x: Value) -> Value:
        return self.emit.convert("vector.broadcast", x, f"vector<{self.tile.width}x{x.type}>")

    def _key(self, access: Access, index: Shape) -> tuple[Access, int, Shape]:
        offset = access.offset + sum(i * stride for i, stride in zip(index, access.strides))
        looping = tuple(access.strides[axis] for _, axis in self.outer_index)
        return self.bundle.base_of(access), offset, looping

    def _place(self, access: Access, offset: int) -> str:
        emit, memory = self.emit, self.memory[access.buffer]
        terms = [(index, access.strides[axis]) for index, axis in self.outer_index]
        start = bodies.affine(emit, self.starts[self.bundle.base_of(access)], terms)
        at = emit.op("arith.addi", start, emit.constant(offset))
        return f"{memory}[{at}] : {memory.type}"

    def _read(self, access: Access, index: Shape) -> Value:
        if (key := self._key(access, index)) not in self.known:
            raw, dtype = self._load(access, key[1]), access.buffer.dtype
            self.known[key] = elementwise.from_storage(self.emit, raw, dtype, self.tile.width)
        return self.known[key]

    def _load(self, access: Access, offset: int) -> Value:
        emit, width = self.emit, self.tile.width
        element = elementwise.storage_type(access.buffer.dtype)
        type, step = f"vector<{width}x{element}>", access.strides[self.bundle.lanes_axis]
        if not step:
            return self._broadcast(
                emit.value(f"memref.load {self._place(access, offset)}", element)
            )
        # Every other element takes two vectors, of which the second ends with the last one.
        starts = [offset, offset + width - 1][:step]
        parts = [
            emit.value(f"vector.load {self._place(access, at)}, {type}", type) for at in starts
        ]
        if step == 1:
            return parts[0]
        picks = [n + (n >= width) for n in range(0, 2 * width, 2)]
        return emit.value(f"vector.shuffle {names(parts)} {picks} : {types(parts)}", type)

    def _write(self, target: Access, index: Shape, value: Value) -> None:
        self.known[key := self._key(target, index)] = value
        if target.buffer not in self.bundle.passing:
            raw = elementwise.to_storage(self.emit, value, target.buffer.dtype, self.tile.width)
            self.emit.line(f"vector.store {raw}, {self._place(target, key[1])}, {raw.type}")
