"""The lazy tensors that are alive, so that one evaluation can settle all that it touches."""

import itertools
import threading
from weakref import WeakValueDictionary

from fusery.array.memory import Memory


class _Alive(threading.local):
    def __init__(self) -> None:
        self.memories: WeakValueDictionary[int, Memory] = WeakValueDictionary()


_alive = _Alive()
_numbers = itertools.count()


def add(memory: Memory) -> None:
    _alive.memories[next(_numbers)] = memory


def memories() -> list[Memory]:
    """This thread's tensors that have something left to compute, oldest first."""
    return [memory for memory in _alive.memories.values() if memory.value.operands]
