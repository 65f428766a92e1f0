"""The small functions that tiles are: pointers, loops and vectors. Indices are int64 `Number`s."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from fusery.graph.spec import BOOL, INT64, DType, accumulator
from fusery.sizes import dims_in, is_open
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu.entry import POINTER, KernelModule
from fusery_compiler.backends.elementwise.control import some_lanes
from fusery_compiler.backends.elementwise.number import Number, Scope
from fusery_compiler.ir.emitter import Emitter, Value, names, types
from fusery_compiler.ir.kernel import Buffer
from fusery_compiler.machines import Machine

Index = Number | int
LINE_BYTES = 64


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


class Code:
    """The body of a function."""

    def __init__(self, emit: Emitter, machine: Machine, lanes: int) -> None:
        self.emit, self.machine, self.lanes = emit, machine, lanes
        self.scalars, self.vectors = (Scope(emit, n, machine.fma) for n in (None, lanes))

    def integer(self, x: Index | Value) -> Number:
        if isinstance(x, Value):
            return Number(self.scalars, self.emit.convert("arith.index_cast", x, "i64"), INT64)
        if isinstance(x, Number):
            return x
        return Number(self.scalars, self.emit.constant(x, "i64"), INT64)

    def least(self, a: Index, b: Index) -> Number:
        return self.integer(a).op("arith.minsi", self.integer(b))

    def place(self, module: KernelModule, buffer: Buffer, start: Value) -> Place:
        return Place(self.emit, module.pointers[buffer], buffer.dtype) + self.integer(start)

    @contextmanager
    def loop(self, begin: Index, end: Index, step: int = 1) -> Iterator[Number]:
        low, high, by = (self.integer(x).value for x in (begin, end, step))
        index = self.emit.fresh("i64")
        with self.emit.region(f"scf.for {index} = {low} to {high} step {by} : i64"):
            yield Number(self.scalars, index, INT64)

    def when(self, condition: Number) -> AbstractContextManager[None]:
        return self.emit.region(f"scf.if {condition.value}")

    def otherwise(self) -> AbstractContextManager[None]:
        return self.emit.region("else")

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

    def spread(self, x: Number) -> Number:
        value = self.emit.convert("vector.broadcast", x.value, self.vectors.type(x.dtype))
        return Number(self.vectors, value, x.dtype)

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
            operands = [at.pointer, self._first(count), zeros]
            text = f"llvm.intr.masked.load {names(operands)} {_aligned(at)} : ({types(operands)})"
        return self._loaded(self.emit.value(f"{text} -> {type}", type), at, self.vectors)

    def store(self, at: Place, x: Number, count: int | None = None) -> None:
        is_part = count is not None and not self._is_whole(count)
        masks = is_part and (is_open(count) or "avx512f" in self.machine.features)
        if count and is_part and not masks:  # elsewhere, a mask makes a store slow
            x = some_lanes(x, range(count))
        raw = elementwise.to_storage(self.emit, x.value, at.dtype, x.scope.lanes)
        if count and masks:
            mask = self._first(count)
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

    def _is_whole(self, count: int) -> bool:
        return not is_open(count) and count >= self.lanes

    def _first(self, count: int) -> Value:
        type = self.vectors.type(BOOL)
        return self.emit.value(f"vector.create_mask {self.emit.constant(count)} : {type}", type)

    def _loaded(self, raw: Value, at: Place, scope: Scope) -> Number:
        value = elementwise.from_storage(self.emit, raw, at.dtype, scope.lanes)
        return Number(scope, value, accumulator(at.dtype))


def _aligned(at: Place) -> str:
    return f"{{alignment = {at.dtype.itemsize} : i32}}"
