"""The small functions that tiles are: vectors that are addressed by pointers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fusery.graph.spec import DType, accumulator
from fusery.sizes import dims_in, is_open
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu.entry import POINTER, KernelModule
from fusery_compiler.backends.cpu.narrow import LINE_BYTES
from fusery_compiler.backends.cpu.writing import Index, Writer
from fusery_compiler.backends.elementwise.control import some_lanes
from fusery_compiler.backends.elementwise.number import Number, Scope
from fusery_compiler.ir.emitter import Emitter, Value, names, types
from fusery_compiler.ir.kernel import Buffer


@dataclass(frozen=True)
class Place:
    """The address of an element."""

    emit: Emitter
    pointer: Value
    dtype: DType

    def __add__(self, elements: Index) -> "Place":
        if isinstance(elements, Number):
            by = elements.value
        elif is_open(elements) or abs(elements) >= 2**24:  # too long to write in place
            by = self.emit.constant(elements, "i64")
        elif elements:
            return self._stepped(str(elements), POINTER)
        else:
            return self
        return self._stepped(by.name, f"{POINTER}, i64")

    def _stepped(self, by: str, operands: str) -> "Place":
        element = elementwise.storage_type(self.dtype)
        text = f"llvm.getelementptr {self.pointer}[{by}] : ({operands}) -> {POINTER}, {element}"
        return replace(self, pointer=self.emit.value(text, POINTER))

    @property
    def line(self) -> int:
        """The elements in a line of the cache."""
        return LINE_BYTES // self.dtype.itemsize

    def prefetch(self, is_near: bool = False, to_write: bool = False) -> None:
        """Into the second-level cache, or the first. The address need not be valid. To write a
        line, other cores must first give it up."""
        kind = f"rw = {to_write:d} : i32, hint = {2 + is_near} : i32, cache = 1 : i32"
        self.emit.line(f'"llvm.intr.prefetch"({self.pointer}) <{{{kind}}}> : ({POINTER}) -> ()')


class Code(Writer):
    """The body of a function."""

    def place(self, module: KernelModule, buffer: Buffer, start: Value) -> Place:
        return Place(self.emit, module.pointers[buffer], buffer.dtype) + self.integer(start)

    @contextmanager
    def function(
        self,
        module: KernelModule,
        places: Sequence[Place],
        numbers: Sequence[Number],
        sizes: Sequence[int],
        inline: bool = False,
    ) -> Iterator[tuple["Code", list[Place], list[Number]]]:
        """Call the function that is written within, which may use these sizes. Gives its body,
        and the arguments as it sees them."""
        body, dims = Code(Emitter(), self.machine, self.lanes), dims_in(sizes)
        emit = body.emit
        pointers = [Place(emit, emit.fresh(POINTER), x.dtype) for x in places]
        scalars = [Number(body.scalars, emit.fresh(x.value.type), x.dtype) for x in numbers]
        emit.dims = {dim: emit.fresh("index") for dim in dims}
        yield body, pointers, scalars

        def listed(code: Code, places: Sequence[Place], numbers: Sequence[Number]) -> list[Value]:
            values = [*(x.pointer for x in places), *(x.value for x in numbers)]
            return values + [code.emit.dims[dim] for dim in dims]

        parameters, arguments = listed(body, pointers, scalars), listed(self, places, numbers)
        module.call_function(emit, parameters, arguments, "tile", "" if inline else "noinline")

    def keep_order(self) -> None:
        """Of loads and stores. LLVM would load early, and spill sums to make room."""
        self.emit.line('llvm.fence syncscope("singlethread") acq_rel')

    def scalar(self, at: Place) -> Number:
        type = elementwise.storage_type(at.dtype)
        raw = self.emit.value(f"llvm.load {at.pointer} : {POINTER} -> {type}", type)
        return self._loaded(raw, at, self.scalars)

    def load(self, at: Place, count: int | None = None) -> Number:
        """Lanes from `count` on are not read, and are 0."""
        element = elementwise.storage_type(at.dtype)
        type = f"vector<{self.lanes}x{element}>"
        if count is None or self._is_whole(count):
            text = f"llvm.load {at.pointer} {{alignment = {at.dtype.itemsize}}} : {POINTER}"
        else:
            zeros = self.emit.constant(f"dense<{'0.0' if element[0] == 'f' else 0}>", type)
            operands = [at.pointer, self.first(count).value, zeros]
            text = f"llvm.intr.masked.load {names(operands)} {_aligned(at)} : ({types(operands)})"
        return self._loaded(self.emit.value(f"{text} -> {type}", type), at, self.vectors)

    def store(self, at: Place, x: Number, count: int | None = None) -> None:
        is_part = count is not None and not self._is_whole(count)
        masks = is_part and (is_open(count) or "avx512f" in self.machine.features)
        if count and is_part and not masks:  # elsewhere, a mask makes a store slow
            x = some_lanes(x, range(count))
        raw = elementwise.to_storage(self.emit, x.value, at.dtype, x.scope.lanes)
        if count and masks:
            mask = self.first(count).value
            text = f"llvm.intr.masked.store {raw}, {at.pointer}, {mask} {_aligned(at)}"
            self.emit.line(f"{text} : {raw.type}, {mask.type} into {POINTER}")
        else:
            text = f"llvm.store {raw}, {at.pointer} {{alignment = {at.dtype.itemsize}}}"
            self.emit.line(f"{text} : {raw.type}, {POINTER}")

    def stream(self, at: Place, x: Number) -> None:
        """Store whole lines past the cache."""
        raw = elementwise.to_storage(self.emit, x.value, at.dtype, x.scope.lanes)
        text = f"llvm.store {raw}, {at.pointer} {{alignment = {LINE_BYTES}, nontemporal}}"
        self.emit.line(f"{text} : {raw.type}, {POINTER}")

    def _loaded(self, raw: Value, at: Place, scope: Scope) -> Number:
        value = elementwise.from_storage(self.emit, raw, at.dtype, scope.lanes)
        return Number(scope, value, accumulator(at.dtype))


def _aligned(at: Place) -> str:
    return f"{{alignment = {at.dtype.itemsize} : i32}}"
