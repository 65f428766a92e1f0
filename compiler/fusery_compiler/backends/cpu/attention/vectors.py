"""Vectors in a kernel's entry point, addressed by their buffer and an index."""

from collections.abc import Callable

from fusery.graph.spec import accumulator
from fusery_compiler.backends import elementwise, linalg
from fusery_compiler.backends.cpu.entry import KernelModule
from fusery_compiler.backends.cpu.writing import Index, Writer
from fusery_compiler.backends.elementwise.control import counting, shuffled
from fusery_compiler.backends.elementwise.number import Number, Scope
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.kernel import IOTA, Buffer
from fusery_compiler.machines import Machine


class Vectors(Writer):
    def __init__(self, module: KernelModule, machine: Machine, lanes: int) -> None:
        super().__init__(module.emit, machine, lanes)
        self.module, self.registers = module, machine.vector_registers

    def scalar(self, buffer: Buffer, address: Number) -> Number:
        if buffer is IOTA:
            return address
        memory = self.module.memory[buffer]
        text = f"memref.load {memory}[{self._index(address)}] : {memory.type}"
        return self._loaded(self.emit.value(text, linalg.element_of(memory)), buffer, self.scalars)

    def load(
        self, buffer: Buffer, address: Index, stride: int = 1, count: Index | None = None
    ) -> Number:
        """Lanes from `count` on are not read, and are 0."""
        if buffer is IOTA:
            return self.spread(self.integer(address)) + self._steps(stride)
        memory = self.module.memory[buffer]
        element = linalg.element_of(memory)
        place, type = f"{memory}[{self._index(address)}]", f"vector<{self.lanes}x{element}>"
        plain = f"vector.load {place} : {memory.type}, {type}"
        if stride == 1 and self._is_whole(count):
            return self._loaded(self.emit.value(plain, type), buffer, self.vectors)
        count = self.integer(self.lanes if count is None else count)
        mask, result = self.first(count).value, self.emit.fresh(type)
        zeros = self.emit.constant(f"dense<{'0.0' if element[0] == 'f' else 0}>", type)
        types = f"{mask.type}, {type} into {type}"
        if stride != 1:
            steps = self._steps(stride).value
            text = f"vector.gather {place}[{steps}], {mask}, {zeros} : {memory.type}, {steps.type}"
            return self._loaded(self.emit.value(f"{text}, {types}", type), buffer, self.vectors)
        # Few processors mask a load of every type in one instruction.
        with self.emit.region(f"scf.if {(count >= self.lanes).value} -> {type}", [result]):
            self.emit.line(f"scf.yield {self.emit.value(plain, type)} : {type}")
        with self.otherwise():
            text = f"vector.maskedload {place}, {mask}, {zeros} : {memory.type}, {types}"
            self.emit.line(f"scf.yield {self.emit.value(text, type)} : {type}")
        return self._loaded(result, buffer, self.vectors)

    def store(self, buffer: Buffer, address: Index, x: Number, count: Index | None = None) -> None:
        memory = self.module.memory[buffer]
        place = f"{memory}[{self._index(address)}]"
        if count is None or self._is_whole(count):
            self.emit.line(f"vector.store {x.value}, {place} : {memory.type}, {x.value.type}")
        else:
            mask = self.first(count).value
            types = f"{memory.type}, {mask.type}, {x.value.type}"
            self.emit.line(f"vector.maskedstore {place}, {mask}, {x.value} : {types}")

    def prefetch(self, buffer: Buffer, address: Number) -> None:
        memory = self.module.memory[buffer]
        place = f"{memory}[{self._index(address)}]"
        self.emit.line(f"memref.prefetch {place}, read, locality<2>, data : {memory.type}")

    def across(self, combine: Callable[[Number, Number], Number], x: Number) -> Number:
        """All the lanes combined, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            x = combine(x, shuffled(x, x, [lane ^ (1 << bit) for lane in range(self.lanes)]))
        return x

    def _steps(self, stride: int) -> Number:
        return counting(self.vectors) * self.spread(self.integer(stride))

    def _loaded(self, raw: Value, buffer: Buffer, scope: Scope) -> Number:
        value = elementwise.from_storage(self.emit, raw, buffer.dtype, scope.lanes)
        return Number(scope, value, accumulator(buffer.dtype))
