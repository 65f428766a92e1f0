"""Checks and times one kernel, on a worker as on a client, through the real thread pool."""

import ctypes
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from fusery.documents import Data
from fusery.errors import TargetError, WrongResultError
from fusery.formats.artifact import Artifact
from fusery.graph.spec import Array
from fusery.runtime import abi, memory
from fusery.runtime.library import Library, Runtime
from fusery.tuning.sample import Sample

T = TypeVar("T")

_MARGIN, _CANARY = 4096, 0xA5  # around each operand, to show a write out of bounds
_TURN_S = 0.004  # how long one contender runs before the next has its turn
_FEWEST_ROUNDS = 5
_MOST_TOUCHED = 64 << 20  # of an arena, which for open sizes has room for their bounds


class Code(Protocol):
    """A program of one launch, whose inputs and outputs are the kernel's operands, in order."""

    runtime: Runtime
    arena_bytes: Any
    run: Any
    prepared: int | None
    launch: int  # its place among the steps; the others copy operands to a GPU and back


class Loaded:
    """Such a program, from an artifact. This raises a TargetError if it cannot run here."""

    def __init__(self, artifact: Artifact) -> None:
        self._library = library = Library(artifact)
        self.runtime, self.arena_bytes, self.run = library.runtime, library.arena_bytes, library.run
        self.launch = next(i for i, step in enumerate(artifact.manifest.run) if step.kernel)
        self._session = memory.allocate(max(artifact.manifest.memory.prepared, abi.ALIGNMENT))
        self.prepared: int | None = memory.address(self._session)
        if artifact.manifest.prepare:
            arena = memory.allocate(library.arena_bytes(self.runtime.table, abi.PREPARE))
            call = abi.Call(None, None, self.prepared, memory.address(arena), arena.nbytes)
            _succeed(self.runtime, library.prepare(self.runtime.table, call))
            weakref.finalize(self, _disconnect, library, self._session).atexit = False


def _disconnect(library: Library, session: Array) -> None:
    library.runtime.release_gpu(memory.address(session))


def _succeed(runtime: Runtime, status: int) -> None:
    if status:
        runtime.raise_if_interrupted(status)
        raise TargetError(f"the kernel cannot run: {runtime.status_text(status).decode()}")


def in_turns(
    contenders: Sequence[Callable[[], T]], seconds: float, rounds: int = _FEWEST_ROUNDS
) -> list[list[T]]:
    """Each contender's time in each round. They take turns, so that noise hits all alike."""
    times: list[list[T]] = [[] for _ in contenders]
    order = list(zip(contenders, times))
    deadline = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < deadline:
        for turn, own in order:
            own.append(turn())
        order.reverse()
    return times


def verdict(own: Sequence[float], usual: Sequence[float]) -> Data:
    """From a candidate's seconds in each round, and those of what it raced."""
    ratios = [ours / theirs for ours, theirs in zip(own, usual)]
    score, default_seconds = statistics.median(ratios), statistics.median(usual)
    wins = sum(ratio < 1 for ratio in ratios) / len(ratios)
    metadata = {"default_seconds": default_seconds, "wins": wins, "turns": len(ratios)}
    return {"status": "ok", "value": score * default_seconds, "score": score, "metadata": metadata}


class Bench:
    """One set of operands, on which every contender runs."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._padded = [memory.allocate(x.nbytes + 2 * _MARGIN) for x in sample.operands]
        self.operands = [
            padded[_MARGIN:-_MARGIN].view(x.dtype)
            for padded, x in zip(self._padded, sample.operands)
        ]
        self._arena = memory.allocate(abi.ALIGNMENT)
        self._nanoseconds = (ctypes.c_uint64 * (2 * len(self.operands) + 1))()
        self._call = abi.Call(
            inputs=self._pointers(written=False),
            outputs=self._pointers(written=True),
            step_nanoseconds=ctypes.addressof(self._nanoseconds),
        )
        self._reset()

    def judge(self, code: Code, default: Code | None, seconds: float) -> Data:
        """The verdict on a candidate: checked, and then timed against the default, if any."""
        if rejection := self.rejection(code):
            return rejection
        own, *others = self.race([code, default] if default else [code], seconds)
        return verdict(own, others[0] if others else own)

    def rejection(self, code: Code) -> Data | None:
        try:
            self.check(code)
        except WrongResultError as error:
            return {"status": "failed", "error": error.to_problem()}
        return None

    def check(self, code: Code) -> None:
        self._reset()
        self._arena[:_MOST_TOUCHED] = _CANARY
        self._steps(code, 0, 0)
        margins = [side for x in self._padded for side in (x[:_MARGIN], x[-_MARGIN:])]
        if any((margin != _CANARY).any() for margin in margins):
            raise WrongResultError("the compiled kernel writes outside its operands")
        if mismatch := self.sample.mismatch(self.operands):
            raise WrongResultError(f"the compiled kernel disagrees with the reference: {mismatch}")

    def run(self, code: Code) -> float:
        """Launch once, and give the seconds that it took."""
        self._steps(code, code.launch, code.launch + 1)
        return max(int(self._nanoseconds[code.launch]), 1) * 1e-9

    def race(self, contenders: Sequence[Code], seconds: float) -> list[list[float]]:
        for code in contenders:
            self._steps(code, 0, 0)
        return in_turns([partial(self._turn, code) for code in contenders], seconds)

    def _steps(self, code: Code, first: int, end: int) -> None:
        """An end of 0 means all of them."""
        call, needed = self._call, code.arena_bytes(code.runtime.table, abi.RUN)
        if needed > call.arena_bytes:
            self._arena = (memory.reserve if needed > _MOST_TOUCHED else memory.allocate)(needed)
            call.arena, call.arena_bytes = memory.address(self._arena), needed
        call.prepared, call.first_step, call.end_step = code.prepared, first, end
        _succeed(code.runtime, code.run(code.runtime.table, call))

    def _turn(self, code: Code) -> float:
        deadline = time.perf_counter() + _TURN_S
        times = [self.run(code)]
        while time.perf_counter() < deadline:
            times.append(self.run(code))
        return statistics.median_low(times)

    def _reset(self) -> None:
        for padded, operand, start in zip(self._padded, self.operands, self.sample.operands):
            padded[:_MARGIN] = padded[-_MARGIN:] = _CANARY
            np.copyto(operand, start)

    def _pointers(self, written: bool) -> Any:
        chosen = [x for i, x in enumerate(self.operands) if (i in self.sample.expected) == written]
        return (ctypes.c_void_p * len(chosen))(*map(memory.address, chosen))
