"""Lanes of numbers, and reads and writes of some of them. A mask of None stands for all lanes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusery.graph.spec import BOOL, DType, accumulator
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu.procedures.flow import Flow
from fusery_compiler.backends.elementwise.control import counting, lane, some_lanes, spread
from fusery_compiler.backends.elementwise.number import Number, Scope, where
from fusery_compiler.ir.emitter import Value, names, types


def masked(x: Number, mask: Number | None) -> Number:
    return x if mask is None else spread(x, mask.scope.lanes) & mask


def any_of(x: Number) -> Number:
    if not x.scope.lanes:
        return x
    text = f"vector.reduction <or>, {x.value} : {x.value.type} into i1"
    return Number(replace(x.scope, lanes=None), x.scope.emit.value(text, "i1"), BOOL)


def first_of(mask: Number) -> Number:
    """The number of the first lane that holds."""
    return across(lambda a, b: a.op("arith.minsi", b), where(mask, counting(mask.scope), 2**16))


def across(combine: Callable[[Number, Number], Number], x: Number) -> Number:
    """All the lanes combined, as a scalar."""
    while (half := (x.scope.lanes or 0) // 2) > 1:
        x = combine(some_lanes(x, range(half)), some_lanes(x, range(half, 2 * half)))
    return combine(lane(x, 0), lane(x, 1))


def flipped(x: Number) -> Number:
    return some_lanes(x, range(x.scope.lanes or 0)[::-1])


class Memories:
    """An address is a scalar, at which the lanes lie side by side, or else one for each lane."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.emit = flow, flow.emit

    def read(
        self, base: Value, dtype: DType, address: Number, lanes: int | None, mask: Number | None
    ) -> Number:
        """Lanes outside the mask are not read, and are 0."""
        element, scope = elementwise.storage_type(dtype), Scope(self.emit, lanes)
        type = f"vector<{lanes}x{element}>" if lanes else element
        place = self.flow.moved(base, address, element)
        if mask is None and not address.scope.lanes:
            raw = self.flow.load(place, type, dtype.itemsize)
        else:
            zeros = self.emit.constant(f"dense<{'0.0' if element[0] == 'f' else 0}>", type)
            operands = [place, (scope.constant(True, BOOL) if mask is None else mask).value, zeros]
            name = "gather" if address.scope.lanes else "load"
            raw = self.emit.value(
                f"{_intrinsic(name, operands, dtype)} : ({types(operands)}) -> {type}", type
            )
        return Number(
            scope, elementwise.from_storage(self.emit, raw, dtype, lanes), accumulator(dtype)
        )

    def write(
        self, base: Value, dtype: DType, address: Number, x: Number, mask: Number | None
    ) -> None:
        raw = elementwise.to_storage(self.emit, x.value, dtype, x.scope.lanes)
        place = self.flow.moved(base, address, elementwise.storage_type(dtype))
        if mask is None and not address.scope.lanes:
            self.flow.store(place, raw, dtype.itemsize)
            return
        operands = [raw, place, (x.scope.constant(True, BOOL) if mask is None else mask).value]
        text = _intrinsic("scatter" if address.scope.lanes else "store", operands, dtype)
        self.emit.line(f"{text} : {raw.type}, {operands[2].type} into {place.type}")


def _intrinsic(name: str, operands: Sequence[Value], dtype: DType) -> str:
    return f"llvm.intr.masked.{name} {names(operands)} {{alignment = {dtype.itemsize} : i32}}"
