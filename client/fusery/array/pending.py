"""The lazy tensors that are alive, so that one evaluation can settle all that it touches."""

import itertools
import threading
from weakref import WeakValueDictionary

from fusery.array.memory import ArrayMemory


class _Alive(threading.local):
    def __init__(self) -> None:
        self.memories: WeakValueDictionary[int, ArrayMemory] = WeakValueDictionary()


_alive = _Alive()
_numbers = itertools.count()


def add(memory: ArrayMemory) -> None:
    _alive.memories[next(_numbers)] = memory


def memories() -> list[ArrayMemory]:
    """This thread's tensors that have something left to compute, oldest first."""
    return [memory for memory in _alive.memories.values() if memory.value.operands]
