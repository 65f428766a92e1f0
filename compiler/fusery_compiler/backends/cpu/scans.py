"""Running sums of contiguous floats, a vector at a time."""

from dataclasses import replace

from fusery.graph.spec import FLOAT32, FLOAT64
from fusery.sizes import is_open
from fusery_compiler.backends import bodies, elementwise
from fusery_compiler.backends.cpu.nests import Nest
from fusery_compiler.backends.cpu.payload import Operands
from fusery_compiler.backends.elementwise.control import Variable, lane, some_lanes
from fusery_compiler.backends.elementwise.number import Scope
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.ir.kernel import Access, Buffer, Load

LANES = 8
_TOTALS = f"vector<{LANES}xf64>"


def applies(nest: Nest) -> bool:
    stage, last = nest.stage, nest.inner[-1]
    plain = isinstance(stage.body.op, Load) and not stage.body.operands
    if stage.kind != "scan" or stage.fn != "add" or stage.body.dtype not in (FLOAT32, FLOAT64):
        return False
    return (
        plain
        and not is_open(last.size)
        and all(last.stride(access) == 1 for access in (*stage.loads, stage.target))
    )


class VectorSum:
    """Does the whole vectors of a nest's last loop, and leaves the totals for the rest of it."""

    def __init__(self, emit: Emitter, nest: Nest, operands: Operands, totals: Buffer) -> None:
        self.emit, self.nest, self.operands = emit, nest, operands
        self.totals = operands.memory[totals]
        self.scalar = elementwise.storage_type(nest.stage.body.dtype)
        self.type = f"vector<{LANES}x{self.scalar}>"
        self.count = nest.inner[-1].size // LANES * LANES

    def along_row(self) -> None:
        """Sum within a vector by doubling steps, then add the total of all before it."""
        emit = self.emit
        first, nothing = emit.constant(0), emit.constant("dense<-0.0>", self.type)
        before = Variable(Scope(emit, LANES).constant(-0.0, FLOAT64))  # the same in every lane
        with emit.loop(0, self.count, LANES) as index:
            sums = self._read([(index, 1)])
            for step in (1, 2, 4):
                mask = list(range(LANES - step, 2 * LANES - step))
                text = f"vector.shuffle {nothing}, {sums} {mask} : {self.type}, {self.type}"
                sums = emit.op("arith.addf", sums, emit.value(text, self.type))
            total = before.get()
            wide = replace(total, value=self._as(sums, _TOTALS))
            self._write((total + wide).value, [(index, 1)])
            before.set(total + some_lanes(wide, [LANES - 1] * LANES))
        last = lane(before.get(), 0).value
        emit.line(f"memref.store {last}, {self.totals}[{first}] : {self.totals.type}")

    def down_columns(self) -> None:
        emit, (down, _) = self.emit, self.nest.inner
        (source,), target = self.nest.stage.loads, self.nest.stage.target
        with emit.loop(0, down.size) as row, emit.loop(0, self.count, LANES) as column:
            where = f"{self.totals}[{column}] : {self.totals.type}, {_TOTALS}"
            terms = self._as(self._read([(row, down.stride(source)), (column, 1)]), _TOTALS)
            totals = emit.op("arith.addf", emit.value(f"vector.load {where}", _TOTALS), terms)
            emit.line(f"vector.store {totals}, {where}")
            self._write(totals, [(row, down.stride(target)), (column, 1)])

    def _as(self, value: Value, type: str) -> Value:
        name = "arith.extf" if "f64" in type else "arith.truncf"
        return value if value.type == type else self.emit.convert(name, value, type)

    def _place(self, access: Access, terms: list[tuple[Value, int]]) -> str:
        memory = self.operands.memory[access.buffer]
        address = bodies.affine(self.emit, self.operands.starts[access], terms)
        return f"{memory}[{address}] : {memory.type}, {self.type}"

    def _read(self, terms: list[tuple[Value, int]]) -> Value:
        place = self._place(self.nest.stage.loads[0], terms)
        return self.emit.value(f"vector.load {place}", self.type)

    def _write(self, totals: Value, terms: list[tuple[Value, int]]) -> None:
        value = self._as(totals, self.type)
        self.emit.line(f"vector.store {value}, {self._place(self.nest.stage.target, terms)}")
