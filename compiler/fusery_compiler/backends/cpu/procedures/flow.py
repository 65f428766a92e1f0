"""Control flow within one function, as basic blocks. Unlike `scf`, they allow an early return."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fusery.graph.spec import BOOL, INT64
from fusery_compiler.backends.cpu.entry import POINTER
from fusery_compiler.backends.elementwise.number import Number, Scope
from fusery_compiler.ir.emitter import Emitter, Value, declared, names, typed, types

Part = Callable[[], Sequence[Number]]


class Flow:
    def __init__(self) -> None:
        self.emit = Emitter()
        self.scalars = Scope(self.emit)
        self._labels = (f"^b{number}" for number in itertools.count())

    def integer(self, number: int) -> Number:
        return self.scalars.constant(number, INT64)

    def either(self, condition: Number, yes: Part, no: Part, is_rare: bool = False) -> list[Number]:
        labels, end = self._fork(condition, is_rare), next(self._labels)
        for label, part in zip(labels, (yes, no)):
            self.emit.line(f"{label}:")
            results = part()
            self._jump(end, results)
        return self._enter(end, results)

    @contextmanager
    def when(self, condition: Number, is_rare: bool = False) -> Iterator[None]:
        yes, no = self._fork(condition, is_rare)
        self.emit.line(f"{yes}:")
        yield
        self._jump(no)
        self.emit.line(f"{no}:")

    def repeat(
        self,
        going: Callable[..., Number],
        step: Callable[..., Sequence[Number]],
        start: Sequence[Number],
    ) -> list[Number]:
        """Replace the state by `step(*state)` for as long as `going(*state)` holds."""
        head = next(self._labels)
        self._jump(head, start)
        state = self._enter(head, start)
        body, end = self._fork(going(*state))
        self.emit.line(f"{body}:")
        self._jump(head, step(*state))
        self.emit.line(f"{end}:")
        return state

    def leave(self) -> None:
        """Return. What follows is never reached."""
        self.emit.line("func.return")
        self.emit.line(f"{next(self._labels)}:")

    def on_stack(self, type: str, count: int = 1) -> Value:
        with self.emit.at_start():
            text = f"llvm.alloca {self.integer(count).value} x {type} {{alignment = 64 : i64}}"
            return self.emit.value(f"{text} : (i64) -> {POINTER}", POINTER)

    def moved(self, pointer: Value, by: Number | int, element: str = "i64") -> Value:
        """A vector of pointers, if `by` is a vector."""
        count = self.integer(by) if isinstance(by, int) else by
        type = f"vector<{count.scope.lanes}x{POINTER}>" if count.scope.lanes else POINTER
        text = f"llvm.getelementptr {pointer}[{count.value}] : ({POINTER}, {count.value.type})"
        return self.emit.value(f"{text} -> {type}, {element}", type)

    def load(self, pointer: Value, type: str, alignment: int = 8) -> Value:
        text = f"llvm.load {pointer} {{alignment = {alignment} : i64}} : {POINTER} -> {type}"
        return self.emit.value(text, type)

    def store(self, pointer: Value, x: Value, alignment: int = 8) -> None:
        text = f"llvm.store {x}, {pointer} {{alignment = {alignment} : i64}}"
        self.emit.line(f"{text} : {x.type}, {POINTER}")

    def call(self, function: Value, arguments: Sequence[Value]) -> None:
        self.emit.line(f"{_call(function, arguments)} -> ()")

    def ask(self, function: Value, arguments: Sequence[Value]) -> Number:
        """Call a C function that gives a bool."""
        answer = self.emit.value(f"{_call(function, arguments)} -> i1", "i1")
        return Number(self.scalars, answer, BOOL)

    def _fork(self, condition: Number, is_rare: bool = False) -> tuple[str, str]:
        yes, no = next(self._labels), next(self._labels)
        weights = " weights([1, 2000])" if is_rare else ""
        self.emit.line(f"cf.cond_br {condition.value}{weights}, {yes}, {no}")
        return yes, no

    def _jump(self, label: str, passed: Sequence[Number] = ()) -> None:
        self.emit.line(f"cf.br {label}" + f"({typed([x.value for x in passed])})" * bool(passed))

    def _enter(self, label: str, like: Sequence[Number]) -> list[Number]:
        values = [self.emit.fresh(x.value.type) for x in like]
        self.emit.line(f"{label}({declared(values)}):" if values else f"{label}:")
        return [replace(x, value=value) for x, value in zip(like, values)]


def _call(function: Value, arguments: Sequence[Value]) -> str:
    return f"llvm.call {function}({names(arguments)}) : {POINTER}, ({types(arguments)})"
