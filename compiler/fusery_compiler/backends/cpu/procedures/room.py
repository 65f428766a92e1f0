"""Where a procedure's own memories lie. Small ones are on the stack, to become registers."""

from fusery.graph.spec import DType
from fusery_compiler.backends import elementwise
from fusery_compiler.backends.cpu.procedures.flow import Flow
from fusery_compiler.ir.emitter import Value
from fusery_compiler.ir.memory import aligned
from fusery_compiler.ir.plan import ALIGNMENT

SMALL_BYTES = 512
_STACK_BYTES = 2**15  # for one function


class Scratch:
    """The layout of every thread's. The caller's starts with a pointer to the host."""

    def __init__(self) -> None:
        self.nbytes = ALIGNMENT

    def place(self, flow: Flow, start: Value, nbytes: int) -> Value:
        offset, self.nbytes = self.nbytes, self.nbytes + aligned(nbytes)
        return flow.moved(start, offset, "i8")


class Room:
    """For one function, whose thread's scratch lies at `start`."""

    def __init__(self, flow: Flow, scratch: Scratch, start: Value) -> None:
        self._flow, self._scratch, self._start, self._left = flow, scratch, start, _STACK_BYTES

    def take(self, dtype: DType, size: int, lanes: int = 1) -> Value:
        nbytes = aligned(size * lanes * dtype.itemsize)
        if size * dtype.itemsize > SMALL_BYTES or nbytes > self._left:
            return self._scratch.place(self._flow, self._start, nbytes)
        self._left -= nbytes
        return self._flow.on_stack(elementwise.storage_type(dtype), size * lanes)
