"""What all code that is written in vectors needs. Indices are int64 `Number`s."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from fusery.graph.spec import BOOL, INT64
from fusery.sizes import is_open
from fusery_compiler.backends.elementwise.control import spread
from fusery_compiler.backends.elementwise.number import Number, Scope
from fusery_compiler.ir.emitter import Emitter, Value
from fusery_compiler.machines import Machine

Index = Number | int


class Writer:
    """Loops, branches and masks. A subclass says how memory is addressed."""

    def __init__(self, emit: Emitter, machine: Machine, lanes: int) -> None:
        self.emit, self.machine, self.lanes = emit, machine, lanes
        self.scalars = Scope(emit, None, machine.fma, has_avx512="avx512f" in machine.features)
        self.vectors = replace(self.scalars, lanes=lanes)

    def integer(self, x: Index | Value) -> Number:
        if isinstance(x, Value):
            return Number(self.scalars, self.emit.convert("arith.index_cast", x, "i64"), INT64)
        if isinstance(x, Number):
            return x
        return Number(self.scalars, self.emit.constant(x, "i64"), INT64)

    def least(self, a: Index, b: Index) -> Number:
        return self.integer(a).op("arith.minsi", self.integer(b))

    @contextmanager
    def loop(self, begin: Index, end: Index, step: int = 1, unroll: int = 1) -> Iterator[Number]:
        low, high, by = (self.integer(x).value for x in (begin, end, step))
        index = self.emit.fresh("i64")
        hint = f"{{loop_annotation = #llvm.loop_annotation<unroll = <count = {unroll} : i32>>}}"
        header = f"scf.for {index} = {low} to {high} step {by} : i64"
        with self.emit.region(header, footer=hint if unroll > 1 else ""):
            yield Number(self.scalars, index, INT64)

    def when(self, condition: Number) -> AbstractContextManager[None]:
        return self.emit.region(f"scf.if {condition.value}")

    def otherwise(self) -> AbstractContextManager[None]:
        return self.emit.region("else")

    def spread(self, x: Number) -> Number:
        return spread(x, self.lanes)

    def first(self, count: Index) -> Number:
        """True in so many lanes."""
        type = self.vectors.type(BOOL)
        mask = self.emit.value(f"vector.create_mask {self._index(count)} : {type}", type)
        return Number(self.vectors, mask, BOOL)

    def _is_whole(self, count: Index | None) -> bool:
        return count is None or (
            not isinstance(count, Number) and not is_open(count) and count >= self.lanes
        )

    def _index(self, x: Index) -> Value:
        if isinstance(x, Number):
            return self.emit.convert("arith.index_cast", x.value, "index")
        return self.emit.constant(x)
