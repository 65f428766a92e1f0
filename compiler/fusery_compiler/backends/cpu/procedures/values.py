"""The values of a procedure's scalars and memories, within one function of its module."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusery.graph import Primitive, Spec
from fusery.graph.primitives import Elementwise
from fusery.graph.spec import DType, accumulator
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu.entry import POINTER
from fusery_compiler.backends.cpu.procedures.flow import Flow
from fusery_compiler.backends.cpu.procedures.lanes import Lanes
from fusery_compiler.backends.cpu.procedures.vectors import (
    Memories,
    any_of,
    flipped,
    masked,
)
from fusery_compiler.backends.elementwise.control import counting, lane, spread
from fusery_compiler.backends.elementwise.number import Number, Scope, where
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.linear import Immediate, Linear, Register, Scalar, value_of
from fusery_compiler.ir.procedures import Memory


@dataclass(frozen=True)
class Group:
    """Iterations that run side by side. The loop's index has the value of the first."""

    lanes: Lanes
    count: int
    mask: Number | None  # at least one lane is always in it
    private: dict[Memory, Value] = field(default_factory=dict)  # with the lanes innermost


class Values:
    """A value that is the same in every lane stays a scalar."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self._memories = flow, Memories(flow)
        self.registers: dict[Register, Number] = {}
        self.places: dict[Memory, Value] = {}  # of each memory's pointer, which a swap changes
        self.group: Group | None = None

    @property
    def mask(self) -> Number | None:
        return self.group.mask if self.group else None

    def lanes_of(self, *scalars: Scalar) -> int | None:
        return self.group.count if self.group and self.group.lanes.varies(*scalars) else None

    def of(self, x: Scalar, lanes: int | None = None) -> Number:
        """With `lanes`, as a vector even if it need not be one."""
        if isinstance(x, Register):
            return spread(self.registers[x], lanes)
        if isinstance(x, Immediate) or not x.terms:
            held = accumulator(x.dtype)
            number = x.constant if isinstance(x, Linear) else value_of(x).astype(held)
            return Scope(self.flow.emit, lanes).constant(number, held)
        count = lanes or self.lanes_of(x)
        total = spread(self.first(x), count)
        for register, factor in x.terms:
            if self.lanes_of(register):
                is_index = self.group and register is self.group.lanes.index
                total += (counting(total.scope) if is_index else self.registers[register]) * factor
        return total

    def first(self, x: Linear) -> Number:
        """The sum of the terms that are scalars, which is the first lane if it has a stride."""
        total = self.flow.integer(x.constant)
        for register, factor in x.terms:
            if not self.registers[register].scope.lanes:
                total += self.registers[register] * factor
        return total

    def locate(self, memory: Memory, pointer: Value) -> None:
        self.places[memory] = self.flow.on_stack(POINTER)
        self.flow.store(self.places[memory], pointer)

    def pointer(self, memory: Memory) -> Value:
        return self.flow.load(self.places[memory], POINTER)

    def read(self, memory: Memory, address: Linear) -> Number:
        group, read, dtype = self.group, self._memories.read, memory.dtype
        if group and memory in group.private:
            place, mask = (
                self._private(group, address),
                group.mask if self.lanes_of(address) else None,
            )
            return read(group.private[memory], dtype, place, group.count, mask)
        base = self.pointer(memory)
        if not (group and self.lanes_of(address)):
            return read(base, dtype, self.of(address), None, None)

        def along(first: Number, stride: int) -> list[Number]:
            if stride == 1:
                return [read(base, dtype, first, group.count, group.mask)]
            start, mask = first - (group.count - 1), _flipped(group.mask)
            return [flipped(read(base, dtype, start, group.count, mask))]

        def apart() -> list[Number]:
            return [read(base, dtype, self.of(address), group.count, group.mask)]

        if (stride := group.lanes.stride(address)) in (1, -1):
            return along(self.first(address), stride)[0]
        if (stride := group.lanes.usual_stride(address)) not in (1, -1):
            return apart()[0]
        every = self.of(address)
        first = lane(every, 0)
        regular = spread(first, group.count) + counting(every.scope) * stride
        jumps = any_of(masked(every != regular, group.mask))
        return self.flow.either(jumps, apart, lambda: along(first, stride))[0]

    def write(self, memory: Memory, address: Linear, value: Scalar) -> None:
        group, write, dtype = self.group, self._memories.write, memory.dtype
        if group is None:
            write(self.pointer(memory), dtype, self.of(address), self.of(value), None)
            return
        x, mask = self.of(value, group.count), group.mask
        if memory in group.private:
            if mask is not None and not self.lanes_of(address):  # so that it can be a register
                x, mask = where(mask, x, self.read(memory, address)), None
            write(group.private[memory], dtype, self._private(group, address), x, mask)
        elif (stride := group.lanes.stride(address)) == 1:
            write(self.pointer(memory), dtype, self.first(address), x, mask)
        elif stride == -1:
            start = self.first(address) - (group.count - 1)
            write(self.pointer(memory), dtype, start, flipped(x), _flipped(mask))
        else:
            write(self.pointer(memory), dtype, self.of(address, group.count), x, mask)

    def _private(self, group: Group, address: Linear) -> Number:
        place = self.of(address) * group.count
        return place + counting(place.scope) if place.scope.lanes else place


def applied(op: Primitive, operands: Sequence[Number], dtypes: Sequence[DType]) -> Number:
    scope = operands[0].scope
    if not isinstance(op, Elementwise):
        return operands[0].op("math.fma", *operands[1:])
    value = elementwise.apply(scope.emit, op, [x.value for x in operands], dtypes, scope.lanes)
    return Number(scope, value, accumulator(op.infer(*(Spec((), x) for x in dtypes)).dtype))


def _flipped(mask: Number | None) -> Number | None:
    return None if mask is None else flipped(mask)
