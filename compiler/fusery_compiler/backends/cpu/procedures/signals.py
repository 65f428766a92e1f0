"""How a procedure ends early: at an interrupt, or when a check fails on any of its threads."""

from collections.abc import Iterator
from contextlib import contextmanager

from fusery.graph.spec import INT64
from fusery_compiler.backends.cpu.entry import POINTER
from fusery_compiler.backends.cpu.procedures.flow import Flow
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.emitter import Value

_CYCLES_BETWEEN_LOOKS = 2**18


class Signals:
    """`host` points to the struct of native/pool.h, and `failures` to a count of them."""

    def __init__(self, flow: Flow, host: Value, failures: Value) -> None:
        self.flow, self.host, self.failures = flow, host, failures
        self._cycles_left = flow.on_stack("i64")
        self._refill()

    def spend(self, cycles: Number | int) -> None:
        flow = self.flow
        left = Number(flow.scalars, flow.load(self._cycles_left, "i64"), INT64) - cycles
        flow.store(self._cycles_left, left.value)
        with flow.when(left < 0, is_rare=True):
            self.look()
            self._refill()

    def look(self) -> None:
        flow = self.flow
        text = f"llvm.load {self.failures} atomic monotonic {{alignment = 8 : i64}}"
        failures = Number(flow.scalars, flow.emit.value(f"{text} : {POINTER} -> i64", "i64"), INT64)
        stops = flow.ask(flow.load(self.host, POINTER), [self.host])
        with flow.when(stops | (failures != 0), is_rare=True):
            flow.leave()

    @contextmanager
    def failing(self) -> Iterator[None]:
        """Only the first thread to fail runs the block. Then it returns."""
        flow = self.flow
        text = f"llvm.atomicrmw add {self.failures}, {flow.integer(1).value} monotonic"
        earlier = Number(flow.scalars, flow.emit.value(f"{text} : {POINTER}, i64", "i64"), INT64)
        with flow.when(earlier == 0):
            yield
        flow.leave()

    def _refill(self) -> None:
        self.flow.store(self._cycles_left, self.flow.integer(_CYCLES_BETWEEN_LOOKS).value)
